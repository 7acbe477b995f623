"""All-reduce with 8-bit values on the links: the two-shot algorithm, quantised in both shots.

A rank quantises even the terms and sums that it keeps, so every rank gets the same bits, and a
row's bits do not depend on which rank owns it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, launch_best
from symfuse.comms.all_reduce import AllReduce
from symfuse.comms.cost import Cost, two_shot_cost
from symfuse.comms.routes import Chunk, count_of, first_start, offset_of, stride
from symfuse.comms.schedule import Parts, Route, Schedule
from symfuse.comms.shards import shard_sizes
from symfuse.fused.planes import quant_term
from symfuse.fused.quant.codec import dequantize_tile, quantize_tile
from symfuse.fused.quant.formats import Format, QuantLike, as_quant, format_of
from symfuse.fused.rows import FLOATS, MAX_HIDDEN, Matrix, divide_rows, planes_of, rows_of
from symfuse.fused.tiles import Tile, load_rows, read_planes, stage_planes, store_rows
from symfuse.runtime.calls import Buffer, Buffers, Planner, check_tensor
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.device.reduce import average
from symfuse.runtime.launch.parameters import Pointer
from symfuse.runtime.sizes import round_up

_CUT = 8192  # Rows that are too long for one program are cut to this length.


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


class _Reduction(NamedTuple):
    """`x` and `out` are matrices."""

    x: Buffer
    out: Buffer
    op: str
    format: Format


class _TwoShot(Algorithm[_Reduction]):
    name = "streamed"

    def cost(self, plan: Planner, job: _Reduction) -> Cost:
        half = job.x.numel() * (plan.comm.world_size - 1) / plan.comm.world_size
        return two_shot_cost(Route(), half, half)

    def launch(self, plan: Planner, job: _Reduction) -> None:
        x, out, op, fmt = job
        rows = rows_of(x.shape[1], x.itemsize, fmt)
        tiles, dtypes = planes_of(rows, fmt), (fmt.element.dtype, fmt.scale_dtype)
        planes = tuple(
            Matrix(Pointer(0, t), 1, tile) for t, tile in zip(dtypes, tiles, strict=True)
        )
        shards = Parts.adjacent(shard_sizes(len(x), plan.comm.world_size))
        grid = divide_rows(plan, shards.counts[0], rows, sum(tile.padded_bytes for tile in tiles))
        plan.launch(
            _all_reduce_quant_kernel,
            grid.programs,
            *(x, out, planes, shards, grid.schedule),
            results=[out],
            channels=grid.channels,
            OP=op,
            ROWS=rows,
            FORMAT=fmt,
        )


class AllReduceQuant(AllReduce):
    algorithms = (_TwoShot(),)  # type: ignore[assignment]

    quant: QuantLike

    @property
    def format(self) -> Format:
        return format_of(as_quant(self.quant), self.group.arch)

    def check(self) -> None:
        check_tensor("x", self.x, None, dtypes=FLOATS)
        super().check()
        if self.op not in ("sum", "avg"):
            raise ValueError(f"with quant, op must be 'sum' or 'avg', got {self.op!r}")
        if self.format.element.bits != 8 or self.format.is_static:
            raise ValueError(
                "all_reduce's quant must be fp8_per_token, fp8_per_group, int8_per_token or mxfp8"
            )

    def terms(self) -> dict[str, object]:
        return {**super().terms(), "quant": quant_term(self.quant, self.group)}

    @contextmanager
    def as_rows(self, plan: Planner, out: Buffer) -> Iterator[tuple[Buffer, Buffer]]:
        """`x` and `out` as matrices of the rows that are quantised, for the steps of the block."""
        hidden = max(self.x.shape[-1], 1) if self.x.dim() else 1
        count, width = out.numel() // hidden, hidden if hidden <= MAX_HIDDEN else _CUT
        x, out = plan.dense(self.x).view(count, hidden), out.view(count, hidden)
        source, target = x, out
        if hidden % width:
            source = target = plan.zero(plan.empty((count, round_up(hidden, width)), x.dtype))
            plan.copy(source[:, :hidden], x)
        shape = source.numel() // width, width
        yield source.view(*shape), target.view(*shape)
        plan.copy(out, target[:, :hidden])

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        with self.as_rows(plan, outputs[0]) as (x, out):
            job = _Reduction(x, out, self.op, self.format)
            launch_best(plan, self.algorithms, job, self.algorithm, self.x.nbytes)
