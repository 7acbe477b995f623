"""Dividing a message among ranks, programs and rounds. Only agreed values may go in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from symfuse.runtime.calls import Communicator
from symfuse.runtime.constant import Constant
from symfuse.runtime.launch.parameters import Ints
from symfuse.runtime.sizes import ceil_div, next_power_of_2, round_up

ACCESSES = 4096  # That a program has in flight, to keep its share of memory busy.
_MIN_CHUNK_BYTES = 4 << 10  # Below this, another program costs more in signals than it gains.
_ROUND_BYTES = 128 << 10  # From a program to all its peers. More falls out of the L2.
_BUSY_PROGRAMS = 128  # On a GPU, for which that holds.


class Parts(NamedTuple):
    """For each rank, a range of units in a tensor."""

    offsets: Ints
    counts: Ints

    @staticmethod
    def adjacent(counts: Sequence[int]) -> "Parts":
        return Parts(Ints(accumulate(counts[:-1], initial=0)), Ints(counts))

    @staticmethod
    def overlaid(counts: Sequence[int]) -> "Parts":
        return Parts(Ints([0] * len(counts)), Ints(counts))

    def divided(self, unit: int) -> "Parts":
        return Parts(*(Ints([n // unit for n in field]) for field in self))


class Schedule(NamedTuple):
    """Programs take turns at chunks of `chunk` units, the same chunk of every part.

    So a program meets the same units in every phase, and its own barriers cover them.
    """

    chunk: int
    longest: int
    """At least 1, so that an empty call still meets its peers."""

    def programs(self, limit: int) -> int:
        return min(ceil_div(self.longest, self.chunk), limit)


@dataclass(frozen=True)
class Tiling(Constant):
    width: int
    """Elements in a unit: a row, or in a flat message the widest vector that divides all parts."""
    tile: int
    """Elements that a program has in flight at once."""


@dataclass(frozen=True)
class Route(Constant):
    """What all ranks know before the kernel. It may find that tensors from the pool do better."""

    pull: bool = False
    """Inputs are read from the peers' heap tensors, rather than sent through staging buffers."""
    push: bool = False
    """Outputs are written to the peers' heap tensors, likewise."""


class Offer(NamedTuple):
    """What peers may access in place on this rank."""

    agreed: Route
    pull_bytes: int
    """An input beyond that, if it lies in so many of the heap's bytes: all of them, or none."""
    push_bytes: int


NO_OFFER = Offer(Route(), 0, 0)


def vector_width(itemsize: int, *parts: Parts) -> int:
    return math.gcd(16 // itemsize, *(n for part in parts for field in part for n in field))


def copy_tiling(width: int, itemsize: int) -> Tiling:
    """Each access is as wide as the unit allows."""
    return Tiling(width, ACCESSES * math.gcd(16 // itemsize, width))


def balanced(longest: int, programs: int, *, least: int, most: int, step: int = 1) -> Schedule:
    """Equal chunks, in as few rounds as `most` allows. `most` is a multiple of `step`."""
    longest = max(longest, 1)
    turns = programs * ceil_div(longest, programs * most)
    return Schedule(min(round_up(max(ceil_div(longest, turns), least), step), most), longest)


def idle_factor(comm: Communicator) -> int:
    """Fewer programs have longer rounds in the same L2. They need them, to wait less often."""
    return (
        max(_BUSY_PROGRAMS // (comm.programs * comm.ranks_per_gpu), 1) if comm.ranks_per_gpu else 1
    )


def staging_bytes(comm: Communicator) -> int:
    """What a plain collective fills of a staging buffer. Row kernels gain from fewer barriers."""
    return min(
        comm.slot_bytes, _ROUND_BYTES * idle_factor(comm) // next_power_of_2(comm.world_size)
    )


def stream_schedule(comm: Communicator, longest: int, unit_bytes: int) -> Schedule:
    least, most, step = (n // unit_bytes for n in (_MIN_CHUNK_BYTES, staging_bytes(comm), 256))
    return balanced(longest, comm.programs, least=least, most=most, step=step)
