"""All-reduce, residual, RMSNorm and quantisation in one kernel, with all rows on every rank.

A few rows travel as packets, each split among several programs: in one trip, or relayed in two for
fewer bytes. More rows take `two_shot.py`, unless a barrier costs more than one shot's extra bytes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, Routed, launch_best
from symfuse.comms.all_reduce import PacketOneShot, Reduction, Relayed
from symfuse.comms.barrier import wait_lightly
from symfuse.comms.cost import ON_REQUEST, Cost, one_shot_cost, packets_cost, two_shot_cost
from symfuse.comms.schedule import NO_OFFER, Parts
from symfuse.fused.norm.reduce_scatter import ScatterAndNorm, norm_in_chunks
from symfuse.fused.norm.request import NormRequest
from symfuse.fused.norm.rmsnorm import Norm, NormJob
from symfuse.fused.norm.split_rows import (
    load_parts,
    norm_part,
    relay_sum,
    row_of,
    shard_size,
    size_of,
    split_rows,
    threads_for,
    tile_of,
)
from symfuse.fused.norm.two_shot import launch_two_shot_norm
from symfuse.fused.rows import Rows, check_rows
from symfuse.fused.tiles import store_planes
from symfuse.runtime.calls import Buffer, Buffers, Output, Planner
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.device.packets import exchange_and_reduce
from symfuse.runtime.device.teams import team_ranks

_DECODE_ROWS = 512  # The GEMM before more rows is long enough for ranks to drift apart.


@triton.jit
def _packet_norm_kernel(
    frame: Frame, x: tl.tensor, norm: Norm, planes: tl.tuple, count: tl.tensor
) -> None:
    ROWS: tl.constexpr = norm.rows
    row, tile = row_of(ROWS), tile_of(count, ROWS)
    size = size_of(tile, ROWS)
    terms, inputs = load_parts(frame, x + tl.zeros_like(team_ranks(frame)), size, norm, tile)
    link, total = exchange_and_reduce(begin(frame), terms, size, size, "sum")
    link, blocks = norm_part(link, total, inputs, norm, tile)
    if healthy(link):
        store_planes(planes, row, tile, blocks)
    finish(link)


@triton.jit
def _relayed_norm_kernel(
    frame: Frame, x: tl.tensor, norm: Norm, planes: tl.tuple, count: tl.tensor
) -> None:
    ROWS: tl.constexpr = norm.rows
    WORLD: tl.constexpr = len(frame.heaps)
    SHARD: tl.constexpr = ROWS.block // WORLD
    row, tile = row_of(ROWS), tile_of(count, ROWS)
    size, ranks = size_of(tile, ROWS), team_ranks(frame)
    theirs = shard_size(size, ranks, SHARD)
    terms, inputs = load_parts(frame, x + ranks * SHARD, theirs, norm, tile, WORLD)
    link, total = relay_sum(begin(frame), terms, size, ROWS.block)
    link, blocks = norm_part(link, total, inputs, norm, tile)
    if healthy(link):
        store_planes(planes, row, tile, blocks)
    finish(link)


class SumAndNorm(NamedTuple):
    sum: Reduction
    """Into a temporary, which only a norm in a launch of its own needs."""
    norm: NormJob

    @property
    def rows(self) -> int:
        return self.sum.x.numel() // self.norm.planes.rows.width


class Packets(Algorithm[SumAndNorm]):
    """Forced on rows that its kernel cannot hold, it is the plain all-reduce and then a norm."""

    def __init__(self, all_reduce: PacketOneShot | Relayed) -> None:
        self.name, self._all_reduce = all_reduce.name, all_reduce
        self.relays = isinstance(all_reduce, Relayed)

    def split(self, plan: Planner, job: SumAndNorm) -> Rows | None:
        if self.relays and plan.comm.world_size.bit_count() > 1:
            return None  # A block has a power of two of shards.
        return split_rows(plan.comm, job.rows, job.sum.x, self.relays)

    def threads(self, plan: Planner, rows: Rows) -> int:
        return threads_for(rows, 2 if self.relays else plan.comm.world_size)

    def cost(self, plan: Planner, job: SumAndNorm) -> Cost:
        if not self.split(plan, job):
            return ON_REQUEST
        world = plan.comm.world_size
        sent = job.sum.shard_bytes(world) if self.relays else job.sum.x.nbytes
        return packets_cost(plan.comm, 0, sent * (world - 1), 1 + self.relays)

    def launch(self, plan: Planner, job: SumAndNorm) -> None:
        if not (rows := self.split(plan, job)):
            self._all_reduce.launch(plan, job.sum)
            return job.norm.launch_on(plan, job.sum.out)
        plan.launch(
            _relayed_norm_kernel if self.relays else _packet_norm_kernel,
            max(job.rows, 1) * rows.parts,
            *(job.sum.x, *job.norm.arguments(plan, rows), job.rows),
            results=job.norm.results,
            threads=self.threads(plan, rows),
        )


class _OneShot(Algorithm[SumAndNorm]):
    """As the plain one-shot: the reduce-scatter's kernel, with all rows in every shard."""

    name = "one_shot"

    def unmet(self, plan: Planner, job: SumAndNorm) -> str | None:
        if job.norm.planes.rows.padded_bytes > plan.comm.slot_bytes * plan.comm.programs:
            return "a whole row does not fit the workspace, so raise heap_size"
        return None

    def cost(self, plan: Planner, job: SumAndNorm) -> Cost:
        if job.norm.planes.rows.padded_bytes > plan.comm.slot_bytes:
            return ON_REQUEST  # Pooling channels for it would cost two more barriers.
        return one_shot_cost(plan.comm, job.sum.x.nbytes)

    def launch(self, plan: Planner, job: SumAndNorm) -> None:
        _wait_for_gemms(plan, job)
        whole = Parts.overlaid([job.rows] * plan.comm.world_size)
        norm_in_chunks(plan, ScatterAndNorm(job.sum.x, job.norm, whole, gather=False), NO_OFFER)


class _TwoShot(Routed[SumAndNorm]):
    needs = "x"

    def shared(self, job: SumAndNorm) -> tuple[Buffers, Buffers]:
        return [job.sum.x], []

    def cost(self, plan: Planner, job: SumAndNorm) -> Cost:
        half = job.sum.bytes_per_shot(plan.comm.world_size)
        return two_shot_cost(self.route(plan, job), half, half)

    def launch(self, plan: Planner, job: SumAndNorm) -> None:
        _wait_for_gemms(plan, job)
        launch_two_shot_norm(plan, job.sum.x, job.norm, self.offer(plan, job))


def _wait_for_gemms(plan: Planner, job: SumAndNorm) -> None:
    if job.rows > _DECODE_ROWS:
        wait_lightly(plan)


class AllReduceRmsNorm(NormRequest):
    name = "all_reduce_rmsnorm"
    algorithms = (
        Packets(PacketOneShot()),
        Packets(Relayed()),
        _TwoShot("direct"),
        _TwoShot("streamed"),
        _OneShot(),
    )

    x: Buffer
    weight: Buffer
    algorithm: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    def check(self) -> None:
        check_rows("x", self.x)
        self.check_norm(self.weight, self.outputs()[-1])

    def outputs(self) -> list[Output]:
        return self.norm_outputs(self.x, self.x.shape[:-1], self.x.shape)

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        x = plan.dense(self.x)
        total = Reduction(x, plan.empty(x.shape, x.dtype), "sum")
        job = SumAndNorm(total, self.job(plan, self.weight, outputs))
        launch_best(plan, self.algorithms, job, self.algorithm, x.nbytes)
