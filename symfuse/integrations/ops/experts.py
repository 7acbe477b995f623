"""Shared experts and expert parallelism."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse.fused.moe.combine import combine
from symfuse.fused.moe.dispatch import DispatchResult, dispatch
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.layer import moe
from symfuse.fused.moe.routing import DispatchHandle, Routes, Shape
from symfuse.fused.moe.shared import shared_expert
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import FLOATS
from symfuse.integrations.ops.formats import decode, encode, fake_planes, planes
from symfuse.integrations.ops.library import context, define, deliver, detached, ops, stands_in_for
from symfuse.multinode.experts import dispatched_tokens, routed_at_home
from symfuse.runtime.context import Context

Weights = Sequence[Tensor | None]
"""`w1`, its scale and its smoothing factors, then the same of `w2`."""

_ROUTES = len(Routes._fields)


def _encode_experts(experts: Experts | None) -> tuple[list[Tensor | None], str | None]:
    if experts is None:
        return [], None
    tensors: list[Any] = []
    for layer in (experts._up, experts._down):
        scales = None if experts.dtype in FLOATS else layer.weights.scales
        tensors += [layer.weights.data, scales, layer.smooth]
    return [detached(tensor) for tensor in tensors], experts.activation


def _decode_experts(weights: Any, activation: str) -> Experts:
    w1, w1_scale, w1_smooth, w2, w2_scale, w2_smooth = weights
    return Experts(
        w1,
        w2,
        w1_scale=w1_scale,
        w2_scale=w2_scale,
        activation=activation,
        w1_smooth=w1_smooth,
        w2_smooth=w2_smooth,
    )


def _fake_shared_expert(x: Tensor, weights: Any, *arguments: Any) -> Tensor:
    *_, addend, _gather = arguments
    candidates = (t.dtype for t in (x, addend, weights[0]) if t is not None and t.dtype in FLOATS)
    return x.new_empty(x.shape, dtype=next(candidates, torch.bfloat16))


@define(_fake_shared_expert)
def _shared_expert(
    x: Tensor,
    weights: Weights,
    activation: str,
    ctx: str,
    x_scales: Tensor | None,
    addend: Tensor | None,
    gather: bool,
) -> Tensor:
    experts = _decode_experts(weights, activation)
    out = None if addend is None else addend.detach().clone(memory_format=torch.contiguous_format)
    return shared_expert(x, experts, context(ctx), x_scales=x_scales, out=out, gather=gather)


@stands_in_for(shared_expert)
def _trace_shared_expert(
    x: Tensor,
    experts: Experts,
    ctx: Context,
    *,
    x_scales: Tensor | None = None,
    out: Tensor | None = None,
    gather: bool = False,
) -> Tensor:
    inputs = x.detach(), *_encode_experts(experts), ctx.name
    return deliver(ops.shared_expert(*inputs, detached(x_scales), detached(out), gather), out)


@define(lambda x, *_: x.new_empty(x.shape))
def _moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weights: Weights,
    activation: str,
    shared_weights: Weights,
    shared_activation: str | None,
    ctx: str,
    max_tokens: int,
    routed_scale: float,
    quant: str | None,
) -> Tensor:
    return moe(
        x,
        topk_ids,
        topk_weights,
        _decode_experts(weights, activation),
        context(ctx),
        max_tokens=max_tokens,
        shared=_decode_experts(shared_weights, shared_activation) if shared_activation else None,
        routed_scale=routed_scale,
        quant=decode(quant, None, None),
    )


@stands_in_for(moe)
def _trace_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    ctx: Context,
    *,
    max_tokens: int,
    shared: Experts | None = None,
    routed_scale: float = 1.0,
    quant: QuantLike | None = None,
) -> Tensor:
    inputs = x.detach(), topk_ids, topk_weights.detach()
    weights = *_encode_experts(experts), *_encode_experts(shared)
    return ops.moe(*inputs, *weights, ctx.name, max_tokens, routed_scale, encode(quant)[0])


def _fake_dispatch(
    x: Tensor,
    ids: Tensor,
    _: Tensor,
    ctx: str,
    num_experts: int,
    max_tokens: int,
    quant: str | None,
) -> list[Tensor]:
    world = context(ctx).world_size
    experts, choices = (
        num_experts // world,
        (*routed_at_home(context(ctx), max_tokens), ids.shape[1]),
    )
    shapes = (experts,), (1,), choices[:1], choices[:2], choices
    return [
        *fake_planes(x, (experts, world * max_tokens), quant),
        *(x.new_empty(shape, dtype=torch.int32) for shape in shapes),
        x.new_empty(choices, dtype=torch.float32),
    ]


@define(_fake_dispatch)
def _dispatch(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    ctx: str,
    num_experts: int,
    max_tokens: int,
    quant: str | None,
) -> list[Tensor]:
    """The tokens' planes, the counts, and the handle's routes."""
    tokens, scales, counts, handle = dispatch(
        x,
        topk_ids,
        topk_weights,
        context(ctx),
        num_experts=num_experts,
        max_tokens=max_tokens,
        quant=decode(quant, None, None),
    )
    return [*planes(tokens, scales, quant), counts, *handle._routes]


@stands_in_for(dispatch)
def _trace_dispatch(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    ctx: Context,
    *,
    num_experts: int,
    max_tokens: int,
    quant: QuantLike | None = None,
) -> DispatchResult:
    inputs = x.detach(), topk_ids, topk_weights.detach()
    results = ops.dispatch(*inputs, ctx.name, num_experts, max_tokens, encode(quant)[0])
    shape = Shape(ctx.world_size, num_experts // ctx.world_size, topk_ids.shape[1])
    # A graph cannot know the number of a call, so ranks that mix its handles up are not caught.
    handle = DispatchHandle(ctx, 0, shape, max_tokens, x.shape[0], Routes(*results[-_ROUTES:]))
    scales = None if quant is None else results[1]
    return DispatchResult(results[0], scales, results[-_ROUTES - 1], handle)


@define(lambda y, routes, ctx, tokens, *_: y.new_empty((tokens, y.shape[-1])))
def _combine(
    y: Tensor,
    routes: Sequence[Tensor],
    ctx: str,
    tokens: int,
    experts: int,
    call_number: int,
    scale: float,
    residual: Tensor | None,
) -> Tensor:
    found, taken = context(ctx), Routes(*routes)
    shape = Shape(found.world_size, experts, taken.rows.shape[-1])
    max_tokens = dispatched_tokens(found, len(taken.rows))
    handle = DispatchHandle(found, call_number, shape, max_tokens, tokens, taken)
    return combine(y, handle, found, scale=scale, residual=residual)


@stands_in_for(combine)
def _trace_combine(
    y: Tensor,
    handle: DispatchHandle,
    ctx: Context,
    *,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if handle._ctx.name != ctx.name:
        raise ValueError("handle is from a dispatch on another context")
    facts = handle._tokens, handle._shape.experts, handle._call_number
    result = ops.combine(y.detach(), [*handle._routes], ctx.name, *facts, scale, detached(residual))
    return deliver(result, out)
