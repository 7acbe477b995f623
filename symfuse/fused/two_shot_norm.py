"""A two-shot all-reduce whose second shot ends in the norm, with all rows on every rank.

The ranks hand out sums, not results: each needs the whole new residual, so that sends less.
Every rank then normalises the sums straight from its mail.
"""

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import heap_offset, shard_sizes
from symfuse.comms.plan import Parts, Schedule
from symfuse.comms.reduction import reduce_into
from symfuse.comms.routes import (
    Piece,
    count_of,
    first_start,
    offset_of,
    prefetch_piece,
    scatter,
    sources_for,
    stride,
)
from symfuse.fused.norm import Norm, NormCall, add_residual, load_norm_inputs, norm_quantize
from symfuse.fused.rows import Rows, plan_rows
from symfuse.fused.tiles import Tile, load_rows, store_planes
from symfuse.runtime.call import Call
from symfuse.runtime.device.addresses import inbox, outbox
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.fabric import Fabric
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
    prefetch_piece(frame, x, Piece(shards, first_start(schedule), schedule.piece), ROWS.tiling)
    link = begin(frame)
    if PULL:
        link = barrier(link)  # Every peer's x is ready.
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        piece = Piece(shards, start, schedule.piece)
        if not PULL:
            link = scatter(link, x, piece, ROWS.tiling)
        sources = sources_for(link, x, offset_of(piece, frame.rank) * ROWS.width, PULL)
        reduce_into(link, sources, _outboxes(link, x.dtype.element_ty), piece, "sum", ROWS.tiling)
        link = barrier(link)  # It also tells that the peers have read this piece of x.
        if healthy(link):
            _norm_mail(link, norm, planes, piece)
    finish(link)


@triton.jit
def _outboxes(link: Link, DTYPE: tl.constexpr) -> tl.tuple:
    outboxes: tl.tuple = ()
    for rank in tl.static_range(len(link.frame.heaps)):
        outboxes += (outbox(link, rank, DTYPE),)
    return outboxes


@triton.jit
def _norm_mail(link: Link, norm: Norm, planes: tl.tuple, piece: Piece) -> None:
    """Normalise every rank's sums, a tile at a time, while the next tile is on its way."""
    total, inputs = _load_mail(link, norm, piece, tl.full((), 0, tl.int32))
    tiles = len(link.frame.heaps) * tl.cdiv(piece.size.to(tl.int32), norm.rows.per_tile)
    for index in tl.range(0, tiles, disable_licm=True):
        _, row, tile = _locate(link, norm, piece, index)
        h = add_residual(total, inputs, norm, row, tile, link.frame.arch)
        following = _load_mail(link, norm, piece, index + 1)  # Into the registers just freed.
        store_planes(planes, row, tile, norm_quantize(h, inputs, norm, link.frame.arch))
        total, inputs = following


@triton.jit
def _load_mail(link: Link, norm: Norm, piece: Piece, index: tl.tensor) -> tl.tuple:
    owner, row, tile = _locate(link, norm, piece, index)
    total = load_rows(inbox(link, owner, norm.residual_out.dtype.element_ty), tile, norm.rows)
    return total, load_norm_inputs(norm, row, tile)


@triton.jit
def _locate(link: Link, norm: Norm, piece: Piece, index: tl.tensor) -> tl.tuple:
    """A tile's owner, that rank's first row in the piece, and the tile.

    The owners take turns, so an `index` past the last tile is past its owner's rows.
    """
    WORLD: tl.constexpr = len(link.frame.heaps)
    owner, first = index % WORLD, index // WORLD * norm.rows.per_tile
    return owner, offset_of(piece, owner), Tile(first, count_of(piece, owner), piece.size)


def two_shot_norm_pays(fabric: Fabric, count: int, rows: Rows) -> bool:
    """Where it does not, a norm of its own does better: that has more programs and registers."""
    busy = 2 * ceil_div(count, fabric.world_size * rows.per_tile) > fabric.programs
    tile_bytes = rows.per_tile * rows.block * rows.itemsize
    return busy and tile_bytes <= min(fabric.slot_bytes, _MOST_TILE_BYTES)


def launch_two_shot_norm(call: Call, x: torch.Tensor, job: NormCall, algorithm: str) -> None:
    rows, pull = job.norm.rows, algorithm == "direct"
    shards = Parts.adjacent(shard_sizes(x.numel() // rows.width, call.fabric.world_size))
    plan = plan_rows(call, shards.counts[0], rows, rows.padded_bytes)
    places = {"x at": heap_offset(call, x)} if pull else {}
    call.launch(
        _two_shot_norm_kernel,
        plan.programs,
        *(x, *job.tiled(rows), shards, plan.schedule),
        agreed={**job.agreed, "algorithm": algorithm, **places},
        results=job.results,
        threads=512,
        PULL=pull,
    )
