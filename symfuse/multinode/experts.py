"""Experts across nodes.

A rank sends its batch to its proxy on each node, which dispatches it there as if it were its own.
So a token crosses once to each node, and one sum comes back from each. Batches cross at
`max_tokens`: only the device knows the routing, and NCCL takes its sizes from the node.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from symfuse.comms.arguments import Output, dense, shard_sizes
from symfuse.fused.moe.combine import check_combine, check_scale
from symfuse.fused.moe.combine import combine as combine_at_home
from symfuse.fused.moe.dispatch import DispatchResult, check_dispatch
from symfuse.fused.moe.dispatch import dispatch as dispatch_at_home
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.layer import check_fit
from symfuse.fused.moe.mlp import run_routed, run_shared
from symfuse.fused.moe.routing import DispatchHandle, Shape
from symfuse.fused.moe.shared import check_shared
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows
from symfuse.multinode import stages
from symfuse.multinode.context import SpanningCall, SpanningContext
from symfuse.multinode.fold import fold
from symfuse.runtime.context import Context
from symfuse.runtime.sizes import shard_range
from symfuse.runtime.spanning import across_nodes


def routed_at_home(ctx: Context, max_tokens: int) -> tuple[int, int]:
    """The `max_tokens` and the number of ranks that a handle's routes are sized for."""
    if not isinstance(ctx, SpanningContext):
        return max_tokens, ctx.world_size
    clients = ctx._topology.home_clients
    return max_tokens * max(map(len, clients)), len(clients)


def dispatched_tokens(ctx: Context, routed: int) -> int:
    """The `max_tokens` of the dispatch whose routes are sized for this many."""
    return routed // routed_at_home(ctx, 1)[0]


