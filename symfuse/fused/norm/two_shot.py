"""A two-shot all-reduce whose second shot ends in the norm, with all rows on every rank.

A program has the same rows on every rank. Each rank sums a shard of those, which need not be whole
rows, so even one row keeps all links busy. The ranks hand out sums, not results: each needs the
whole new residual, so that sends less. The sums meet end to end in the staging buffers, from where
every rank normalises them.
"""

import math

import triton
import triton.language as tl

from symfuse.comms.offers import make_offer
from symfuse.comms.reduction import reduce_into
from symfuse.comms.routes import (
    Chunk,
    first_start,
    offset_of,
    prefetch_chunk,
    scatter,
    sources_for,
    stride,
)
from symfuse.comms.schedule import Offer, Parts, Schedule, copy_tiling
from symfuse.fused.norm.rmsnorm import Norm, NormJob, add_residual, load_norm_inputs, norm_quantize
from symfuse.fused.rows import divide_rows
from symfuse.fused.tiles import Tile, load_rows, store_planes
from symfuse.runtime.calls import Buffer, Planner
from symfuse.runtime.device.addresses import joint_recv_buffer, joint_send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, each_rank, healthy
from symfuse.runtime.device.prefetch import prefetch_run
from symfuse.runtime.sizes import ceil_div, round_up

_TWO_TILES_BYTES = 16 << 10  # The largest tile of which registers hold two, and their residuals.


@triton.jit
def _two_shot_norm_kernel(
    frame: Frame,
    x: tl.tensor,
    norm: Norm,
    planes: tl.tuple,
    count: tl.tensor,
    schedule: Schedule,
    offer: Offer,
    TILING: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = norm.rows
    DTYPE: tl.constexpr = x.dtype.element_ty
    first = first_start(schedule)
    rows = _rows_at(first, count, schedule)
    prefetch_chunk(frame, x, _shards_of(frame, first, rows, ROWS, TILING), TILING)
    if norm.residual is not None:
        prefetch_run(frame, norm.residual + first * ROWS.width, rows * ROWS.width, ROWS.block)
    link = begin(frame)
    link, routes = make_offer(link, x, (), offer)
    for start in tl.range(first, schedule.longest, stride(schedule), disable_licm=True):
        rows = _rows_at(start, count, schedule)
        chunk = _shards_of(frame, start, rows, ROWS, TILING)
        link, routes = scatter(link, routes, x, chunk, TILING)
        own = offset_of(chunk, frame.rank)
        sources = sources_for(link, routes, x, own * TILING.width)
        at = (own - chunk.start) * TILING.width
        targets = [joint_send_buffer(link, rank, DTYPE) + at for rank in each_rank(frame)]
        reduce_into(link, sources, targets, chunk, "sum", TILING)
        link = barrier(link)  # It also tells that the peers have read this chunk of x.
        if healthy(link):
            _norm_staged(link, joint_recv_buffer(link, DTYPE), norm, planes, start, rows, AHEAD)
    finish(link)


@triton.jit
def _rows_at(start: tl.tensor, count: tl.tensor, schedule: Schedule) -> tl.tensor:
    return tl.minimum(count - start, schedule.chunk).to(tl.int32)


@triton.jit
def _shards_of(
    frame: Frame, start: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, TILING: tl.constexpr
) -> Chunk:
    """`rows` rows from `start` on, as a flat run with a shard for each rank."""
    UNITS: tl.constexpr = ROWS.width // TILING.width
    start, shard = start * UNITS, tl.cdiv(rows * UNITS, len(frame.heaps))
    offsets: tl.tuple = [rank * shard for rank in each_rank(frame)]
    ends: tl.tuple = [start + rows * UNITS - offset for offset in offsets]
    return Chunk(Parts(offsets, ends), start, shard)


@triton.jit
def _norm_staged(
    link: Link,
    sums: tl.tensor,
    norm: Norm,
    planes: tl.tuple,
    start: tl.tensor,
    rows: tl.tensor,
    AHEAD: tl.constexpr,
) -> None:
    """A tile at a time. With `AHEAD`, the next one is on its way meanwhile."""
    ARCH: tl.constexpr = link.frame.arch
    STEP: tl.constexpr = norm.rows.per_tile
    total, inputs = _load_staged(sums, norm, start, Tile(tl.zeros_like(rows), rows, rows))
    for first in tl.range(0, rows, STEP, disable_licm=True):
        tile, following = Tile(first, rows, rows), Tile(first + STEP, rows, rows)
        h = add_residual(total, inputs, norm, start, tile, ARCH)
        if AHEAD:
            loaded = _load_staged(sums, norm, start, following)  # Into the registers just freed.
        store_planes(planes, start, tile, norm_quantize(h, inputs, norm, total.dtype, ARCH))
        total, inputs = loaded if AHEAD else _load_staged(sums, norm, start, following)


@triton.jit
def _load_staged(sums: tl.tensor, norm: Norm, start: tl.tensor, tile: Tile) -> tl.tuple:
    return load_rows(sums, tile, norm.rows), load_norm_inputs(norm, start, tile)


def launch_two_shot_norm(plan: Planner, x: Buffer, job: NormJob, offer: Offer) -> None:
    rows = job.planes.rows
    count, share = x.numel() // rows.width, ceil_div(rows.padded_bytes, plan.comm.world_size)
    grid = divide_rows(plan, count, rows, round_up(share, 16))
    plan.launch(
        _two_shot_norm_kernel,
        grid.programs,
        *(x, *job.arguments(plan, rows), count, grid.schedule, offer),
        results=job.results,
        channels=grid.channels,
        threads=512,
        TILING=copy_tiling(math.gcd(16 // x.itemsize, rows.width), x.itemsize),
        AHEAD=rows.per_tile * rows.block * job.outputs[-1].itemsize <= _TWO_TILES_BYTES,
    )
