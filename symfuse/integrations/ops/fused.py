"""Quantisation and the fused norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse.fused.all_gather_quant import all_gather_quant
from symfuse.fused.all_reduce_rmsnorm import all_reduce_rmsnorm
from symfuse.fused.norm import NormResult
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.quantize import dequantize, quantize
from symfuse.fused.reduce_scatter_rmsnorm import reduce_scatter_rmsnorm
from symfuse.integrations.ops.collectives import Sizes, gathered_size
from symfuse.integrations.ops.formats import (
    decode,
    deliver_planes,
    encode,
    fake_planes,
    form_of,
    planes,
)
from symfuse.integrations.ops.library import (
    context,
    define,
    deliver,
    detached,
    ops,
    own_rows,
    stands_in_for,
)
from symfuse.runtime.context import Context


@define(lambda x, quant, *_: fake_planes(x, x.shape[:-1], quant))
def _quantize(
    x: Tensor, quant: str, scale: Tensor | None, fixed_scale: float | None
) -> list[Tensor]:
    return planes(*quantize(x, decode(quant, scale, fixed_scale)), quant)


@stands_in_for(quantize)
def _trace_quantize(x: Tensor, quant: QuantLike) -> tuple[Tensor, Tensor]:
    return deliver_planes(ops.quantize(x.detach(), *encode(quant)), quant, None)


def _fake_dequantize(values: Tensor, scales: Tensor, quant: str, *_: object) -> Tensor:
    hidden = values.shape[-1] * (8 // form_of(quant, values.device).element.bits)
    return values.new_empty((*values.shape[:-1], hidden), dtype=torch.float32)


@define(_fake_dequantize)
def _dequantize(
    values: Tensor, scales: Tensor, quant: str, scale: Tensor | None, fixed_scale: float | None
) -> Tensor:
    return dequantize(values, scales, decode(quant, scale, fixed_scale))


@stands_in_for(dequantize)
def _trace_dequantize(values: Tensor, scales: Tensor, quant: QuantLike) -> Tensor:
    return ops.dequantize(values.detach(), scales.detach(), *encode(quant))


def _fake_all_gather_quant(
    x: Tensor, ctx: str, sizes: Sizes, quant: str, *_: object
) -> list[Tensor]:
    return fake_planes(x, (gathered_size(x.shape[0], ctx, sizes), *x.shape[1:-1]), quant)


@define(_fake_all_gather_quant)
def _all_gather_quant(
    x: Tensor,
    ctx: str,
    sizes: Sizes,
    quant: str,
    scale: Tensor | None,
    fixed_scale: float | None,
    algorithm: str | None,
) -> list[Tensor]:
    options = decode(quant, scale, fixed_scale)
    result = all_gather_quant(x, context(ctx), quant=options, sizes=sizes, algorithm=algorithm)
    return planes(*result, quant)


@stands_in_for(all_gather_quant)
def _trace_all_gather_quant(
    x: Tensor,
    ctx: Context,
    *,
    quant: QuantLike,
    sizes: Sizes = None,
    out: OutLike = None,
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor]:
    results = ops.all_gather_quant(x.detach(), ctx.name, sizes, *encode(quant), algorithm)
    return deliver_planes(results, quant, out)


# A norm's op returns its planes, then the unquantised rows if they are kept, then the residual.


def norm_results(result: NormResult, quant: str | None) -> list[Tensor]:
    kept = [] if result.normed is None or quant is None else [result.normed]
    return [*planes(result.values, result.scales, quant), *kept, result.residual]


def fake_norm(
    x: Tensor, leading: Sequence[int], residual: Sequence[int], keep_normed: bool, quant: str | None
) -> list[Tensor]:
    kept = fake_planes(x, leading, None) if keep_normed and quant else []
    return [*fake_planes(x, leading, quant), *kept, x.new_empty(residual)]


def deliver_norm(
    results: list[Tensor],
    quant: QuantLike | None,
    out: OutLike,
    residual_out: Tensor | None,
    keep_normed: bool,
) -> NormResult:
    values, scales = deliver_planes(results, quant, out)
    normed = None if not keep_normed else values if quant is None else results[-2]
    return NormResult(values, scales, deliver(results[-1], residual_out, "residual_out"), normed)


def _fake_all_reduce_rmsnorm(x: Tensor, *arguments: Any) -> list[Tensor]:
    *_, keep_normed, quant, _scale, _fixed_scale, _algorithm = arguments
    return fake_norm(x, x.shape[:-1], x.shape, keep_normed, quant)


@define(_fake_all_reduce_rmsnorm)
def _all_reduce_rmsnorm(
    x: Tensor,
    weight: Tensor,
    ctx: str,
    residual: Tensor | None,
    eps: float,
    weight_offset: float,
    keep_normed: bool,
    quant: str | None,
    scale: Tensor | None,
    fixed_scale: float | None,
    algorithm: str | None,
) -> list[Tensor]:
    result = all_reduce_rmsnorm(
        x,
        weight,
        context(ctx),
        residual=residual,
        eps=eps,
        quant=decode(quant, scale, fixed_scale),
        weight_offset=weight_offset,
        keep_normed=keep_normed,
        algorithm=algorithm,
    )
    return norm_results(result, quant)


@stands_in_for(all_reduce_rmsnorm)
def _trace_all_reduce_rmsnorm(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    out: OutLike = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    inputs = x.detach(), weight.detach(), ctx.name, detached(residual)
    options = eps, weight_offset, keep_normed, *encode(quant), algorithm
    results = ops.all_reduce_rmsnorm(*inputs, *options)
    return deliver_norm(results, quant, out, residual_out, keep_normed)


def _fake_reduce_scatter_rmsnorm(x: Tensor, _: Tensor, ctx: str, *arguments: Any) -> list[Tensor]:
    keep_normed, quant, _scale, _fixed_scale, _algorithm, gather = arguments[-6:]
    own = own_rows(math.prod(x.shape[:-1]), context(ctx))
    return fake_norm(x, x.shape[:-1] if gather else (own,), (own, x.shape[-1]), keep_normed, quant)


@define(_fake_reduce_scatter_rmsnorm)
def _reduce_scatter_rmsnorm(
    x: Tensor,
    weight: Tensor,
    ctx: str,
    residual: Tensor | None,
    eps: float,
    weight_offset: float,
    keep_normed: bool,
    quant: str | None,
    scale: Tensor | None,
    fixed_scale: float | None,
    algorithm: str | None,
    gather: bool,
) -> list[Tensor]:
    result = reduce_scatter_rmsnorm(
        x,
        weight,
        context(ctx),
        residual=residual,
        eps=eps,
        quant=decode(quant, scale, fixed_scale),
        gather=gather,
        weight_offset=weight_offset,
        keep_normed=keep_normed,
        algorithm=algorithm,
    )
    return norm_results(result, quant)


@stands_in_for(reduce_scatter_rmsnorm)
def _trace_reduce_scatter_rmsnorm(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    gather: bool = False,
    out: OutLike = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    inputs = x.detach(), weight.detach(), ctx.name, detached(residual)
    options = eps, weight_offset, keep_normed, *encode(quant), algorithm, gather
    results = ops.reduce_scatter_rmsnorm(*inputs, *options)
    return deliver_norm(results, quant, out, residual_out, keep_normed)
