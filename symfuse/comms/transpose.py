"""The all-to-all that splits one dimension and joins another, as Ulysses attention needs.

In a row-major tensor a rank's part is then a *run* of each line, where a line is all that lies
behind one index of the outer dimensions. The kernel reads and writes those runs where they lie.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm
from symfuse.comms.cost import Cost, gather_cost
from symfuse.comms.move import words_of
from symfuse.comms.routes import first_start, ranks_from, stride
from symfuse.comms.schedule import Parts, Route, Schedule, copy_tiling, stream_schedule
from symfuse.runtime.calls import Buffer, Planner
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy, pick


class Runs(NamedTuple):
    """A tensor's division among the ranks, in units."""

    data: tl.tensor
    lines: int
    line: int
    parts: Parts
    """Of one line."""


@triton.jit
def _copy_runs(
    link: Link,
    runs: Runs,
    start: tl.tensor,
    size: tl.tensor,
    OUTWARD: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`size` units from `start` on of every rank's part, to or from the staging buffers."""
    DTYPE: tl.constexpr = runs.data.dtype.element_ty
    WIDTH: tl.constexpr = TILING.width
    ranks, exists = ranks_from(link, 0)
    STEP: tl.constexpr = TILING.tile // (ranks.shape[0] * WIDTH)
    buffers = send_buffer(link, ranks, DTYPE) if OUTWARD else recv_buffer(link, ranks, DTYPE)
    run = tl.where(exists, pick(runs.parts.counts, ranks), 0)[:, None, None]
    first = pick(runs.parts.offsets, ranks)[:, None, None]
    count = tl.minimum(tl.maximum(runs.lines * run - start, 0), size).to(tl.int32)
    divisor, within = tl.maximum(run, 1).to(tl.uint32), tl.arange(0, WIDTH)[None, None, :]
    for done in range(0, size.to(tl.int32), STEP):
        unit = done + tl.arange(0, STEP)[None, :, None]
        index = (start + unit).to(tl.uint32)  # A 64-bit division would cost more than the copy.
        place = (index // divisor).to(tl.int64) * runs.line + first + index % divisor
        own = runs.data + place * WIDTH + within
        staged = buffers[:, None, None] + unit * WIDTH + within
        if OUTWARD:
            tl.store(
                staged, tl.load(own, unit < count, eviction_policy="evict_first"), unit < count
            )
        else:
            tl.store(own, tl.load(staged, unit < count), unit < count)


@triton.jit
def _transpose_kernel(
    frame: Frame, x: Runs, out: Runs, schedule: Schedule, TILING: tl.constexpr
) -> None:
    link = begin(frame)
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        if healthy(link):
            _copy_runs(link, x, start, schedule.chunk, True, TILING)
        link = barrier(link)
        if healthy(link):
            _copy_runs(link, out, start, schedule.chunk, False, TILING)
    finish(link)


class Side(NamedTuple):
    """A dense tensor, and each rank's size along one of its dimensions."""

    tensor: Buffer
    dim: int
    sizes: Sequence[int]

    def runs(self, unit_bytes: int) -> Runs:
        shape = self.tensor.shape
        inner = math.prod(shape[self.dim + 1 :]) * self.tensor.itemsize
        parts = Parts.adjacent([size * inner // unit_bytes for size in self.sizes])
        data = words_of(self.tensor, unit_bytes)
        return Runs(data, math.prod(shape[: self.dim]), sum(parts.counts), parts)


class Transposition(NamedTuple):
    """Both sides' sizes are the same on all ranks."""

    x: Side
    out: Side

    def _bytes_of(self, split: int, joined: int, first_dim: int = 0) -> int:
        """Of the part with these two sizes, from that dimension on."""
        sizes = {self.x.dim: split, self.out.dim: joined}
        shape = [sizes.get(dim, size) for dim, size in enumerate(self.x.tensor.shape)]
        return math.prod(shape[first_dim:]) * self.x.tensor.itemsize

    @property
    def unit_bytes(self) -> int:
        """It divides every run of every rank."""
        common = math.gcd(*self.x.sizes), math.gcd(*self.out.sizes)
        return math.gcd(16, self._bytes_of(*common, max(self.x.dim, self.out.dim)))

    @property
    def longest_bytes(self) -> int:
        return self._bytes_of(max(self.x.sizes), max(self.out.sizes))


class Transpose(Algorithm[Transposition]):
    name = "streamed"

    def cost(self, plan: Planner, job: Transposition) -> Cost:
        return gather_cost(Route(), job.longest_bytes * (plan.comm.world_size - 1))

    def launch(self, plan: Planner, job: Transposition) -> None:
        unit = job.unit_bytes
        if (longest := job.longest_bytes // unit) >= 2**31:
            raise ValueError(
                f"with concat_dim, a part of these shapes must be under {2 * unit} GiB: "
                "split x into several calls"
            )
        x, out = job.x.runs(unit), job.out.runs(unit)
        schedule, itemsize = stream_schedule(plan.comm, longest, unit), x.data.itemsize
        plan.launch(
            *(_transpose_kernel, schedule.programs(plan.comm.programs), x, out, schedule),
            results=[job.out.tensor],
            TILING=copy_tiling(unit // itemsize, itemsize),
        )
