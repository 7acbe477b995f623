"""Reduce-scatter. With `n` bytes in `x`, a rank's links carry `n (W - 1) / W` each way."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import (
    Output,
    check_dim,
    dense,
    heap_offset,
    resized,
    shard_sizes,
    split_sizes,
)
from symfuse.comms.cost import Cost, choose, off_heap, packets_cost, scatter_cost
from symfuse.comms.reduction import check_reduction, reduce_by_packets, reduce_into
from symfuse.comms.routes import Chunk, first_start, offset_of, scatter, sources_for, stride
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
from symfuse.runtime.device.link import Frame
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span
from symfuse.runtime.startup.connect import Communicator


@triton.jit
def _reduce_scatter_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    shards: Parts,
    schedule: Schedule,
    OP: tl.constexpr,
    PULL: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    link = begin(frame)
    if PULL:
        link = barrier(link)  # Every peer's x is ready.
    for start in range(first_start(schedule), schedule.longest, stride(schedule)):
        chunk = Chunk(shards, start, schedule.chunk)
        if not PULL:
            link = scatter(link, x, chunk, TILING)
        sources = sources_for(link, x, offset_of(chunk, frame.rank) * TILING.width, PULL)
        reduce_into(link, sources, (out + start * TILING.width,), chunk, OP, TILING)
    if PULL:
        link = barrier(link)  # Every peer has read this rank's x, which may now change.
    finish(link)


def scatter_costs(comm: Communicator, longest: int, on_heap: bool) -> dict[str, Cost | str]:
    """For shards of up to `longest` bytes. `on_heap` is about the tensor that holds them."""
    sent = longest * (comm.world_size - 1)
    return {
        "packets": packets_cost(comm, longest, sent),
        "direct": scatter_cost(Route(pull=True), sent) if on_heap else off_heap("x"),
        "streamed": scatter_cost(Route(), sent),
    }


def launch_scatter(
    call: Call,
    x: torch.Tensor,
    out: torch.Tensor,
    shards: Parts,
    op: str,
    algorithm: str,
    agreed: dict[str, object],
) -> None:
    """Queue the reduction of dense `x`, whose `shards` are in elements, into each rank's `out`."""
    comm, agreed = call.comm, {**agreed, "algorithm": algorithm}
    width = vector_width(x.itemsize, shards)
    shards = shards.divided(width)
    if algorithm == "packets":
        reduce_by_packets(call, x, out, shards, width, op, agreed)
    else:
        pull = algorithm == "direct"
        schedule = stream_schedule(comm, max(shards.counts), width * x.itemsize)
        call.launch(
            _reduce_scatter_kernel,
            schedule.programs(comm.programs),
            *(x, out, shards, schedule),
            agreed={**agreed, "x at": heap_offset(call, x) if pull else None},
            results=[out],
            OP=op,
            PULL=pull,
            TILING=copy_tiling(width, x.itemsize),
        )


@repeatable
@may_span
def reduce_scatter(
    x: torch.Tensor,
    ctx: Context,
    *,
    op: str = "sum",
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    out: torch.Tensor | None = None,
    algorithm: str | None = None,
) -> torch.Tensor:
    """Reduce `x` over the ranks, and return this rank's shard along `dim`.

    Shards follow `shard_range` unless `sizes` gives one size per rank.
    """
    with start_call(ctx, "reduce_scatter") as call:
        world = ctx.world_size
        check_reduction(call, x, op)
        dim = check_dim(x, dim)
        total = x.shape[dim]
        sizes = shard_sizes(total, world) if sizes is None else sizes
        sizes = split_sizes("sizes", sizes, total, world)
        agreed = {"shape": (*x.shape,), "dtype": x.dtype, "op": op, "dim": dim, "sizes": sizes}
        shape = resized(x.shape, dim, sizes[ctx.rank])

        x = dense(x, dim)
        shards = Parts.adjacent([size * math.prod(x.shape[1:]) for size in sizes])
        own_shard = x.data_ptr() + shards.offsets[ctx.rank] * x.itemsize
        in_place = isinstance(out, torch.Tensor) and out.data_ptr() == own_shard
        result = Output(
            "out", out, shape, x.dtype, x.device, dim=dim, reads=[] if in_place else [x]
        )

        on_heap = heap_offset(call, x) is not None
        costs = scatter_costs(call.comm, max(shards.counts) * x.itemsize, on_heap)
        algorithm = choose(call, algorithm, x.nbytes, costs)
        launch_scatter(call, x, result.buffer, shards, op, algorithm, agreed)
        return result.deliver()
