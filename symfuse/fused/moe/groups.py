"""Dealing out the tiles of several experts, whose row counts may be known only on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from symfuse.fused.gemm import tile_at
from symfuse.runtime.arch import Arch
from symfuse.runtime.calls import Buffer, Planner
from symfuse.runtime.constant import Constant
from symfuse.runtime.device.target import admit_next_kernel, await_stream
from symfuse.runtime.sizes import ceil_div, next_power_of_2

_MOST_PROGRAMS = 2048  # Beyond that they take turns, so that unused capacity costs nothing.


class Groups(NamedTuple):
    """`experts` matrices of `capacity` rows each, or with `ends`, packed into one such matrix."""

    experts: int
    capacity: int
    ends: Buffer | None = None
    """On the device: the row at which each group ends, and the next one starts."""

    @property
    def leading(self) -> tuple[int, ...]:
        """The dimensions that number the rows."""
        return (self.capacity,) if self.ends else (self.experts, self.capacity)

    def as_one(self) -> "Groups":
        """For work that is the same in all groups, on one matrix."""
        return Groups(1, self.capacity, self.ends and self.ends[-1:])


class Gather(NamedTuple):
    """Packed rows that are copies of tokens, and so were never written out."""

    sources: tl.tensor
    """Each row's token."""
    tokens: tl.tensor


@dataclass(frozen=True)
class Grid(Constant):
    groups: int
    block: int
    """The power of two that covers the groups."""
    rows: int
    """In a tile."""
    column_tiles: int
    arch: Arch


class Work(NamedTuple):
    """A kernel's first argument."""

    ends: tl.tensor
    """A pointer to each packed group's end, or else the number of rows that all have."""
    stride: tl.tensor
    """Rows from one group's matrix to the next. Packed groups share one."""
    grid: Grid


class Place(NamedTuple):
    group: tl.tensor
    row: tl.tensor
    """The tile's first row."""
    end: tl.tensor
    """Of the group's rows."""
    column_tile: tl.tensor


def launch_groups(
    plan: Planner,
    kernel: Any,
    groups: Groups,
    tile_rows: int,
    column_tiles: int,
    *args: object,
    **constants: Any,
) -> None:
    """Queue `kernel(work, *args, **constants)`."""
    (count, capacity, ends), arch = groups, plan.arch
    row_tiles = ceil_div(capacity, tile_rows)
    row_tiles = min(row_tiles + count - 1, capacity) if ends else row_tiles * count
    if tiles := row_tiles * column_tiles:
        grid = Grid(count, max(next_power_of_2(count), 32), tile_rows, column_tiles, arch)
        work = Work(ends, 0, grid) if ends else Work(capacity, capacity, grid)
        programs = min(tiles, 2 if arch.backend == "cpu" else _MOST_PROGRAMS)
        plan.launch_local(kernel, programs, work, *args, **constants)


@triton.jit
def _bounds(work: Work, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    exists = group < work.grid.groups
    start = tl.load(work.ends + group - 1, exists & (group > 0), 0)
    return start, tl.load(work.ends + group, exists, 0)


@triton.jit
def _row_counts(work: Work) -> tl.tensor:
    starts, ends = _bounds(work, tl.arange(0, work.grid.block))
    return ends - starts


@triton.jit
def _row_tiles(work: Work, counts: tl.tensor) -> tl.tensor:
    return (counts + (work.grid.rows - 1)) // work.grid.rows


@triton.jit
def begin_work(work: Work) -> tl.tensor:
    """A kernel's first step. It gives the number of tiles."""
    await_stream(work.grid.arch)
    admit_next_kernel(work.grid.arch)
    if work.ends.dtype.is_ptr():
        row_tiles = tl.sum(_row_tiles(work, _row_counts(work)))
    else:
        row_tiles = _row_tiles(work, work.ends.to(tl.int32)) * work.grid.groups
    return row_tiles * work.grid.column_tiles


@triton.jit
def place_of(work: Work, index: tl.tensor) -> Place:
    start = 0
    if not work.ends.dtype.is_ptr():
        end = work.ends.to(tl.int32)
        each = _row_tiles(work, end) * work.grid.column_tiles
        group = index // each
        first = group * each
    elif work.grid.groups == 1:
        group, first, end = tl.full((), 0, tl.int32), 0, tl.load(work.ends)
    else:
        tiles = _row_tiles(work, _row_counts(work)) * work.grid.column_tiles
        earlier = tl.cumsum(tiles, 0) <= index
        group, first = tl.sum(earlier.to(tl.int32)), tl.sum(tl.where(earlier, tiles, 0))
        start, end = _bounds(work, group)
    row, column = tile_at(index - first, _row_tiles(work, end - start), work.grid.column_tiles)
    return Place(group, start + row * work.grid.rows, end, column)


@triton.jit
def token_of(gather: Gather, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A dispatch that failed may have left junk, which must not become an address."""
    token = tl.load(gather.sources + row, live, 0)
    return tl.minimum(tl.maximum(token, 0), gather.tokens.to(tl.int32) - 1)
