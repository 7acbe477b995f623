"""All-reduce. With `n` bytes in `x`, a rank sends:

- one-shot (packets): all of `x` to every peer, `2 n (W - 1)` with the tags, in one trip;
- two-shot (direct, streamed): `2 n (W - 1) / W`. Each rank reduces a shard and hands it out.
"""

import math

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import Output, dense, heap_offset, shard_sizes
from symfuse.comms.cost import Cost, choose, off_heap, packets_cost, two_shot_cost
from symfuse.comms.plan import (
    Parts,
    Route,
    Schedule,
    copy_tiling,
    stream_schedule,
)
from symfuse.comms.reduction import check_reduction, reduce_by_packets, reduce_into
from symfuse.comms.routes import (
    Piece,
    collect,
    first_start,
    offset_of,
    scatter,
    sources_for,
    stride,
    targets_for,
)
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame


@triton.jit
def _two_shot_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    shards: Parts,
    schedule: Schedule,
    OP: tl.constexpr,
    ROUTE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    link = begin(frame)
    if ROUTE.pull:
        link = barrier(link)  # Every peer's x is ready, and its out is free.
    for start in range(first_start(schedule), schedule.longest, stride(schedule)):
        piece = Piece(shards, start, schedule.piece)
        own = offset_of(piece, frame.rank) * TILING.width
        if not ROUTE.pull:
            link = scatter(link, x, piece, TILING)
        sources = sources_for(link, x, own, ROUTE.pull)
        reduce_into(link, sources, targets_for(link, out, own, ROUTE.push), piece, OP, TILING)
        if not ROUTE.push:
            link = barrier(link)  # It also tells that the peers have read this piece of x.
            collect(link, out, piece, TILING)
    if ROUTE.push:
        link = barrier(link)  # Every peer has read this rank's x and written its out.
    finish(link)


def all_reduce_by_packets(
    call: Call, x: torch.Tensor, out: torch.Tensor, op: str, agreed: dict[str, object]
) -> None:
    width = math.gcd(16 // x.itemsize, x.numel())
    whole = Parts.overlaid([x.numel() // width] * call.fabric.world_size)
    reduce_by_packets(call, x, out, whole, width, op, agreed, same=True)


def all_reduce(
    x: torch.Tensor, ctx: Context, op: str, out: torch.Tensor | None, algorithm: str | None
) -> torch.Tensor:
    """The exact all-reduce. The public function also quantises, so it lives in `fused`."""
    with start_call(ctx, "all_reduce") as call:
        fabric, world = call.fabric, ctx.world_size
        check_reduction(call, x, op)
        x = dense(x)
        result = Output("out", out, x.shape, x.dtype, x.device, reads=[x])

        x_at, out_at = heap_offset(call, x), heap_offset(call, result.buffer)
        direct = Route(pull=x_at is not None, push=out_at is not None)
        half = x.nbytes * (world - 1) / world
        costs: dict[str, Cost | str] = {
            "packets": packets_cost(fabric, x.nbytes, x.nbytes * (world - 1)),
            "direct": two_shot_cost(direct, half, half)
            if direct != Route()
            else off_heap("x or out"),
            "streamed": two_shot_cost(Route(), half, half),
        }
        algorithm = choose(call, algorithm, x.nbytes, costs)
        agreed = {"shape": (*x.shape,), "dtype": x.dtype, "op": op, "algorithm": algorithm}

        if algorithm == "packets":
            all_reduce_by_packets(call, x, result.buffer, op, agreed)
        else:
            if algorithm == "direct":
                agreed |= {"x at": x_at, "out at": out_at}
            width = math.gcd(16 // x.itemsize, x.numel())
            shards = Parts.adjacent(shard_sizes(x.numel() // width, world))
            schedule = stream_schedule(fabric, shards.counts[0], width * x.itemsize)
            call.launch(
                _two_shot_kernel,
                schedule.programs(fabric.programs),
                *(x, result.buffer, shards, schedule),
                agreed=agreed,
                results=[result.buffer],
                OP=op,
                ROUTE=direct if algorithm == "direct" else Route(),
                TILING=copy_tiling(width, x.itemsize),
            )
        return result.deliver()
