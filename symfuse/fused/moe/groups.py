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
    """`experts` matrices of `capacity` rows. Without `counts`, all rows are in use."""

    experts: int
    capacity: int
    counts: Buffer | None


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

    counts: tl.tensor
    """A pointer to each group's rows, or the number that all have."""
    capacity: tl.tensor
    grid: Grid


class Place(NamedTuple):
    group: tl.tensor
    row: tl.tensor
    """The tile's first row."""
    count: tl.tensor
    """The group's rows."""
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
    (count, capacity, counts), arch = groups, plan.arch
    if tiles := count * ceil_div(capacity, tile_rows) * column_tiles:
        grid = Grid(count, max(next_power_of_2(count), 32), tile_rows, column_tiles, arch)
        work = Work(capacity if counts is None else counts, capacity, grid)
        programs = min(tiles, 2 if arch.backend == "cpu" else _MOST_PROGRAMS)
        plan.launch_local(kernel, programs, work, *args, **constants)


@triton.jit
def _row_counts(work: Work) -> tl.tensor:
    group = tl.arange(0, work.grid.block)
    counts = tl.load(work.counts + group, group < work.grid.groups, 0)
    return tl.minimum(tl.maximum(counts, 0), work.capacity.to(tl.int32))


@triton.jit
def _row_tiles(work: Work, counts: tl.tensor) -> tl.tensor:
    return (counts + (work.grid.rows - 1)) // work.grid.rows


@triton.jit
def begin_work(work: Work) -> tl.tensor:
    """A kernel's first step. It gives the number of tiles."""
    await_stream(work.grid.arch)
    admit_next_kernel(work.grid.arch)
    if work.counts.dtype.is_ptr():
        row_tiles = tl.sum(_row_tiles(work, _row_counts(work)))
    else:
        row_tiles = _row_tiles(work, work.counts.to(tl.int32)) * work.grid.groups
    return row_tiles * work.grid.column_tiles


@triton.jit
def place_of(work: Work, index: tl.tensor) -> Place:
    if work.counts.dtype.is_ptr():
        counts = _row_counts(work)
        tiles = _row_tiles(work, counts) * work.grid.column_tiles
        earlier = tl.cumsum(tiles, 0) <= index
        group = tl.sum(earlier.to(tl.int32))
        first = tl.sum(tl.where(earlier, tiles, 0))
        count = tl.sum(tl.where(tl.arange(0, work.grid.block) == group, counts, 0))
    else:
        count = work.counts.to(tl.int32)
        each = _row_tiles(work, count) * work.grid.column_tiles
        group = index // each
        first = group * each
    row, column = tile_at(index - first, _row_tiles(work, count), work.grid.column_tiles)
    return Place(group, row * work.grid.rows, count, column)