def _ids_at_home(ctx: SpanningContext, ids: Tensor, shape: Shape) -> Tensor:
    """The ids of all clients, in this node's numbering. Other nodes' experts become -1."""
    exists = (ids >= 0) & (ids < shape.world * shape.experts)
    owners = ctx._ranks_at_home[torch.where(exists, ids // shape.experts, 0)]
    here = torch.where(exists & (owners >= 0), owners * shape.experts + ids % shape.experts, -1)
    # A stray id is out of range at home too. Only its own rank keeps it, for the error to name.
    clients = ctx._topology.clients
    own = slice(*shard_range(len(ids), len(clients), clients.index(ctx.rank)))
    here[own] = torch.where(exists[own], here[own], ids[own])
    return here


def _send_tokens(
    call: SpanningCall,
    ctx: SpanningContext,
    batch: tuple[Tensor, Tensor, Tensor],
    shape: Shape,
    max_tokens: int,
    quant: QuantLike | None,
    meanwhile: Callable[[], None] | None = None,
) -> DispatchResult:
    """The result of this node's dispatch, whose capacity is larger if nodes are uneven."""
    x, ids, weights = (tensor.detach() for tensor in batch)
    spare = (0, 0, 0, max_tokens - len(x))
    planes = F.pad(x, spare), F.pad(ids.long(), spare, value=-1), F.pad(weights.float(), spare)
    sizes = dict.fromkeys(range(shape.world), max_tokens)
    with call.alongside(meanwhile) if meanwhile else nullcontext():
        x, ids, weights = stages.send_to_proxies(call, [dense(p) for p in planes], sizes)
    most, ranks = routed_at_home(ctx, max_tokens)
    return dispatch_at_home(
        *(x, _ids_at_home(ctx, ids, shape), weights, call.local),
        num_experts=ranks * shape.experts,
        max_tokens=most,
        quant=quant,
    )


def _return_sums(
    call: SpanningCall,
    y: Tensor,
    at_home: DispatchHandle,
    max_tokens: int,
    scale: float,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    sizes = dict.fromkeys(range(call.comm.world_size), max_tokens)
    (terms,) = stages.send_to_clients(call, [combine_at_home(y, at_home, call.local)], sizes)
    total = fold(terms, terms.new_empty(terms.shape[1:], dtype=torch.float32))[: len(out)]
    total *= scale
    if residual is not None:
        total += residual.detach()
    call.seal(out.detach().copy_(total))
    call.record_two_level(out.nbytes)


def _with_capacity(grouped: Tensor, capacity: int) -> Tensor:
    """No expert has more rows than either capacity."""
    if grouped.shape[1] == capacity:
        return grouped
    resized = grouped.new_empty(len(grouped), capacity, grouped.shape[2])
    rows = min(capacity, grouped.shape[1])
    resized[:, :rows] = grouped.detach()[:, :rows]
    return resized


@across_nodes
def dispatch(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    ctx: SpanningContext,
    *,
    num_experts: int,
    max_tokens: int,
    quant: QuantLike | None = None,
) -> DispatchResult:
    with SpanningCall(ctx, "dispatch") as call:
        batch = x, topk_ids, topk_weights
        shape, _, agreed = check_dispatch(call, *batch, num_experts, max_tokens, quant)
        call.agree(**agreed)
        tokens, scales, counts, at_home = _send_tokens(call, ctx, batch, shape, max_tokens, quant)
        call.record_two_level(x.numel() * x.itemsize)
        capacity = ctx.world_size * max_tokens
        return DispatchResult(
            _with_capacity(tokens, capacity),
            None if scales is None else _with_capacity(scales, capacity),
            counts,
            DispatchHandle(ctx, call.number, shape, max_tokens, len(x), at_home._routes),
        )


@across_nodes
def combine(
    y: Tensor,
    handle: DispatchHandle,
    ctx: SpanningContext,
    *,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    with SpanningCall(ctx, "combine") as call:
        scale, shape = check_combine(y, handle, ctx, scale, residual)
        max_tokens = handle._max_tokens
        result = Output("out", out, shape, y.dtype, y.device)
        since = call.number - handle._call_number
        call.agree(shape=(*y.shape,), dtype=y.dtype, scale=scale, calls_since_dispatch=since)

        most, ranks = routed_at_home(ctx, max_tokens)
        layer = Shape(ranks, handle._shape.experts, handle._shape.top_k)
        brought = len(call.topology.clients) * max_tokens
        at_home = DispatchHandle(call.local, 0, layer, most, brought, handle._routes)
        y = _with_capacity(y, ranks * most)
        _return_sums(call, y, at_home, max_tokens, scale, residual, result.buffer)
        return result.deliver()


@across_nodes
def moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    ctx: SpanningContext,
    *,
    max_tokens: int,
    shared: Experts | None = None,
    routed_scale: float = 1.0,
    quant: QuantLike | None = None,
) -> Tensor:
    with SpanningCall(ctx, "moe") as call:
        check_rows("x", x, ctx.device)
        check_fit("experts", experts, x)
        if shared is not None:
            check_fit("shared", shared, x)
        scale, batch = check_scale("routed_scale", routed_scale), (x, topk_ids, topk_weights)
        total, has_shared = ctx.world_size * experts.count, shared is not None
        shape, _, agreed = check_dispatch(call, *batch, total, max_tokens, quant)
        call.agree(**agreed, scale=scale, shared=has_shared)
        out = x.new_empty(x.shape)
        meanwhile = (
            None if shared is None else partial(run_shared, x, shared, out, accumulate=False)
        )
        tokens, scales, counts, at_home = _send_tokens(
            call, ctx, batch, shape, max_tokens, quant, meanwhile
        )
        y = run_routed(tokens, counts, experts, token_scales=scales, dtype=x.dtype)
        _return_sums(call, y, at_home, max_tokens, scale, out if has_shared else None, out)
        return out


@across_nodes
def shared_expert(
    x: Tensor,
    experts: Experts,
    ctx: SpanningContext,
    *,
    x_scales: Tensor | None = None,
    out: Tensor | None = None,
    gather: bool = False,
) -> Tensor:
    with SpanningCall(ctx, "shared_expert") as call:
        dtype, scales = check_shared(x, experts, x_scales, out, ctx.device)
        result = Output("out", out, x.shape, dtype, x.device)
        if gather:
            kind = experts.count, experts.intermediate, experts.activation, experts.dtype
            call.agree(shape=(*x.shape,), dtype=dtype, experts=kind)
        total = result.buffer.detach()
        if out is None:
            total.zero_()
        else:
            total.copy_(out.detach())  # A copy onto itself launches nothing.

        own = slice(*shard_range(len(x), ctx.world_size, ctx.rank))
        scales = None if scales is None else scales[own]
        if gather:
            term, terms = torch.empty_like(total[own]), torch.empty_like(total)
            run_shared(x[own], experts, term, x_scales=scales, accumulate=False)
            sizes = dict(enumerate(shard_sizes(len(x), ctx.world_size)))
            stages.gather(call, [term], sizes, [terms])
            call.seal(total.add_(terms))
            call.record_two_level(total.nbytes)
        else:
            run_shared(x[own], experts, total[own], x_scales=scales, accumulate=True)
            call.record("local", total.nbytes)
        return result.deliver()
