"""Reduce-scatter, residual, RMSNorm, quantisation and all-gather in one kernel.

One program owns a row from its reduction to its gather, so nothing in between touches memory.
A rank's links carry `(W - 1) / W` of `x` in, and with `gather` as much of the result out.
A few rows travel as packets instead, at twice those bytes, and several programs share each.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, Routed, launch_best
from symfuse.comms.cost import Cost, packets_cost, scatter_cost, two_shot_cost
from symfuse.comms.offers import make_offer
from symfuse.comms.routes import (
    Chunk,
    count_of,
    first_start,
    offset_of,
    prefetch_chunk,
    scatter,
    sources_for,
    stride,
)
from symfuse.comms.schedule import Offer, Parts, Schedule
from symfuse.comms.shards import shard_sizes
from symfuse.fused.norm.request import NormRequest
from symfuse.fused.norm.rmsnorm import Norm, NormJob, add_norm_quantize, load_norm_inputs
from symfuse.fused.norm.split_rows import (
    gather_parts,
    load_parts,
    norm_part,
    row_of,
    size_of,
    split_rows,
    threads_for,
    tile_of,
)
from symfuse.fused.rows import Rows, check_rows, divide_rows
from symfuse.fused.tiles import Tile, collect_planes, load_rows, publish_planes, store_planes
from symfuse.runtime.calls import Buffer, Buffers, Communicator, Output, Planner
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy, pick
from symfuse.runtime.device.packets import exchange_and_reduce
from symfuse.runtime.device.prefetch import prefetch_run
from symfuse.runtime.device.reduce import reduce_blocks
from symfuse.runtime.device.teams import team_ranks

_PACKET_TOLL = 11  # A byte in packets holds a program up as long as this many plain ones: a fit.


@triton.jit
def _reduce_scatter_rmsnorm_kernel(
    frame: Frame,
    x: tl.tensor,
    norm: Norm,
    planes: tl.tuple,
    shards: Parts,
    schedule: Schedule,
    offer: Offer,
    GATHER: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = norm.rows
    ahead = Chunk(shards, first_start(schedule), schedule.chunk)
    prefetch_chunk(frame, x, ahead, ROWS.tiling)
    if norm.residual is not None:
        least = count_of(ahead, len(frame.heaps) - 1) * ROWS.width  # The last shard is shortest.
        prefetch_run(frame, norm.residual + ahead.start * ROWS.width, least, ROWS.block)
    link = begin(frame)
    link, routes = make_offer(link, x, [plane.pointer for plane in planes] if GATHER else (), offer)
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        chunk = Chunk(shards, start, schedule.chunk)
        row, count = offset_of(chunk, frame.rank), count_of(chunk, frame.rank)
        link, routes = scatter(link, routes, x, chunk, ROWS.tiling)
        if healthy(link):
            sources = sources_for(link, routes, x, row * ROWS.width)
            for first in tl.range(0, count, ROWS.per_tile, disable_licm=True):
                tile = Tile(first, count, chunk.size)
                inputs = load_norm_inputs(norm, start, tile)
                total = reduce_blocks(
                    [load_rows(s, tile, ROWS) for s in sources], "sum", frame.arch
                )
                blocks = add_norm_quantize(total, inputs, norm, start, tile, frame.arch)
                if GATHER:
                    publish_planes(link, routes, planes, row, tile, blocks)
                else:
                    store_planes(planes, start, tile, blocks)
        if GATHER and not routes.push.every:
            link = barrier(link)  # It also tells that the peers have read this chunk of x.
            collect_planes(link, planes, chunk)
    if routes.push.every if GATHER else routes.pull.some:
        link = barrier(link)  # Every peer has read this rank's x and written its out.
    finish(link)


@triton.jit
def _packets_kernel(
    frame: Frame, x: tl.tensor, norm: Norm, planes: tl.tuple, shards: Parts, GATHER: tl.constexpr
) -> None:
    ROWS: tl.constexpr = norm.rows
    ranks, row = team_ranks(frame), row_of(ROWS)
    tile = tile_of(pick(shards.counts, frame.rank), ROWS)
    sent = size_of(tile_of(pick(shards.counts, ranks), ROWS), ROWS)
    firsts = x + pick(shards.offsets, ranks) * ROWS.width
    terms, inputs = load_parts(frame, firsts, sent, norm, tile)
    link, total = exchange_and_reduce(begin(frame), terms, sent, size_of(tile, ROWS), "sum")
    link, blocks = norm_part(link, total, inputs, norm, tile)
    if GATHER:
        link = gather_parts(link, planes, blocks, shards)
    elif healthy(link):
        store_planes(planes, row, tile, blocks)
    finish(link)


class ScatterAndNorm(NamedTuple):
    x: Buffer
    norm: NormJob
    shards: Parts
    """In rows. The first is the longest."""
    gather: bool

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Of a row on its way to its owner, and on its way from there."""
        planes = self.norm.planes
        return planes.rows.padded_bytes, planes.row_bytes * self.gather

    @property
    def sent_bytes(self) -> tuple[int, int]:
        """By a rank, on each of those ways."""
        rows = self.shards.counts[0] * (len(self.shards.counts) - 1)
        return rows * self.row_bytes[0], rows * self.row_bytes[1]

    @property
    def owner_bytes(self) -> int:
        """That pass through a row's owner."""
        return len(self.shards.counts) * sum(self.row_bytes)


