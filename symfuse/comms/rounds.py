"""Sending a message as packets. A launch is one round, in which each program has one chunk.

Packets pay only for messages that fit a round. A loop over rounds would cost those messages a
third more registers, so a longer one takes several launches.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from symfuse.comms.routes import Chunk, count_of, offset_of
from symfuse.comms.schedule import Parts, Tiling, balanced
from symfuse.runtime.calls import Buffer, Communicator, Planner
from symfuse.runtime.device import layout
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.device.prefetch import prefetch_blocks
from symfuse.runtime.device.target import await_stream
from symfuse.runtime.device.teams import load_steps, store_steps, team_ranks
from symfuse.runtime.sizes import next_power_of_2

PACKET_THREADS = 512  # A thread's packets take their turns, so each thread should have few.


class Round(NamedTuple):
    """Program `p` has the `chunk` units from `first + p * chunk` on, in every part."""

    first: int
    chunk: int


class _Shape(NamedTuple):
    threads: int
    step_bytes: int
    """What a program sends each peer when every thread sends one pair of packets."""
    tile_bytes: int


def packet_programs(comm: Communicator) -> int:
    return min(comm.programs, layout.packet_programs(comm.world_size))


def _shapes(comm: Communicator, shots: int, unit_bytes: int) -> list[_Shape]:
    """Smallest first: threads and steps cost their instructions even where they are masked off."""
    most, shapes = PACKET_THREADS, []
    for threads, steps in (most // 2, 2), (most, 2), (most, 8 // shots):
        step = 8 * threads // next_power_of_2(comm.world_size)
        shapes.append(_Shape(threads, step, min(steps * step, 8 << 10)))
    return shapes if unit_bytes >= 8 else shapes[:-1]  # Narrow accesses take more registers.


def round_bytes(comm: Communicator, shots: int, unit_bytes: int) -> int:
    """The most that a rank sends a peer in a round: its packets must fit registers."""
    return packet_programs(comm) * _shapes(comm, shots, unit_bytes)[-1].tile_bytes


def launch_rounds(
    plan: Planner,
    kernel: Any,
    args: tuple[Any, ...],
    longest: int,
    width: int,
    *,
    shots: int = 1,
    result: Buffer,
    **constants: Any,
) -> None:
    """Queue `kernel(frame, *args, round, TILING)` until parts of `longest` units have gone.

    A unit is `width` elements of the first argument.
    """
    programs, itemsize = packet_programs(plan.comm), args[0].dtype.itemsize
    unit = width * itemsize
    shapes = _shapes(plan.comm, shots, unit)
    shape = next((s for s in shapes if longest * unit <= programs * s.tile_bytes), shapes[-1])
    least, most = min(shape.step_bytes, 1 << 10) // unit, shape.tile_bytes // unit
    schedule = balanced(longest, programs, least=least, most=most, step=256 // unit)
    programs = schedule.programs(programs)
    firsts = range(0, schedule.longest, programs * schedule.chunk)
    for first in firsts:
        plan.launch(
            kernel,
            programs,
            *(*args, Round(first, schedule.chunk)),
            # A fault is sticky, so the last launch alone need fill the result with NaN.
            results=[result if first == firsts[-1] else plan.empty((0,), result.dtype)],
            threads=shape.threads,
            TILING=Tiling(width, shape.tile_bytes // itemsize),
            **constants,
        )


@triton.jit
def chunk_of(parts: Parts, this: Round) -> Chunk:
    return Chunk(parts, this.first + tl.program_id(0) * this.chunk, this.chunk)


@triton.jit
def load_for_teams(
    frame: Frame, x: tl.tensor, chunk: Chunk, TILING: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The chunk of each team's part of `x`, and its number of elements.

    It may come before `begin`, so that the loads are on their way while the channel is claimed.
    """
    ranks = team_ranks(frame)
    starts, counts = x + offset_of(chunk, ranks) * TILING.width, count_of(chunk, ranks)
    prefetch_blocks(frame, starts, counts * TILING.width, TILING.tile)
    await_stream(frame.arch)
    return load_steps(frame, starts, counts * TILING.width, TILING.tile), counts * TILING.width


@triton.jit
def store_from_teams(
    link: Link, out: tl.tensor, chunk: Chunk, steps: tl.tuple, TILING: tl.constexpr
) -> None:
    """The reverse of `load_for_teams`, unless the call has failed."""
    ranks = team_ranks(link.frame)
    starts, counts = out + offset_of(chunk, ranks) * TILING.width, count_of(chunk, ranks)
    store_steps(link.frame, starts, tl.where(healthy(link), counts, 0) * TILING.width, steps)
