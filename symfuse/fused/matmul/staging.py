"""Gathering by pull: each rank puts its rows in its own workspace, and its peers copy them out.

A row crosses each link once, and lands in an ordinary tensor. No rank writes to another, so one
that is late holds up only its own rows. Shards that outgrow the workspace go a window at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.schedule import Parts
from symfuse.fused.gemm import Lines
from symfuse.fused.rows import Rows
from symfuse.runtime.calls import Buffer, Buffers, Communicator, Planner
from symfuse.runtime.device.addresses import on_peer
from symfuse.runtime.device.link import Link, Scalar, pick
from symfuse.runtime.launch.parameters import Ints
from symfuse.runtime.sizes import next_power_of_2, round_up

BATCH = 8
"""Rows that a program copies at once. It divides the rows of every tile."""

_ALIGNMENT = 256
_BYTES_PER_THREAD = 256  # In flight at once.
_BATCH = tl.constexpr(BATCH)


class Window(NamedTuple):
    """The rows that all ranks have staged, numbered in rank order."""

    rows: Scalar
    starts: Ints
    """The number of each rank's first row."""
    places: Ints
    """Where that row belongs in the gathered matrix."""


class Plane(NamedTuple):
    """The values of the rows, or their scales."""

    staged: Buffer
    gathered: Buffer
    rows: Rows


def row_bytes(planes: Buffers) -> int:
    return sum(plane.shape[1] * plane.itemsize for plane in planes)


def capacity(comm: Communicator, planes: Buffers) -> int:
    """How many rows a rank can stage."""
    padding = _ALIGNMENT * (len(planes) - 1)
    return (len(comm.heap.workspace) - padding) // max(row_bytes(planes), 1)


def stage(
    plan: Planner, own: Buffers, gathered: Buffers, shards: Parts, threads: int
) -> Iterator[tuple[Window, tuple[Plane, ...]]]:
    """Stage this rank's part of each window in turn. There is always at least one."""
    workspace, step = plan.workspace(), capacity(plan.comm, own)
    planes, offset = [], 0
    for whole in gathered:
        width, itemsize = whole.shape[1], whole.itemsize
        block = min(next_power_of_2(width), threads * _BYTES_PER_THREAD // (BATCH * itemsize))
        staged = workspace[offset:].retyped(whole.dtype)
        planes.append(Plane(staged, whole, Rows(width, block, BATCH, itemsize)))
        offset += round_up(step * width * itemsize, _ALIGNMENT)

    for start in range(0, max(*shards.counts, 1), step):
        for plane, rows in zip(planes, own, strict=True):
            part = rows[start : start + step]
            plan.copy(plane.staged[: part.numel()].view(*part.shape), part)
        counts = [min(max(count - start, 0), step) for count in shards.counts]
        places = Ints(first + start for first in shards.offsets)
        yield Window(sum(counts), Parts.adjacent(counts).offsets, places), tuple(planes)


@triton.jit
def owner_of(window: Window, row: tl.tensor) -> tl.tensor:
    owner = tl.zeros_like(row)
    for rank in tl.static_range(1, len(window.starts)):
        owner = tl.where(row >= window.starts[rank].to(tl.int32), rank, owner)
    return owner


@triton.jit
def gathered_lines(window: Window, first: tl.tensor, SIZE: tl.constexpr) -> Lines:
    """Where the window's rows from `first` on lie in the gathered matrix."""
    row = first.to(tl.int32) + tl.arange(0, SIZE)
    at = row
    for rank in tl.static_range(len(window.starts)):  # In 32 bits, or a large tile would spill.
        start, place = window.starts[rank].to(tl.int32), window.places[rank].to(tl.int32)
        at = tl.where(row >= start, row + (place - start), at)
    return Lines(at, row < window.rows.to(tl.int32))


@triton.jit
def _copy_rows(sources: tl.tensor, targets: tl.tensor, live: tl.tensor, ROWS: tl.constexpr) -> None:
    for start in range(0, ROWS.width, ROWS.block):
        column = start + tl.arange(0, ROWS.block)[None, :]
        exists = live[:, None] & (column < ROWS.width)
        tl.store(targets[:, None] + column, tl.load(sources[:, None] + column, exists), exists)


@triton.jit
def pull_batch(link: Link, window: Window, planes: tl.tuple, first: tl.tensor) -> None:
    """Copy a batch of rows from their owners, who must have been heard."""
    row = first + tl.arange(0, _BATCH)
    owner, lines = owner_of(window, row), gathered_lines(window, first, _BATCH)
    staged_row = row - pick(window.starts, owner)
    for i in tl.static_range(len(planes)):
        sources = on_peer(link, planes[i].staged, owner) + staged_row * planes[i].rows.width
        targets = planes[i].gathered + lines.at.to(tl.int64) * planes[i].rows.width
        _copy_rows(sources, targets, lines.live, planes[i].rows)
