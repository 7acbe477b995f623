"""Quantisation and all-gather in one kernel. A rank sends its values and scales to each peer."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import dense, gather_sizes
from symfuse.comms.cost import choose
from symfuse.comms.move import move_costs
from symfuse.comms.routes import Chunk, count_of, first_start, offset_of, stride
from symfuse.comms.schedule import Parts, Schedule
from symfuse.fused.outputs import OutLike, Planes, describe, resolve_quant
from symfuse.fused.quant.codec import load_given, quantize_tile
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows, plan_rows, rows_of
from symfuse.fused.tiles import Tile, collect_planes, load_rows, publish_planes
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span


@triton.jit
def _all_gather_quant_kernel(
    frame: Frame,
    x: tl.tensor,
    planes: tl.tuple,
    given: tl.tensor,
    shards: Parts,
    schedule: Schedule,
    PUSH: tl.constexpr,
    ROWS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    link = begin(frame)
    scale = load_given(given)
    if PUSH:
        link = barrier(link)  # Every peer's out is free.
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        chunk = Chunk(shards, start, schedule.chunk)
        row, count = offset_of(chunk, frame.rank), count_of(chunk, frame.rank)
        if healthy(link):
            for first in tl.range(0, count, ROWS.per_tile, disable_licm=True):
                tile = Tile(first, count, chunk.size)
                rows = widen(load_rows(x + start * ROWS.width, tile, ROWS))
                blocks = quantize_tile(rows, scale, ROWS.width, FORMAT, frame.arch)
                publish_planes(link, planes, row, tile, blocks, PUSH)
        if not PUSH:
            link = barrier(link)
            collect_planes(link, planes, chunk)
    if PUSH:
        link = barrier(link)  # Every peer has written this rank's out.
    finish(link)


@repeatable
@may_span
def all_gather_quant(
    x: torch.Tensor,
    ctx: Context,
    *,
    quant: QuantLike,
    sizes: Sequence[int] | None = None,
    out: OutLike = None,
    algorithm: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize(all_gather(x, ctx, sizes=sizes), quant)`, with only quantised rows on the links."""
    with start_call(ctx, "all_gather_quant") as call:
        _, hidden = check_rows("x", x, ctx.device)
        if x.dim() < 2:
            raise ValueError(f"x must have rows to gather, got shape {list(x.shape)}")
        sizes = gather_sizes(call, sizes, x.shape[0])
        fmt, given = resolve_quant(quant, ctx.device, call.comm.arch)
        x, rows = dense(x), rows_of(hidden, x.itemsize, fmt)
        leading = (sum(sizes), *x.shape[1:-1])
        planes = Planes(out, leading, x, rows, fmt, given, reads=[x])
        shards = Parts.adjacent([size * math.prod(leading[1:]) for size in sizes])

        longest, out_at = max(shards.counts), planes.heap_offsets(call)
        costs = move_costs(call.comm, longest * planes.row_bytes, out_at is not None)
        del costs["packets"]
        algorithm = choose(call, algorithm, math.prod(leading) * hidden * x.itemsize, costs)
        push = algorithm == "direct"
        plan = plan_rows(call, longest, rows, 0 if push else planes.row_bytes)
        call.launch(
            _all_gather_quant_kernel,
            plan.programs,
            *(x, planes.matrices(), given, shards, plan.schedule),
            agreed={
                "shape": (*leading, hidden),
                "dtype": x.dtype,
                "sizes": sizes,
                "quant": describe(fmt, given),
                "algorithm": algorithm,
                "out at": out_at if push else None,
            },
            results=planes.buffers,
            channels=plan.channels,
            PUSH=push,
            ROWS=rows,
            FORMAT=fmt,
        )
        return planes.deliver_quantised()
