"""A two-shot all-reduce whose second shot ends in the norm, with all rows on every rank.

The ranks hand out sums, not results: each needs the whole new residual, so that sends less.
Every rank then normalises the sums straight from its staging buffers.
"""

import triton
import triton.language as tl

from symfuse.comms.reduction import reduce_into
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
from symfuse.comms.schedule import Parts, Schedule
from symfuse.comms.shards import shard_sizes
from symfuse.fused.norm.rmsnorm import Norm, NormJob, add_residual, load_norm_inputs, norm_quantize
from symfuse.fused.rows import divide_rows
from symfuse.fused.tiles import Tile, load_rows, store_planes
from symfuse.runtime.calls import Buffer, Communicator, Planner
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.sizes import ceil_div

_MOST_TILE_BYTES = 16 << 10  # A program's registers hold two tiles, and their residuals.


@triton.jit
def _two_shot_norm_kernel(
    frame: Frame,
    x: tl.tensor,
    norm: Norm,
    planes: tl.tuple,
    shards: Parts,
    schedule: Schedule,
    PULL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = norm.rows
    prefetch_chunk(frame, x, Chunk(shards, first_start(schedule), schedule.chunk), ROWS.tiling)
    link = begin(frame)
    if PULL:
        link = barrier(link)  # Every peer's x is ready.
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        chunk = Chunk(shards, start, schedule.chunk)
        if not PULL:
            link = scatter(link, x, chunk, ROWS.tiling)
        sources = sources_for(link, x, offset_of(chunk, frame.rank) * ROWS.width, PULL)
        reduce_into(
            link, sources, _send_buffers(link, x.dtype.element_ty), chunk, "sum", ROWS.tiling
        )
        link = barrier(link)  # It also tells that the peers have read this chunk of x.
        if healthy(link):
            _norm_staged(link, norm, planes, chunk, x.dtype.element_ty)
    finish(link)


@triton.jit
def _send_buffers(link: Link, DTYPE: tl.constexpr) -> tl.tuple:
    buffers: tl.tuple = ()
    for rank in tl.static_range(len(link.frame.heaps)):
        buffers += (send_buffer(link, rank, DTYPE),)
    return buffers


@triton.jit
def _norm_staged(
    link: Link, norm: Norm, planes: tl.tuple, chunk: Chunk, DTYPE: tl.constexpr
) -> None:
    """Normalise every rank's sums, a tile at a time, while the next tile is on its way."""
    total, inputs = _load_staged(link, norm, chunk, tl.full((), 0, tl.int32), DTYPE)
    tiles = len(link.frame.heaps) * tl.cdiv(chunk.size.to(tl.int32), norm.rows.per_tile)
    for index in tl.range(0, tiles, disable_licm=True):
        _, row, tile = _locate(link, norm, chunk, index)
        h = add_residual(total, inputs, norm, row, tile, link.frame.arch)
        # Into the registers just freed.
        following = _load_staged(link, norm, chunk, index + 1, DTYPE)
        store_planes(planes, row, tile, norm_quantize(h, inputs, norm, DTYPE, link.frame.arch))
        total, inputs = following


@triton.jit
def _load_staged(
    link: Link, norm: Norm, chunk: Chunk, index: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    owner, row, tile = _locate(link, norm, chunk, index)
    total = load_rows(recv_buffer(link, owner, DTYPE), tile, norm.rows)
    return total, load_norm_inputs(norm, row, tile)


@triton.jit
def _locate(link: Link, norm: Norm, chunk: Chunk, index: tl.tensor) -> tl.tuple:
    """A tile's owner, that rank's first row in the chunk, and the tile.

    The owners take turns, so an `index` past the last tile is past its owner's rows.
    """
    WORLD: tl.constexpr = len(link.frame.heaps)
    owner, first = index % WORLD, index // WORLD * norm.rows.per_tile
    return owner, offset_of(chunk, owner), Tile(first, count_of(chunk, owner), chunk.size)


def two_shot_norm_pays(comm: Communicator, count: int, job: NormJob) -> bool:
    """Where it does not, a norm of its own does better: that has more programs and registers."""
    rows = job.planes.rows
    busy = 2 * ceil_div(count, comm.world_size * rows.per_tile) > comm.programs
    tile_bytes = rows.per_tile * rows.block * job.outputs[-1].itemsize  # Of the residual.
    return busy and tile_bytes <= min(comm.slot_bytes, _MOST_TILE_BYTES)


def launch_two_shot_norm(plan: Planner, x: Buffer, job: NormJob, pull: bool) -> None:
    rows = job.planes.rows
    shards = Parts.adjacent(shard_sizes(x.numel() // rows.width, plan.comm.world_size))
    grid = divide_rows(plan, shards.counts[0], rows, rows.padded_bytes)
    plan.launch(
        _two_shot_norm_kernel,
        grid.programs,
        *(x, *job.arguments(plan, rows), shards, grid.schedule),
        results=job.results,
        threads=512,
        PULL=pull,
    )
