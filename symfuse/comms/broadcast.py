"""Broadcast. With `n` bytes in `x`:

- by packets, the source sends all of `x` to every peer, in one trip;
- otherwise it sends each peer a shard, which that peer relays. No rank sends more than `n`.
"""

import operator

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import Output, check_tensor, dense, heap_offset, shard_sizes
from symfuse.comms.cost import Cost, choose, off_heap, packets_cost, two_shot_cost
from symfuse.comms.move import Move, launch_move, words_of
from symfuse.comms.routes import (
    Chunk,
    collect,
    copy_each,
    count_of,
    first_start,
    offset_of,
    ranks_from,
    scatter,
    source_on,
    stride,
    target_on,
)
from symfuse.comms.schedule import (
    Parts,
    Route,
    Schedule,
    copy_tiling,
    stream_schedule,
    vector_width,
)
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span


@triton.jit
def _relay_kernel(
    frame: Frame,
    x: tl.tensor,
    src: tl.tensor,
    shards: Parts,
    schedule: Schedule,
    DIRECT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    link = begin(frame)
    if DIRECT:
        link = barrier(link)  # The source's x is ready, and every other x is free.
    for start in range(first_start(schedule), schedule.longest, stride(schedule)):
        chunk = Chunk(shards, start, schedule.chunk)
        own = offset_of(chunk, frame.rank) * TILING.width
        if not DIRECT:
            link = scatter(link, x, Chunk(shards, start, chunk.size * (frame.rank == src)), TILING)
        if healthy(link):
            ranks, live = ranks_from(link, 0)
            sources = source_on(link, src, x, own, DIRECT) + tl.zeros_like(ranks)
            counts = tl.where(live & (ranks != src), count_of(chunk, frame.rank), 0)
            copy_each(
                link, sources, target_on(link, ranks, x, own, DIRECT), counts, chunk.size, TILING
            )
        if not DIRECT:
            link = barrier(link)
            collect(link, x, Chunk(shards, start, chunk.size * (frame.rank != src)), TILING)
    if DIRECT:
        link = barrier(link)  # Every peer has read the source's x and written the others.
    finish(link)


def _relay(
    call: Call,
    x: torch.Tensor,
    out: torch.Tensor,
    src: int,
    algorithm: str,
    agreed: dict[str, object],
) -> None:
    comm, direct = call.comm, algorithm == "direct"
    unit = vector_width(1, Parts.overlaid([x.nbytes]))
    counts = list(shard_sizes(x.nbytes // unit, comm.world_size - 1))
    counts.insert(src, 0)
    words = words_of(x, unit)
    schedule = stream_schedule(comm, max(counts), unit)
    call.launch(
        _relay_kernel,
        schedule.programs(comm.programs),
        *(words, src, Parts.adjacent(counts), schedule),
        agreed={**agreed, "algorithm": algorithm, "x at": heap_offset(call, x) if direct else None},
        results=[out],
        DIRECT=direct,
        TILING=copy_tiling(unit // words.dtype.itemsize, words.dtype.itemsize),
    )


def check_source(src: int, world_size: int) -> int:
    if not 0 <= (src := operator.index(src)) < world_size:
        raise ValueError(f"src must be a rank from 0 to {world_size - 1}, got {src}")
    return src


@repeatable
@may_span
def broadcast(
    x: torch.Tensor, ctx: Context, *, src: int = 0, algorithm: str | None = None
) -> torch.Tensor:
    """Overwrite every rank's `x` with rank `src`'s, and return `x`."""
    with start_call(ctx, "broadcast") as call:
        world, is_source = ctx.world_size, ctx.rank == src
        check_tensor("x", x, ctx.device)
        src = check_source(src, world)
        if is_source:
            data = dense(x)
            out = data.new_empty(0)  # The source keeps its x, even after a fault.
        else:
            result = Output("x", x, x.shape, x.dtype, x.device)
            data = out = result.buffer

        nbytes = data.nbytes
        costs: dict[str, Cost | str] = {
            "packets": packets_cost(call.comm, nbytes, nbytes * (world - 1)),
            "direct": two_shot_cost(Route(pull=True, push=True), 0, nbytes)
            if heap_offset(call, data) is not None
            else off_heap("x"),
            "streamed": two_shot_cost(Route(), 0, nbytes),
        }
        algorithm = choose(call, algorithm, nbytes, costs)
        agreed = {"shape": (*x.shape,), "dtype": x.dtype, "src": src}
        if algorithm == "packets" or world == 1:
            sends = Parts.overlaid([nbytes * (is_source and peer != src) for peer in range(world)])
            receives = Parts.overlaid([out.nbytes * (peer == src) for peer in range(world)])
            launch_move(call, Move(data, out, sends, receives), algorithm, agreed)
        else:
            _relay(call, data, out, src, algorithm, agreed)
        return x if is_source else result.deliver()
