"""Reduce-scatter. With `n` bytes in `x`, a rank's links carry `n (W - 1) / W` each way."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, Routed, launch_best
from symfuse.comms.cost import Cost, packets_cost, scatter_cost
from symfuse.comms.offers import make_offer
from symfuse.comms.reduction import check_reduction, reduce_by_packets, reduce_into
from symfuse.comms.routes import Chunk, first_start, offset_of, scatter, sources_for, stride
from symfuse.comms.schedule import (
    Offer,
    Parts,
    Schedule,
    copy_tiling,
    stream_schedule,
    vector_width,
)
from symfuse.comms.shards import AlongDim, own_size, split_sizes
from symfuse.runtime.calls import Buffer, Buffers, Output, Planner
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame


@triton.jit
def _reduce_scatter_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    shards: Parts,
    schedule: Schedule,
    offer: Offer,
    OP: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    link = begin(frame)
    link, routes = make_offer(link, x, (), offer)
    for start in range(first_start(schedule), schedule.longest, stride(schedule)):
        chunk = Chunk(shards, start, schedule.chunk)
        link, routes = scatter(link, routes, x, chunk, TILING)
        sources = sources_for(link, routes, x, offset_of(chunk, frame.rank) * TILING.width)
        reduce_into(link, sources, (out + start * TILING.width,), chunk, OP, TILING)
    if routes.pull.some:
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


class ChunkScatter(Routed[Scatter]):
    needs = "x"

    def shared(self, job: Scatter) -> tuple[Buffers, Buffers]:
        return [job.x], []

    def cost(self, plan: Planner, job: Scatter) -> Cost:
        return scatter_cost(self.route(plan, job), job.longest_bytes * (plan.comm.world_size - 1))

    def launch(self, plan: Planner, job: Scatter) -> None:
        reduce_in_chunks(plan, job, self.offer(plan, job))


def reduce_in_chunks(plan: Planner, job: Scatter, offer: Offer) -> None:
    shards = job.shards.divided(job.width)
    schedule = stream_schedule(plan.comm, max(shards.counts), job.width * job.x.itemsize)
    plan.launch(
        _reduce_scatter_kernel,
        schedule.programs(plan.comm.programs),
        *(job.x, job.out, shards, schedule, offer),
        results=[job.out],
        OP=job.op,
        TILING=copy_tiling(job.width, job.x.itemsize),
    )


class ReduceScatter(AlongDim):
    name = "reduce_scatter"
    algorithms = (PacketScatter(), ChunkScatter("direct"), ChunkScatter("streamed"))

    op: str = "sum"
    sizes: Sequence[int] | None = None

    @property
    def shard_sizes(self) -> tuple[int, ...]:
        return split_sizes("sizes", self.sizes, self.length, self.group)

    def check(self) -> None:
        check_reduction(self.x, self.op)

    def outputs(self) -> list[Output]:
        shape, x = (
            self.resized(own_size(self.sizes, self.length, self.group)),
            self.x.to_front(self.axis),
        )
        in_place = self.out is not None and (
            self.out.address == x[sum(self.shard_sizes[: self.group.rank]) :].address
        )
        return [Output("out", self.out, shape, x.dtype, [] if in_place else [x], self.axis)]

    def terms(self) -> dict[str, object]:
        return super().terms() | {"sizes": self.shard_sizes}

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        job = Scatter(
            plan.dense(self.x, self.axis), outputs[0], self.parts(self.shard_sizes), self.op
        )
        launch_best(plan, self.algorithms, job, self.algorithm, self.x.nbytes)