class _Packets(Algorithm[ScatterAndNorm]):
    name = "packets"

    def _split(self, plan: Planner, job: ScatterAndNorm) -> Any:
        return split_rows(plan.comm, job.shards.counts[0], job.x)

    def unmet(self, plan: Planner, job: ScatterAndNorm) -> str | None:
        if job.gather and job.norm.planes.keep_unquantised and job.norm.planes.format:
            return "it does not gather the unquantised rows too"
        return None if self._split(plan, job) else "x has too many rows for it, or too long ones"

    def cost(self, plan: Planner, job: ScatterAndNorm) -> Cost:
        shots, parts = 1 + job.gather, self._split(plan, job).parts
        cost = packets_cost(plan.comm, 0, sum(job.sent_bytes) / shots, shots)
        return cost._replace(serial_bytes=_PACKET_TOLL * job.owner_bytes / parts)

    def launch(self, plan: Planner, job: ScatterAndNorm) -> None:
        rows = self._split(plan, job)
        plan.launch(
            _packets_kernel,
            max(job.shards.counts[0], 1) * rows.parts,
            *(job.x, *job.norm.arguments(plan, rows), job.shards),
            results=job.norm.results,
            threads=threads_for(rows, plan.comm.world_size),
            GATHER=job.gather,
        )


class _Chunks(Routed[ScatterAndNorm]):
    needs = "x or a gathered out"

    def shared(self, job: ScatterAndNorm) -> tuple[Buffers, Buffers]:
        return [job.x], job.norm.outputs[:-1] if job.gather else []

    def cost(self, plan: Planner, job: ScatterAndNorm) -> Cost:
        route, (scattered, gathered) = self.route(plan, job), job.sent_bytes
        cost = (
            two_shot_cost(route, scattered, gathered)
            if job.gather
            else scatter_cost(route, scattered)
        )
        return cost._replace(serial_bytes=job.owner_bytes)

    def launch(self, plan: Planner, job: ScatterAndNorm) -> None:
        norm_in_chunks(plan, job, self.offer(plan, job))


def norm_in_chunks(plan: Planner, job: ScatterAndNorm, offer: Offer) -> None:
    route = offer.agreed
    longest, (inward, outward) = job.shards.counts[0], job.row_bytes
    staged = max(0 if route.pull else inward, 0 if route.push else outward)
    rows, threads = _tile(plan.comm, job.norm, longest, bool(staged))
    grid = divide_rows(plan, longest, rows, staged)
    # With the chunks settled, a rank may choose its own tile.
    if offer.pull_bytes and plan.in_pool(job.x):
        rows, threads = _tile(plan.comm, job.norm, longest, staged=False)
    plan.launch(
        _reduce_scatter_rmsnorm_kernel,
        grid.programs,
        *(job.x, *job.norm.arguments(plan, rows), job.shards, grid.schedule, offer),
        results=job.norm.results,
        channels=grid.channels,
        threads=threads,
        GATHER=job.gather,
    )


def _tile(comm: Communicator, job: NormJob, longest: int, staged: bool) -> tuple[Rows, int]:
    """A tile and its threads. To keep memory busy, a program needs four rows' loads in flight."""
    rows = job.planes.rows
    if comm.world_size > 2:
        return rows, 512
    many = longest >= 4 * comm.programs * rows.per_tile
    if many and not staged and rows.block <= 8192 and job.outputs[-1].itemsize == 2:
        return replace(rows, per_tile=2 * rows.per_tile), 512
    return rows, 256


class ReduceScatterRmsNorm(NormRequest):
    name = "reduce_scatter_rmsnorm"
    algorithms = (_Packets(), _Chunks("direct"), _Chunks("streamed"))

    x: Buffer
    weight: Buffer
    gather: bool = False
    algorithm: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def shard_sizes(self) -> tuple[int, ...]:
        return shard_sizes(math.prod(self.x.shape[:-1]), self.group.world_size)

    def check(self) -> None:
        check_rows("x", self.x)
        self.check_norm(self.weight, self.outputs()[-1])

    def outputs(self) -> list[Output]:
        x, own = self.x, self.shard_sizes[self.group.rank]
        return self.norm_outputs(x, x.shape[:-1] if self.gather else (own,), (own, x.shape[-1]))

    def terms(self) -> dict[str, object]:
        return super().terms() | self.shard_terms(self.shard_sizes)

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        x, norm = plan.dense(self.x), self.job(plan, self.weight, outputs)
        job = ScatterAndNorm(x, norm, Parts.adjacent(self.shard_sizes), bool(self.gather))
        launch_best(plan, self.algorithms, job, self.algorithm, x.nbytes)
