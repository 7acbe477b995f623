"""Device side: how a piece reaches its owner, and how results reach every rank.

Either way there are two routes. Heap tensors are accessed in place, between an entry and an exit
barrier. Anything else goes through the mailboxes, a piece and a barrier at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.plan import Parts, Schedule
from symfuse.runtime.device.addresses import inbox, on_peer, outbox
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.link import Link, healthy, pick


class Piece(NamedTuple):
    """Units `[start, start + size)` of every rank's part."""

    parts: Parts
    start: tl.tensor
    size: tl.tensor


@triton.jit
def first_start(schedule: Schedule) -> tl.tensor:
    return tl.program_id(0) * schedule.piece


@triton.jit
def stride(schedule: Schedule) -> tl.tensor:
    return tl.num_programs(0) * schedule.piece


@triton.jit
def offset_of(piece: Piece, rank: tl.tensor) -> tl.tensor:
    return pick(piece.parts.offsets, rank) + piece.start


@triton.jit
def count_of(piece: Piece, rank: tl.tensor) -> tl.tensor:
    left = pick(piece.parts.counts, rank) - piece.start
    return tl.maximum(tl.minimum(left, piece.size), 0).to(tl.int32)


@triton.jit
def tile_index(TILING: tl.constexpr) -> tl.tensor:
    return tl.max_contiguous(tl.arange(0, TILING.tile), TILING.vector)


@triton.jit
def counts_of(piece: Piece, WIDTH: tl.constexpr) -> tl.tuple:
    """The elements of this piece in each part."""
    counts = ()
    for rank in tl.static_range(len(piece.parts.counts)):
        counts += (count_of(piece, rank) * WIDTH,)
    return counts


@triton.jit
def places_of(tensor: tl.tensor, piece: Piece, WIDTH: tl.constexpr) -> tl.tuple:
    """Where this piece starts in each part of `tensor`."""
    places = ()
    for rank in tl.static_range(len(piece.parts.counts)):
        places += (tensor + offset_of(piece, rank) * WIDTH,)
    return places


@triton.jit
def load_tiles(
    sources: tl.tuple, counts: tl.tuple, index: tl.tensor, SAME: tl.constexpr
) -> tl.tuple:
    """A tile from each source. `SAME` says that all are the same, so one load serves."""
    if SAME:
        count = counts[0]
        for rank in tl.static_range(1, len(counts)):
            count = tl.maximum(count, counts[rank])
        tile = tl.load(sources[0] + index, index < count)
        tiles = [tile for _ in sources]
    else:
        tiles = ()
        for rank in tl.static_range(len(sources)):
            tiles += (tl.load(sources[rank] + index, index < counts[rank]),)
    return tiles


@triton.jit
def store_tiles(targets: tl.tuple, counts: tl.tuple, index: tl.tensor, tiles: tl.tuple) -> None:
    for rank in tl.static_range(len(targets)):
        tl.store(targets[rank] + index, tiles[rank], index < counts[rank])


@triton.jit
def copy_all(
    sources: tl.tuple,
    targets: tl.tuple,
    counts: tl.tuple,
    size: tl.tensor,
    TILING: tl.constexpr,
    SAME: tl.constexpr = False,
) -> None:
    """One copy per rank, of up to `size` units. They advance together, to keep all links busy."""
    for done in range(0, size.to(tl.int32) * TILING.width, TILING.tile):
        index = done + tile_index(TILING)
        store_tiles(targets, counts, index, load_tiles(sources, counts, index, SAME))


@triton.jit
def all_but(excluded: tl.tensor, counts: tl.tuple) -> tl.tuple:
    others = ()
    for rank in tl.static_range(len(counts)):
        others += (tl.where(excluded == rank, 0, counts[rank]),)
    return others


@triton.jit
def sources_for(link: Link, x: tl.tensor, at: tl.tensor, PULL: tl.constexpr) -> tl.tuple:
    """Where to read each rank's `x[at:]`: in its heap, or in what it has sent."""
    sources = ()
    for rank in tl.static_range(len(link.frame.heaps)):
        if PULL:
            sources += (on_peer(link, x, rank) + at,)
        else:
            received = inbox(link, rank, x.dtype.element_ty)
            sources += (tl.where(link.frame.rank == rank, x + at, received),)
    return sources


@triton.jit
def targets_for(
    link: Link, out: tl.tensor, at: tl.tensor, PUSH: tl.constexpr, skip: tl.tensor = 0
) -> tl.tuple:
    """Where to write each rank's `out[at:]`: in its heap, or `skip` elements into its mailbox."""
    targets = ()
    for rank in tl.static_range(len(link.frame.heaps)):
        if PUSH:
            targets += (on_peer(link, out, rank) + at,)
        else:
            mailbox = outbox(link, rank, out.dtype.element_ty) + skip
            targets += (tl.where(link.frame.rank == rank, out + at, mailbox),)
    return targets


@triton.jit
def scatter(link: Link, x: tl.tensor, piece: Piece, TILING: tl.constexpr) -> Link:
    """Send each peer its part of the piece, and wait for what the peers send."""
    if healthy(link):
        counts = all_but(link.frame.rank, counts_of(piece, TILING.width))
        outboxes = targets_for(link, x, 0, False)
        copy_all(places_of(x, piece, TILING.width), outboxes, counts, piece.size, TILING)
    return barrier(link)


@triton.jit
def collect(
    link: Link, out: tl.tensor, piece: Piece, TILING: tl.constexpr, skip: tl.tensor = 0
) -> None:
    """After a barrier, copy what each peer has sent into its part of `out`."""
    if healthy(link):
        inboxes = ()
        for rank in tl.static_range(len(link.frame.heaps)):
            inboxes += (inbox(link, rank, out.dtype.element_ty) + skip,)
        counts = all_but(link.frame.rank, counts_of(piece, TILING.width))
        copy_all(inboxes, places_of(out, piece, TILING.width), counts, piece.size, TILING)
