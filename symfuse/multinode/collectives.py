"""The plain collectives across nodes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from symfuse.comms.all_to_all import exchange_sizes
from symfuse.comms.arguments import (
    Output,
    check_dim,
    check_tensor,
    dense,
    gather_sizes,
    overlap,
    resized,
    shard_sizes,
    split_sizes,
)
from symfuse.comms.barrier import barrier as barrier_at_home
from symfuse.comms.broadcast import broadcast as broadcast_at_home
from symfuse.comms.broadcast import check_source
from symfuse.comms.reduction import check_reduction
from symfuse.fused.quant.formats import QuantLike
from symfuse.multinode import stages
from symfuse.multinode.context import SpanningCall, SpanningContext, as_bytes
from symfuse.multinode.fused import all_reduce_quantised
from symfuse.runtime.spanning import across_nodes


@across_nodes
def all_reduce(
    x: Tensor,
    ctx: SpanningContext,
    *,
    op: str = "sum",
    quant: QuantLike | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    with SpanningCall(ctx, "all_reduce") as call:
        check_reduction(call, x, op)
        call.check_algorithm(algorithm)
        result = Output("out", out, x.shape, x.dtype, x.device)
        if quant is None:
            call.agree(shape=(*x.shape,), dtype=x.dtype, op=op)
            stages.reduce_everywhere(call, dense(x), op, result.buffer)
        else:
            all_reduce_quantised(call, dense(x), op, quant, result.buffer)
        call.seal(result.buffer)
        call.record_two_level(result.buffer.nbytes)
        return result.deliver()


@across_nodes
def reduce_scatter(
    x: Tensor,
    ctx: SpanningContext,
    *,
    op: str = "sum",
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    with SpanningCall(ctx, "reduce_scatter") as call:
        check_reduction(call, x, op)
        call.check_algorithm(algorithm)
        dim = check_dim(x, dim)
        sizes = shard_sizes(x.shape[dim], ctx.world_size) if sizes is None else sizes
        sizes = split_sizes("sizes", sizes, x.shape[dim], ctx.world_size)
        shape = resized(x.shape, dim, sizes[ctx.rank])
        result = Output("out", out, shape, x.dtype, x.device, dim=dim)
        call.agree(shape=(*x.shape,), dtype=x.dtype, op=op, dim=dim, sizes=sizes)
        x = dense(x, dim)
        call.seal(stages.scatter_sum(call, x, dict(enumerate(sizes)), op, result.buffer))
        call.record_two_level(x.nbytes)
        return result.deliver()


@across_nodes
def all_gather(
    x: Tensor,
    ctx: SpanningContext,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    with SpanningCall(ctx, "all_gather") as call:
        check_tensor("x", x, ctx.device)
        call.check_algorithm(algorithm)
        dim = check_dim(x, dim)
        sizes = gather_sizes(call, sizes, x.shape[dim])
        shape = resized(x.shape, dim, sum(sizes))
        result = Output("out", out, shape, x.dtype, x.device, dim=dim)
        call.agree(shape=shape, dtype=x.dtype, dim=dim, sizes=sizes)
        stages.gather(call, [dense(x, dim)], dict(enumerate(sizes)), [result.buffer])
        call.seal(result.buffer)
        call.record_two_level(result.buffer.nbytes)
        return result.deliver()


@across_nodes
def all_to_all(
    x: Tensor,
    ctx: SpanningContext,
    *,
    dim: int = 0,
    send_sizes: Sequence[int] | None = None,
    recv_sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """Every byte for another node must cross, whoever carries it, so there is only one level."""
    with SpanningCall(ctx, "all_to_all") as call:
        check_tensor("x", x, ctx.device)
        call.check_algorithm(algorithm)
        dim, equal = check_dim(x, dim), send_sizes is None and recv_sizes is None
        send_sizes, recv_sizes = exchange_sizes(ctx, x.shape[dim], send_sizes, recv_sizes)
        pairs = None if equal else (send_sizes, recv_sizes)
        shape = resized(x.shape, dim, sum(recv_sizes))
        result = Output("out", out, shape, x.dtype, x.device, dim=dim)
        shape = resized(shape, dim, -1) if pairs else shape
        call.agree(pairs=pairs, shape=shape, dtype=x.dtype, dim=dim)

        x, received = dense(x, dim).detach(), result.buffer.detach()
        if overlap(x, received):
            x = x.clone()
        call.exchange(
            {peer: [part] for peer, part in enumerate(x.split(list(send_sizes)))},
            {peer: [part] for peer, part in enumerate(received.split(list(recv_sizes)))},
        )
        call.seal(received)
        call.record_direct(x.nbytes)
        return result.deliver()


@across_nodes
def broadcast(
    x: Tensor, ctx: SpanningContext, *, src: int = 0, algorithm: str | None = None
) -> Tensor:
    """The source's node deals out shards, through all of its links, and the ranks gather them."""
    with SpanningCall(ctx, "broadcast") as call:
        check_tensor("x", x, ctx.device)
        call.check_algorithm(algorithm)
        src = check_source(src, ctx.world_size)
        is_source, topology = ctx.rank == src, call.topology
        # The source keeps its x, even after a fault.
        result = Output("x", None if is_source else x, x.shape, x.dtype, x.device)
        call.agree(shape=(*x.shape,), dtype=x.dtype, src=src)

        data, origin = as_bytes(result.buffer), topology.node_of(src)
        sizes, sends = stages.free_sizes(call, len(data), 16), {}
        if origin == topology.home:
            if is_source:
                result.buffer.copy_(x.detach())
            # A temporary on every rank, since the source's is not on the heap.
            whole = data if is_source else torch.empty_like(data)
            broadcast_at_home(whole, call.local, src=origin.index(src))
            shards = stages.split(whole, sizes)
            sends = {client: [shards[client]] for client in topology.clients}
        own = data.new_empty(sizes[ctx.rank])
        call.exchange(sends, {topology.proxy(origin, ctx.rank): [own]})
        gathered = data if call.comm.heap.offset_of(data) is None else torch.empty_like(data)
        stages.gather(call, [own], sizes, [gathered])
        data.copy_(gathered)  # A copy onto itself launches nothing.
        call.seal(result.buffer)
        call.record_two_level(len(data))
        return x if is_source else result.deliver()


@across_nodes
def barrier(ctx: SpanningContext) -> None:
    """A proxy sends its stamp once all ranks of its node have come."""
    with SpanningCall(ctx, "barrier") as call:
        call.agree()
        barrier_at_home(call.local)
        topology = call.topology
        call.exchange({c: [] for c in topology.clients}, {p: [] for p in topology.proxies})
        call.record_two_level(0)
