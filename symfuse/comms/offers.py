"""Device side: how ranks find out which of each other's tensors they can access in place.

They agree beforehand on symmetric tensors. One from the pool may lie anywhere in a heap, and on
some ranks only, so its place travels with the kernel's first barrier. An input is then pulled from
each rank that has it on the heap, and outputs are pushed if every rank has them there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.schedule import Offer
from symfuse.runtime.device.addresses import on_peer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.link import Link, each_rank, healthy, pick, pointer_at
from symfuse.runtime.device.places import NOWHERE, post_places, read_place
from symfuse.runtime.device.target import uniform
from symfuse.runtime.device.teams import covering

_INPUT, _OUTPUTS = tl.constexpr(0), tl.constexpr(1)  # Their first rows in the table of places.


class Side(NamedTuple):
    """Which ranks offer the input, or the outputs. Peers not yet heard count as offering none."""

    own: tl.tensor
    some: tl.tensor
    every: tl.tensor
    differs: tl.tensor
    """Whether ranks differ in their places. Only then is the table read again, which is slower."""
    posted: tl.tuple
    """This rank's tensors, if their places travel."""


class Routes(NamedTuple):
    heard: tl.tensor
    pull: Side
    push: Side


@triton.jit
def make_offer(
    link: Link, x: tl.tensor | None, outs: tl.tuple, offer: Offer
) -> tuple[Link, Routes]:
    """A kernel's step after `begin`. One that only gathers has no `x`."""
    pull = _side(link, _INPUT, () if x is None else (x,), offer.agreed.pull, offer.pull_bytes)
    push = _side(link, _OUTPUTS, outs, offer.agreed.push, offer.push_bytes)
    routes = Routes(tl.full((), 0, tl.int1), pull, push)
    if offer.agreed.push if x is None else offer.agreed.pull:
        link, routes = meet_peers(link, routes)
    return link, routes


@triton.jit
def _side(
    link: Link, ROW: tl.constexpr, tensors: tl.tuple, AGREED: tl.constexpr, reach: tl.tensor
) -> Side:
    posted, agreed = () if AGREED else tensors, tl.full((), AGREED, tl.int1)
    own = post_places(link, ROW, posted, reach) if len(posted) else agreed
    return Side(own, agreed, agreed, tl.full((), 0, tl.int1), posted)


@triton.jit
def meet_peers(link: Link, routes: Routes) -> tuple[Link, Routes]:
    """A barrier. The first one brings the peers' offers, and tells that their tensors are ready."""
    link = barrier(link)
    if not routes.heard:
        pull, push = _heard(link, _INPUT, routes.pull), _heard(link, _OUTPUTS, routes.push)
        routes = Routes(~routes.heard, pull, push)
    return link, routes


@triton.jit
def _heard(link: Link, ROW: tl.constexpr, side: Side) -> Side:
    if len(side.posted):
        WORLD: tl.constexpr = len(link.frame.heaps)
        ranks = tl.minimum(tl.arange(0, covering(WORLD)), WORLD - 1)
        # The table no longer changes, so each warp can read it alone and all of them agree.
        # A bit for each finding: a rank offers, a rank does not, two ranks differ.
        places = read_place(link, ROW, ranks, healthy(link))
        found = tl.where(places == NOWHERE, 2, 1)
        for row in tl.static_range(ROW, ROW + len(side.posted)):
            first = read_place(link, row, 0, healthy(link))
            found |= tl.where(read_place(link, row, ranks, healthy(link)) == first, 0, 4)
        found = uniform(tl.reduce_or(found, 0), link.frame.arch)
        side = Side(side.own, found & 1 != 0, found & 2 == 0, found & 4 != 0, side.posted)
    return side


@triton.jit
def may_send(routes: Routes) -> tl.tensor:
    """For a kernel that only gathers, whose first round may come before it has heard the peers.

    A rank that offers its outputs spends that round on listening. Any other one stages its chunk.
    """
    return routes.heard | ~routes.push.own


@triton.jit
def end_round(link: Link, routes: Routes) -> tuple[Link, Routes, tl.tensor]:
    """The end of such a kernel's round, and whether every rank has sent its chunk in it."""
    heard_before = routes.heard
    if not routes.push.every:
        link, routes = meet_peers(link, routes)
    return link, routes, heard_before | ~routes.push.some


@triton.jit
def input_on(
    link: Link, routes: Routes, rank: tl.tensor, x: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`rank`'s counterpart of `x`, and whether it has offered that."""
    there, place = _find(link, routes.pull, _INPUT, rank, x)
    return there, tl.where(routes.pull.differs, place != NOWHERE, routes.pull.every)


@triton.jit
def output_on(link: Link, routes: Routes, rank: tl.tensor, out: tl.tensor) -> tl.tensor:
    """`rank`'s counterpart of the first output, if outputs are pushed."""
    return _find(link, routes.push, _OUTPUTS, rank, out)[0]


@triton.jit
def outputs_for(link: Link, routes: Routes, out: tl.tensor, INDEX: tl.constexpr = 0) -> tl.tuple:
    """Likewise each rank's, of the output with this index."""
    ranks = each_rank(link.frame)
    if routes.push.differs:
        found = [_find(link, routes.push, _OUTPUTS + INDEX, rank, out)[0] for rank in ranks]
    else:
        found = [on_peer(link, out, rank) for rank in ranks]
    return found


@triton.jit
def _find(
    link: Link, side: Side, ROW: tl.constexpr, rank: tl.tensor, own: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    place = own.to(tl.int64) - link.frame.heap
    if len(side.posted):
        place = tl.where(side.differs, read_place(link, ROW, rank, side.differs), place)
    return pointer_at(pick(link.frame.heaps, rank) + place, own.dtype.element_ty), place
