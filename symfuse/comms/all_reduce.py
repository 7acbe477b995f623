"""All-reduce. With `n` bytes in `x`, a rank sends:

- one-shot ("one_shot"): all of `x` to every peer, `n (W - 1)`, with one barrier;
- one-shot by packets ("packets"): twice that with the tags, in one trip and with no fence;
- two-shot ("direct", "streamed"): `2 n (W - 1) / W`. Each rank reduces a shard and hands it out;
- two-shot by packets ("relayed"): twice that with the tags, in two trips and with no fence.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, Routed, launch_best
from symfuse.comms.cost import ON_REQUEST, Cost, one_shot_cost, packets_cost, two_shot_cost
from symfuse.comms.offers import make_offer
from symfuse.comms.reduce_scatter import Scatter, reduce_in_chunks
from symfuse.comms.reduction import check_reduction, reduce_by_packets, reduce_into
from symfuse.comms.rounds import Round, chunk_of, launch_rounds, load_for_teams, store_from_teams
from symfuse.comms.routes import (
    Chunk,
    collect,
    count_of,
    first_start,
    offset_of,
    scatter,
    sources_for,
    stride,
    targets_for,
)
from symfuse.comms.schedule import NO_OFFER, Offer, Parts, Schedule, copy_tiling, stream_schedule
from symfuse.comms.shards import shard_sizes
from symfuse.runtime.calls import Buffer, Buffers, Out, Output, Planner, Request
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame
from symfuse.runtime.device.packets import exchange, exchange_and_reduce
from symfuse.runtime.device.teams import to_all_teams
from symfuse.runtime.sizes import ceil_div, round_up


@triton.jit
def _two_shot_kernel(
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
    link, routes = make_offer(link, x, (out,), offer)
    for start in range(first_start(schedule), schedule.longest, stride(schedule)):
        chunk = Chunk(shards, start, schedule.chunk)
        own = offset_of(chunk, frame.rank) * TILING.width
        link, routes = scatter(link, routes, x, chunk, TILING)
        sources, targets = sources_for(link, routes, x, own), targets_for(link, routes, out, own)
        reduce_into(link, sources, targets, chunk, OP, TILING)
        if not routes.push.every:
            link = barrier(link)  # It also tells that the peers have read this chunk of x.
            collect(link, out, chunk, TILING)
    if routes.push.every:
        link = barrier(link)  # Every peer has read this rank's x and written its out.
    finish(link)


@triton.jit
def _relayed_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    shards: Parts,
    this: Round,
    OP: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    chunk = chunk_of(shards, this)
    own = count_of(chunk, frame.rank) * TILING.width
    terms, theirs = load_for_teams(frame, x, chunk, TILING)
    link, total = exchange_and_reduce(begin(frame), terms, theirs, own, OP)
    link, totals = exchange(link, to_all_teams(frame, total), own, theirs)
    store_from_teams(link, out, chunk, totals, TILING)
    finish(link)


class Reduction(NamedTuple):
    x: Buffer
    out: Buffer
    op: str

    @property
    def width(self) -> int:
        """The elements in the widest vector that divides the message."""
        return math.gcd(16 // self.x.itemsize, self.x.numel())

    def shards(self, world_size: int) -> Parts:
        return Parts.adjacent(shard_sizes(self.x.numel() // self.width, world_size))

    def shard_bytes(self, world_size: int) -> int:
        return round_up(ceil_div(self.x.nbytes, world_size), math.gcd(self.x.nbytes, 16))

    def bytes_per_shot(self, world_size: int) -> int:
        """What a rank sends in either half of a two-shot all-reduce: a shard to each peer."""
        return self.shard_bytes(world_size) * (world_size - 1)


class PacketOneShot(Algorithm[Reduction]):
    name = "packets"

    def cost(self, plan: Planner, job: Reduction) -> Cost:
        return packets_cost(plan.comm, job.x.nbytes, job.x.nbytes * (plan.comm.world_size - 1))

    def launch(self, plan: Planner, job: Reduction) -> None:
        whole = Parts.overlaid([job.x.numel() // job.width] * plan.comm.world_size)
        reduce_by_packets(plan, job.x, job.out, whole, job.width, job.op)


class Relayed(Algorithm[Reduction]):
    name = "relayed"

    def cost(self, plan: Planner, job: Reduction) -> Cost:
        if plan.comm.world_size <= 2:
            return ON_REQUEST  # It would send as many bytes as one shot does.
        shard = job.shard_bytes(plan.comm.world_size)
        return packets_cost(plan.comm, shard, shard * (plan.comm.world_size - 1), shots=2)

    def launch(self, plan: Planner, job: Reduction) -> None:
        shards = job.shards(plan.comm.world_size)
        args, longest = (job.x, job.out, shards), shards.counts[0]
        launch_rounds(
            plan, _relayed_kernel, args, longest, job.width, shots=2, result=job.out, OP=job.op
        )


class OneShot(Algorithm[Reduction]):
    """A reduce-scatter in which every shard is all of `x`. No peer reads that in place, so `out`
    may be `x`.
    """

    name = "one_shot"

    def cost(self, plan: Planner, job: Reduction) -> Cost:
        return one_shot_cost(plan.comm, job.x.nbytes)

    def launch(self, plan: Planner, job: Reduction) -> None:
        whole = Parts.overlaid([job.x.numel()] * plan.comm.world_size)
        reduce_in_chunks(plan, Scatter(job.x, job.out, whole, job.op), NO_OFFER)


class TwoShot(Routed[Reduction]):
    needs = "x or out"

    def shared(self, job: Reduction) -> tuple[Buffers, Buffers]:
        return [job.x], [job.out]

    def cost(self, plan: Planner, job: Reduction) -> Cost:
        half = job.bytes_per_shot(plan.comm.world_size)
        return two_shot_cost(self.route(plan, job), half, half)

    def launch(self, plan: Planner, job: Reduction) -> None:
        shards, itemsize = job.shards(plan.comm.world_size), job.x.itemsize
        schedule = stream_schedule(plan.comm, shards.counts[0], job.width * itemsize)
        plan.launch(
            _two_shot_kernel,
            schedule.programs(plan.comm.programs),
            *(job.x, job.out, shards, schedule, self.offer(plan, job)),
            results=[job.out],
            OP=job.op,
            TILING=copy_tiling(job.width, itemsize),
        )


class AllReduce(Request):
    name = "all_reduce"
    algorithms = (PacketOneShot(), Relayed(), TwoShot("direct"), TwoShot("streamed"), OneShot())

    x: Buffer
    op: str = "sum"
    out: Out = None
    algorithm: str | None = None

    def check(self) -> None:
        check_reduction(self.x, self.op)

    def outputs(self) -> list[Output]:
        return [Output("out", self.out, self.x.shape, self.x.dtype, reads=[self.x])]

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        job = Reduction(plan.dense(self.x), outputs[0], self.op)
        launch_best(plan, self.algorithms, job, self.algorithm, self.x.nbytes)
