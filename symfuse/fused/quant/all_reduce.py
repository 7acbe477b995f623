"""All-reduce with 8-bit values on the links: the two-shot algorithm, quantised in both shots.

A rank quantises even the terms and sums that it keeps, so every rank gets the same bits, and a
row's bits do not depend on which rank owns it.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from symfuse.comms import all_reduce as exact
from symfuse.comms.arguments import Output, check_tensor, dense, shard_sizes
from symfuse.comms.cost import choose, two_shot_cost
from symfuse.comms.routes import Chunk, count_of, first_start, offset_of, stride
from symfuse.comms.schedule import Parts, Route, Schedule
from symfuse.fused.outputs import describe, resolve_quant
from symfuse.fused.quant.codec import dequantize_tile, quantize_tile
from symfuse.fused.quant.formats import Format, QuantLike
from symfuse.fused.rows import FLOATS, MAX_HIDDEN, Matrix, plan_rows, planes_of, rows_of
from symfuse.fused.tiles import Tile, load_rows, read_planes, stage_planes, store_rows
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.device.reduce import average
from symfuse.runtime.launch.parameters import Pointer
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span

_CUT = 8192  # Rows that are too long for one program are cut into chunks of this length.


@triton.jit
def _all_reduce_quant_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    planes: tl.tuple,
    shards: Parts,
    schedule: Schedule,
    OP: tl.constexpr,
    ROWS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    WORLD: tl.constexpr = len(frame.heaps)
    link = begin(frame)
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        chunk = Chunk(shards, start, schedule.chunk)
        if healthy(link):
            for step in range(WORLD):
                owner = (frame.rank + step) % WORLD  # Ranks start at different peers.
                row, count = offset_of(chunk, owner), count_of(chunk, owner)
                for first in tl.range(0, count, ROWS.per_tile, disable_licm=True):
                    tile = Tile(first, count, chunk.size)
                    term = widen(load_rows(x + row * ROWS.width, tile, ROWS))
                    blocks = quantize_tile(term, 1.0, ROWS.width, FORMAT, frame.arch)
                    stage_planes(link, owner, planes, tile, blocks)
        link = barrier(link)
        if healthy(link):
            own = count_of(chunk, frame.rank)
            for first in tl.range(0, own, ROWS.per_tile, disable_licm=True):
                tile = Tile(first, own, chunk.size)
                total = dequantize_tile(read_planes(link, 0, planes, tile), 1.0, FORMAT)
                for rank in range(1, WORLD):
                    total += dequantize_tile(read_planes(link, rank, planes, tile), 1.0, FORMAT)
                if OP == "avg":
                    total = average(total, WORLD)
                blocks = quantize_tile(total, 1.0, ROWS.width, FORMAT, frame.arch)
                for rank in range(WORLD):
                    stage_planes(link, rank, planes, tile, blocks)
        link = barrier(link)
        if healthy(link):
            for owner in range(WORLD):
                row, count = offset_of(chunk, owner), count_of(chunk, owner)
                for first in tl.range(0, count, ROWS.per_tile, disable_licm=True):
                    tile = Tile(first, count, chunk.size)
                    total = dequantize_tile(read_planes(link, owner, planes, tile), 1.0, FORMAT)
                    total = narrow(total, out.dtype.element_ty, frame.arch)
                    store_rows(out + row * ROWS.width, tile, total, ROWS)
    finish(link)


def _launch(
    call: Call, x: torch.Tensor, out: torch.Tensor, op: str, fmt: Format, agreed: dict[str, object]
) -> None:
    """`x` and `out` are dense and 2-D."""
    rows = rows_of(x.shape[1], x.itemsize, fmt)
    shapes = planes_of(rows, fmt)
    dtypes = (fmt.element.dtype, fmt.scale_dtype)
    planes = tuple(Matrix(Pointer(0, t), 1, shape) for t, shape in zip(dtypes, shapes, strict=True))
    shards = Parts.adjacent(shard_sizes(len(x), call.comm.world_size))
    plan = plan_rows(call, shards.counts[0], rows, sum(shape.padded_bytes for shape in shapes))
    call.launch(
        _all_reduce_quant_kernel,
        plan.programs,
        *(x, out, planes, shards, plan.schedule),
        agreed=agreed,
        results=[out],
        channels=plan.channels,
        OP=op,
        ROWS=rows,
        FORMAT=fmt,
    )


def check_quantised(
    call: Call, x: torch.Tensor, op: str, quant: QuantLike
) -> tuple[Format, dict[str, Any]]:
    """The format on the wire, and the terms that ranks must agree on."""
    check_tensor("x", x, call.comm.device, dtypes=FLOATS)
    fmt, given = resolve_quant(quant, call.comm.device, call.comm.arch)
    if op not in ("sum", "avg"):
        raise ValueError(f"with quant, op must be 'sum' or 'avg', got {op!r}")
    if fmt.element.bits != 8 or fmt.scaling == "static":
        raise ValueError(
            "all_reduce's quant must be fp8_per_token, fp8_per_group, int8_per_token or mxfp8"
        )
    return fmt, {"shape": (*x.shape,), "dtype": x.dtype, "op": op, "quant": describe(fmt, given)}


def row_lengths(x: torch.Tensor) -> tuple[int, int]:
    """Of `x`'s rows, and of the rows that are quantised."""
    hidden = max(x.shape[-1], 1) if x.dim() else 1
    return hidden, hidden if hidden <= MAX_HIDDEN else _CUT


@repeatable
@may_span
def all_reduce(
    x: torch.Tensor,
    ctx: Context,
    *,
    op: str = "sum",
    quant: QuantLike | None = None,
    out: torch.Tensor | None = None,
    algorithm: str | None = None,
) -> torch.Tensor:
    """Reduce `x` over the ranks with "sum", "avg", "min" or "max". `out=x` works in place.

    `quant` sends 8-bit values, at some cost in accuracy. The result has `x`'s dtype all the same.
    """
    if quant is None:
        return exact.all_reduce(x, ctx, op, out, algorithm)
    with start_call(ctx, "all_reduce") as call:
        fmt, agreed = check_quantised(call, x, op, quant)
        x = dense(x)
        result = Output("out", out, x.shape, x.dtype, x.device, reads=[x])
        half = x.numel() * (ctx.world_size - 1) / ctx.world_size
        choose(call, algorithm, x.nbytes, {"streamed": two_shot_cost(Route(), half, half)})

        hidden, width = row_lengths(x)
        if hidden % width == 0:
            _launch(call, x.view(-1, width), result.buffer.view(-1, width), op, fmt, agreed)
        else:
            padded = torch.nn.functional.pad(x.detach(), (0, -hidden % width))
            _launch(call, padded.view(-1, width), padded.view(-1, width), op, fmt, agreed)
            result.buffer.detach().copy_(padded[..., :hidden])
        return result.deliver()
