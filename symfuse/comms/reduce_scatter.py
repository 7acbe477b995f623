"""Reduce-scatter. With `n` bytes in `x`, a rank's links carry `n (W - 1) / W` each way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, launch_best, needs_heap
from symfuse.comms.cost import Cost, packets_cost, scatter_cost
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
from symfuse.comms.shards import check_dim, own_size, resized, split_sizes
from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.calls.request import Out, Output, Request
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame
from symfuse.runtime.launch.buffers import Buffer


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


class Scatter(NamedTuple):
    """Each rank's `out` gets the reduction of its shard of `x`. `shards` are in elements."""

    x: Buffer
    out: Buffer
    shards: Parts
    op: str

    @property
    def width(self) -> int:
        return vector_width(self.x.itemsize, self.shards)

    @property
    def longest_bytes(self) -> int:
        return max(self.shards.counts) * self.x.itemsize


class PacketScatter(Algorithm[Scatter]):
    name = "packets"

    def cost(self, plan: Planner, job: Scatter) -> Cost:
        longest = job.longest_bytes
        return packets_cost(plan.comm, longest, longest * (plan.comm.world_size - 1))

    def launch(self, plan: Planner, job: Scatter) -> None:
        reduce_by_packets(plan, job.x, job.out, job.shards.divided(job.width), job.width, job.op)


class StreamedScatter(Algorithm[Scatter]):
    name, pull = "streamed", False

    def cost(self, plan: Planner, job: Scatter) -> Cost:
        return scatter_cost(Route(self.pull), job.longest_bytes * (plan.comm.world_size - 1))

    def launch(self, plan: Planner, job: Scatter) -> None:
        shards = job.shards.divided(job.width)
        schedule = stream_schedule(plan.comm, max(shards.counts), job.width * job.x.itemsize)
        plan.launch(
            _reduce_scatter_kernel,
            schedule.programs(plan.comm.programs),
            *(job.x, job.out, shards, schedule),
            results=[job.out],
            OP=job.op,
            PULL=self.pull,
            TILING=copy_tiling(job.width, job.x.itemsize),
        )


class DirectScatter(StreamedScatter):
    name, pull = "direct", True

    def unmet(self, plan: Planner, job: Scatter) -> str | None:
        return needs_heap("x", plan.on_heap(job.x))

    def launch(self, plan: Planner, job: Scatter) -> None:
        plan.share_places(x=job.x)
        super().launch(plan, job)


@dataclass(frozen=True, kw_only=True)
class ReduceScatter(Request):
    name = "reduce_scatter"
    algorithms = (PacketScatter(), DirectScatter(), StreamedScatter())

    x: Buffer
    op: str = "sum"
    dim: int = 0
    sizes: Sequence[int] | None = None
    out: Out = None
    algorithm: str | None = None

    @property
    def axis(self) -> int:
        return check_dim(self.x, self.dim)

    @cached_property
    def shard_sizes(self) -> tuple[int, ...]:
        return split_sizes("sizes", self.sizes, self.x.shape[self.axis], self.group)

    def check(self) -> None:
        super().check()
        check_reduction(self.x, self.op)
        split_sizes("sizes", self.sizes, self.x.shape[self.axis], self.group)

    def outputs(self) -> list[Output]:
        x, axis = self.x, self.axis
        shape = resized(x.shape, axis, own_size(self.sizes, x.shape[axis], self.group))
        reads = [] if self.out is None or self._is_in_place(self.out) else [x.to_front(axis)]
        return [Output("out", self.out, shape, x.dtype, reads, axis)]

    def _is_in_place(self, out: Buffer) -> bool:
        before = sum(self.shard_sizes[: self.group.rank])
        return out.address == self.x.to_front(self.axis)[before:].address

    def terms(self) -> dict[str, object]:
        return {
            "shape": self.x.shape,
            **super().terms(),
            "dim": self.axis,
            "sizes": self.shard_sizes,
        }

    def plan(self, plan: Planner, outputs: Sequence[Buffer]) -> None:
        x = plan.dense(self.x, self.axis)
        shards = Parts.adjacent([size * math.prod(x.shape[1:]) for size in self.shard_sizes])
        job = Scatter(x, outputs[0], shards, self.op)
        launch_best(plan, self.algorithms, job, self.algorithm, x.nbytes)
