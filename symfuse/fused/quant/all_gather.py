"""Quantisation and all-gather in one kernel. A rank sends its values and scales to each peer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, launch_best, needs_heap
from symfuse.comms.cost import Cost, gather_cost
from symfuse.comms.routes import Chunk, count_of, first_start, offset_of, stride
from symfuse.comms.schedule import Parts, Route, Schedule
from symfuse.comms.shards import gather_sizes, gathered_size
from symfuse.fused.planes import Outs, Planes, deliver_planes, quant_term, resolve_quant
from symfuse.fused.quant.codec import load_given, quantize_tile
from symfuse.fused.quant.formats import QuantLike, as_quant
from symfuse.fused.rows import check_rows, divide_rows
from symfuse.fused.tiles import Tile, collect_planes, load_rows, publish_planes
from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.calls.request import Delivery, Output, Request
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.launch.buffers import Buffer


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


class _Gather(NamedTuple):
    x: Buffer
    given_scale: Buffer | float
    planes: Planes
    outputs: Sequence[Buffer]
    shards: Parts
    """In rows."""


class _Streamed(Algorithm[_Gather]):
    name, push = "streamed", False

    def cost(self, plan: Planner, job: _Gather) -> Cost:
        sent = max(job.shards.counts) * job.planes.row_bytes * (plan.comm.world_size - 1)
        return gather_cost(Route(push=self.push), sent)

    def launch(self, plan: Planner, job: _Gather) -> None:
        planes, staged_bytes = job.planes, 0 if self.push else job.planes.row_bytes
        grid = divide_rows(plan, max(job.shards.counts), planes.rows, staged_bytes)
        plan.launch(
            _all_gather_quant_kernel,
            grid.programs,
            *(
                job.x,
                planes.matrices(plan, job.outputs),
                job.given_scale,
                job.shards,
                grid.schedule,
            ),
            results=job.outputs,
            channels=grid.channels,
            PUSH=self.push,
            ROWS=planes.rows,
            FORMAT=planes.format,
        )


class _Direct(_Streamed):
    name, push = "direct", True

    def unmet(self, plan: Planner, job: _Gather) -> str | None:
        return needs_heap("out", plan.on_heap(*job.outputs))

    def launch(self, plan: Planner, job: _Gather) -> None:
        plan.share_places(out=job.outputs)
        super().launch(plan, job)


@dataclass(frozen=True, kw_only=True)
class AllGatherQuant(Request):
    name = "all_gather_quant"
    algorithms = (_Direct(), _Streamed())

    x: Buffer
    quant: QuantLike
    sizes: Sequence[int] | None = None
    out: Outs = None
    algorithm: str | None = None

    @property
    def shard_sizes(self) -> tuple[int, ...]:
        return gather_sizes(self.sizes, len(self.x), self.group)

    @property
    def shards(self) -> Parts:
        """In rows."""
        return Parts.adjacent([size * math.prod(self.x.shape[1:-1]) for size in self.shard_sizes])

    @property
    def planes(self) -> Planes:
        x, (fmt, _) = self.x, resolve_quant(self.quant, self.group)
        return Planes.of(
            x, (gathered_size(self.sizes, x.shape[0], self.group), *x.shape[1:-1]), fmt
        )

    @property
    def nbytes(self) -> int:
        return sum(self.shards.counts) * self.x.shape[-1] * self.x.itemsize

    def check(self) -> None:
        super().check()
        check_rows("x", self.x)
        if self.x.dim() < 2:
            raise ValueError(f"x must have rows to gather, got shape {list(self.x.shape)}")
        gather_sizes(self.sizes, len(self.x), self.group)
        as_quant(self.quant)

    def outputs(self) -> list[Output]:
        return self.planes.outputs(self.out, reads=[self.x])

    def terms(self) -> dict[str, object]:
        return {
            "shape": (*self.planes.leading, self.x.shape[-1]),
            **super().terms(),
            "quant": quant_term(self.quant, self.group),
            "sizes": self.shard_sizes,
        }

    def plan(self, plan: Planner, outputs: Sequence[Buffer]) -> None:
        _, given = resolve_quant(self.quant, self.group)
        job = _Gather(plan.dense(self.x), given, self.planes, outputs, self.shards)
        launch_best(plan, self.algorithms, job, self.algorithm, self.nbytes)

    def result(self, outputs: Sequence[Any], by: Delivery) -> Any:
        return deliver_planes(outputs, self.quant, self.out, by)
