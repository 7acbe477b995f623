"""The plain collectives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from symfuse.comms.all_gather import all_gather
from symfuse.comms.all_to_all import all_to_all
from symfuse.comms.arguments import check_dim, resized
from symfuse.comms.barrier import barrier
from symfuse.comms.broadcast import broadcast
from symfuse.comms.reduce_scatter import reduce_scatter
from symfuse.fused.quant.all_reduce import all_reduce
from symfuse.fused.quant.formats import QuantLike
from symfuse.integrations.ops.formats import decode, encode
from symfuse.integrations.ops.library import context, define, deliver, ops, own_rows, stands_in_for
from symfuse.runtime.context import Context

Sizes = Sequence[int] | None


def _fake_like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _fake_resized(x: Tensor, dim: int, size: int) -> Tensor:
    return x.new_empty(resized(x.shape, check_dim(x, dim), size))


@define(_fake_like)
def _all_reduce(x: Tensor, ctx: str, op: str, quant: str | None, algorithm: str | None) -> Tensor:
    return all_reduce(x, context(ctx), op=op, quant=decode(quant, None, None), algorithm=algorithm)


@stands_in_for(all_reduce)
def _trace_all_reduce(
    x: Tensor,
    ctx: Context,
    *,
    op: str = "sum",
    quant: QuantLike | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    return deliver(ops.all_reduce(x.detach(), ctx.name, op, encode(quant)[0], algorithm), out)


def _fake_reduce_scatter(
    x: Tensor, ctx: str, op: str, dim: int, sizes: Sizes, *_: object
) -> Tensor:
    own = own_rows(x.shape[dim], context(ctx)) if sizes is None else sizes[context(ctx).rank]
    return _fake_resized(x, dim, own)


@define(_fake_reduce_scatter)
def _reduce_scatter(
    x: Tensor, ctx: str, op: str, dim: int, sizes: Sizes, algorithm: str | None
) -> Tensor:
    return reduce_scatter(x, context(ctx), op=op, dim=dim, sizes=sizes, algorithm=algorithm)


@stands_in_for(reduce_scatter)
def _trace_reduce_scatter(
    x: Tensor,
    ctx: Context,
    *,
    op: str = "sum",
    dim: int = 0,
    sizes: Sizes = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    return deliver(ops.reduce_scatter(x.detach(), ctx.name, op, dim, sizes, algorithm), out)


def gathered_size(own: int, ctx: str, sizes: Sizes) -> int:
    return own * context(ctx).world_size if sizes is None else sum(sizes)


def _fake_all_gather(x: Tensor, ctx: str, dim: int, sizes: Sizes, *_: object) -> Tensor:
    return _fake_resized(x, dim, gathered_size(x.shape[dim], ctx, sizes))


@define(_fake_all_gather)
def _all_gather(x: Tensor, ctx: str, dim: int, sizes: Sizes, algorithm: str | None) -> Tensor:
    return all_gather(x, context(ctx), dim=dim, sizes=sizes, algorithm=algorithm)


@stands_in_for(all_gather)
def _trace_all_gather(
    x: Tensor,
    ctx: Context,
    *,
    dim: int = 0,
    sizes: Sizes = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    return deliver(ops.all_gather(x.detach(), ctx.name, dim, sizes, algorithm), out)


def _fake_all_to_all(
    x: Tensor, ctx: str, dim: int, send_sizes: Sizes, recv_sizes: Sizes, *_: object
) -> Tensor:
    return _fake_resized(x, dim, x.shape[dim] if recv_sizes is None else sum(recv_sizes))


@define(_fake_all_to_all)
def _all_to_all(
    x: Tensor, ctx: str, dim: int, send_sizes: Sizes, recv_sizes: Sizes, algorithm: str | None
) -> Tensor:
    return all_to_all(
        x, context(ctx), dim=dim, send_sizes=send_sizes, recv_sizes=recv_sizes, algorithm=algorithm
    )


@stands_in_for(all_to_all)
def _trace_all_to_all(
    x: Tensor,
    ctx: Context,
    *,
    dim: int = 0,
    send_sizes: Sizes = None,
    recv_sizes: Sizes = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    result = ops.all_to_all(x.detach(), ctx.name, dim, send_sizes, recv_sizes, algorithm)
    return deliver(result, out)


@define(_fake_like)
def _broadcast(x: Tensor, ctx: str, src: int, algorithm: str | None) -> Tensor:
    copy = x.detach().clone(memory_format=torch.contiguous_format)
    return broadcast(copy, context(ctx), src=src, algorithm=algorithm)


@stands_in_for(broadcast)
def _trace_broadcast(
    x: Tensor, ctx: Context, *, src: int = 0, algorithm: str | None = None
) -> Tensor:
    result = ops.broadcast(x.detach(), ctx.name, src, algorithm)
    return x if ctx.rank == src else deliver(result, x)


@define(lambda ctx: None)
def _barrier(ctx: str) -> None:
    barrier(context(ctx))


@stands_in_for(barrier)
def _trace_barrier(ctx: Context) -> None:
    ops.barrier(ctx.name)
