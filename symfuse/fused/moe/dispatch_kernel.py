"""Dispatch, on the device. A token goes once to each rank that needs it.

An expert's rows are in the order of source rank, then token. A local kernel first finds each
token's *turn* among this rank's tokens at each of its experts. The totals travel with the tokens,
so a receiver can place any token by itself: one trip, no atomics, and the same order every time.

A staging buffer holds a header, then a record for each token of the round: a label, which every
rank gets, and the token's planes, which are written only for the ranks that need them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.fused.moe.routing import Routes, first_choices, read_depths, tokens_in_round
from symfuse.fused.quant.codec import quantize_tile
from symfuse.fused.rows import Matrix
from symfuse.fused.tiles import Tile, load_rows, store_rows
from symfuse.runtime.calls import Buffer
from symfuse.runtime.constant import Constant
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.lifecycle import begin, finish, reject_value
from symfuse.runtime.device.link import Frame, Link, healthy, pointer_at
from symfuse.runtime.device.target import admit_next_kernel, await_stream

_BLOCK = tl.constexpr(256)


class Batch(NamedTuple):
    """This rank's tokens and their choices."""

    count: tl.tensor
    x: tl.tensor
    scales: Buffer | None
    """If `x` is quantised already."""
    ids: tl.tensor
    weights: tl.tensor
    turns: tl.tensor
    """For each choice, how many earlier tokens chose that expert."""
    totals: tl.tensor
    """For each expert of every rank, how many tokens chose it."""


@dataclass(frozen=True)
class Layout(Constant):
    alignment: int
    """An expert's first row is a multiple of it."""
    lands_once: bool


class Packing(NamedTuple):
    """The experts' rows follow each other, where otherwise each has room for every token."""

    ends: tl.tensor
    """`[programs, experts]`: each program's own note of where the next expert's rows start."""
    sources: tl.tensor
    """If a token lands just once: for each of the experts' rows, where."""
    layout: Layout


@triton.jit
def turns_kernel(batch: Batch, SHAPE: tl.constexpr, ARCH: tl.constexpr) -> None:
    """A program for each expert. A token that names it twice has one turn, and so one row."""
    await_stream(ARCH)
    admit_next_kernel(ARCH)
    expert, choice = tl.program_id(0), tl.arange(0, SHAPE.choice_block)[None, :]
    total = tl.full((), 0, tl.int32)
    for first in range(0, batch.count, 2048 // SHAPE.choice_block):
        token = first + tl.arange(0, 2048 // SHAPE.choice_block)[:, None]
        at = token * SHAPE.top_k + choice
        match = (
            tl.load(batch.ids + at, (token < batch.count) & (choice < SHAPE.top_k), -1) == expert
        )
        chose = tl.max(match.to(tl.int32), axis=1)
        tl.store(batch.turns + at, (total + tl.cumsum(chose, 0) - 1)[:, None], match)
        total += tl.sum(chose)
    tl.store(batch.totals + expert, total)


@triton.jit
def part_at(buffer: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return pointer_at(buffer.to(tl.int64) + offset, DTYPE)


@triton.jit
def _send_header(link: Link, batch: Batch, SHAPE: tl.constexpr) -> None:
    rank = tl.arange(0, SHAPE.rank_block)
    tl.store(send_buffer(link, rank, tl.int32), batch.count.to(tl.int32), rank < SHAPE.world)
    for first in range(0, SHAPE.world * SHAPE.experts, _BLOCK):
        expert = first + tl.arange(0, _BLOCK)
        exists = expert < SHAPE.world * SHAPE.experts
        header = send_buffer(link, expert // SHAPE.experts, tl.int32)
        tl.store(
            header + 1 + expert % SHAPE.experts, tl.load(batch.totals + expert, exists), exists
        )


@triton.jit
def _send_label(
    link: Link, batch: Batch, token: tl.tensor, record: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a bit for each rank that needs the token, and its ids that are out of range, or 0."""
    rank, choice = tl.arange(0, SHAPE.rank_block), tl.arange(0, SHAPE.choice_block)
    at, exists = token * SHAPE.top_k + choice, choice < SHAPE.top_k
    given = tl.load(batch.ids + at, exists, -1)
    valid = (given >= 0) & (given < SHAPE.world * SHAPE.experts)
    ids = tl.where(valid, given, -1).to(tl.int32)
    turns = tl.load(batch.turns + at, exists, 0)
    weights = widen(tl.load(batch.weights + at, exists, 0)).to(tl.int32, bitcast=True)

    label = part_at(send_buffer(link, rank, tl.int32), record, tl.int32)[:, None] + choice[None, :]
    live = (rank < SHAPE.world)[:, None] & exists[None, :]
    tl.store(label, ids[None, :], live)
    tl.store(label + SHAPE.top_k, turns[None, :], live)
    tl.store(label + 2 * SHAPE.top_k, weights[None, :], live)

    owns = valid[None, :] & (ids[None, :] // SHAPE.experts == rank[:, None])
    targets = tl.sum(tl.max(owns.to(tl.int32), axis=1) << rank)
    return targets, tl.where(valid | (given == -1), 0, given).to(tl.int64)


@triton.jit
def send_planes(
    link: Link, planes: tl.tuple, blocks: tl.tuple, targets: tl.tensor, start: tl.tensor
) -> None:
    for i in tl.static_range(len(planes)):
        for rank in tl.static_range(len(link.frame.heaps)):
            row = part_at(
                send_buffer(link, rank, tl.int32), start, planes[i].pointer.dtype.element_ty
            )
            store_rows(row, Tile(0, 1, 1), blocks[i], planes[i].rows, (targets >> rank) & 1 != 0)
        start += planes[i].rows.padded_bytes


@triton.jit
def _read_label(
    link: Link,
    routes: Routes,
    token: tl.tensor,
    brought: tl.tensor,
    record: tl.tensor,
    capacity: tl.tensor,
    packing: Packing | None,
    SHAPE: tl.constexpr,
) -> None:
    """Enter into `routes` those choices of each rank's `token` whose experts are here."""
    rank, choice = tl.arange(0, SHAPE.rank_block), tl.arange(0, SHAPE.choice_block)[None, :]
    label = part_at(recv_buffer(link, rank, tl.int32), record, tl.int32)[:, None] + choice
    live = (token < brought)[:, None] & (choice < SHAPE.top_k)
    expert = tl.load(label, live, -1) - link.frame.rank.to(tl.int32) * SHAPE.experts
    if packing is None:
        rows = expert * capacity.to(tl.int32)
    else:
        follows = (expert > 0) & (expert < SHAPE.experts)
        rows = tl.load(_own_ends(packing, SHAPE) + expert - 1, follows, 0)
    rows += tl.load(label + SHAPE.top_k, live, 0)
    weights = tl.load(label + 2 * SHAPE.top_k, live, 0).to(tl.float32, bitcast=True)
    here = (expert >= 0) & (expert < SHAPE.experts)
    for earlier in tl.static_range(len(link.frame.heaps) - 1):
        totals = recv_buffer(link, earlier, tl.int32) + 1
        rows += tl.load(totals + expert, here & (rank > earlier)[:, None], 0)

    at = first_choices(token, SHAPE)[:, None] + tl.cumsum(here.to(tl.int32), 1) - 1
    tl.store(routes.rows + at, rows, here)
    tl.store(routes.weights + at, weights, here)
    depths = tl.sum(here.to(tl.int32), axis=1)
    tl.store(routes.depths + token * SHAPE.world + rank, depths, rank < SHAPE.world)
    if packing is not None and packing.layout.lands_once:
        tl.store(packing.sources + rows, landing(token, SHAPE).to(tl.int32)[:, None], here)


@triton.jit
def _own_ends(packing: Packing, SHAPE: tl.constexpr) -> tl.tensor:
    return packing.ends + tl.program_id(0) * SHAPE.experts


@triton.jit
def landing(token: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The row of each rank's `token`, if it lands once."""
    return token * SHAPE.world + tl.arange(0, SHAPE.rank_block)


@triton.jit
def _place(
    link: Link,
    plane: Matrix,
    routes: Routes,
    token: tl.tensor,
    start: tl.tensor,
    SHAPE: tl.constexpr,
    ONCE: tl.constexpr,
) -> None:
    """Copy one plane of each rank's `token` to the rows of its experts, or else just once."""
    WIDTH: tl.constexpr = plane.rows.width
    BLOCK: tl.constexpr = min(SHAPE.column_block, plane.rows.block)
    buffers = recv_buffer(link, tl.arange(0, SHAPE.rank_block), tl.int32)
    sources = part_at(buffers, start, plane.pointer.dtype.element_ty)[:, None]
    depths = read_depths(routes, token, SHAPE)
    deepest = tl.max(depths)
    for done in range(0, WIDTH, BLOCK):
        column = done + tl.arange(0, BLOCK)[None, :]
        block = tl.load(sources + column, (depths > 0)[:, None] & (column < WIDTH))
        if ONCE:
            _store(plane, landing(token, SHAPE), column, block, depths > 0)
        else:
            for choice in range(deepest):
                at = first_choices(token, SHAPE) + choice
                rows = tl.load(routes.rows + at, choice < depths, 0)
                _store(plane, rows, column, block, choice < depths)


@triton.jit
def _store(
    plane: Matrix, rows: tl.tensor, column: tl.tensor, block: tl.tensor, live: tl.tensor
) -> None:
    if plane.rows.layout == "column_major":
        places = plane.pointer + rows[:, None] + column * plane.column_stride
    else:
        places = plane.pointer + rows.to(tl.int64)[:, None] * plane.rows.width + column
    tl.store(places, block, live[:, None] & (column < plane.rows.width))


@triton.jit
def _rows_of(link: Link, expert: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The kernels that follow index by these, so a failed exchange must not leave any junk."""
    total = tl.zeros_like(expert)
    for rank in tl.static_range(len(link.frame.heaps)):
        totals = recv_buffer(link, rank, tl.int32) + 1
        total += tl.load(totals + expert, healthy(link) & (expert < SHAPE.experts), 0)
    return total


@triton.jit
def _store_counts(link: Link, counts: tl.tensor, SHAPE: tl.constexpr) -> None:
    for first in range(0, SHAPE.experts, _BLOCK):
        expert = first + tl.arange(0, _BLOCK)
        total = _rows_of(link, expert, SHAPE)
        tl.store(counts + expert, total, expert < SHAPE.experts)


@triton.jit
def _store_ends(link: Link, ends: tl.tensor, STEP: tl.constexpr, SHAPE: tl.constexpr) -> None:
    start = tl.full((), 0, tl.int32)
    for first in range(0, SHAPE.experts, _BLOCK):
        expert = first + tl.arange(0, _BLOCK)
        rows = (_rows_of(link, expert, SHAPE) + (STEP - 1)) // STEP * STEP
        tl.store(ends + expert, start + tl.cumsum(rows, 0), expert < SHAPE.experts)
        start += tl.sum(rows)


@triton.jit
def dispatch_kernel(
    frame: Frame,
    batch: Batch,
    planes: tl.tuple,
    counts: tl.tensor,
    routes: Routes,
    capacity: tl.tensor,
    packing: Packing | None,
    per_round: tl.tensor,
    RECORD: tl.constexpr,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    ONCE: tl.constexpr = packing is not None and packing.layout.lands_once
    link = begin(frame)
    rank = tl.arange(0, SHAPE.rank_block)
    first = tl.program_id(0).to(tl.int64)
    longest = first + 1  # Until the first round's headers tell, the same to all peer programs.
    while first < longest:
        if healthy(link):
            _send_header(link, batch, SHAPE)
            strays = tl.zeros_like(tl.arange(0, SHAPE.choice_block)).to(tl.int64)
            for i in range(tokens_in_round(first, batch.count, per_round)):
                token, record = first + i * tl.num_programs(0), SHAPE.header_bytes + i * RECORD
                row = load_rows(batch.x + token * ROWS.width, Tile(0, 1, 1), ROWS)
                targets, found = _send_label(link, batch, token, record, SHAPE)
                if batch.scales is not None:
                    scales = batch.scales + token * planes[1].rows.width
                    blocks: tl.tuple = (row, load_rows(scales, Tile(0, 1, 1), planes[1].rows))
                elif FORMAT is None:
                    blocks = (row,)
                else:
                    blocks = quantize_tile(widen(row), 1.0, ROWS.width, FORMAT, frame.arch)
                send_planes(link, planes, blocks, targets, record + SHAPE.label_bytes)
                tl.store(routes.targets + token, targets)
                strays = tl.where(found != 0, found, strays)
            stray = tl.where(tl.min(strays) < 0, tl.min(strays), tl.max(strays))
            link = reject_value(link, stray != 0, stray)

        link = barrier(link)
        brought = tl.load(
            recv_buffer(link, rank, tl.int32), healthy(link) & (rank < SHAPE.world), 0
        )
        longest = tl.max(brought).to(tl.int64)  # Zero after a fault, which ends every loop.
        if packing is not None:
            if first == tl.program_id(0):
                _store_ends(link, _own_ends(packing, SHAPE), packing.layout.alignment, SHAPE)
            tl.debug_barrier()
        for i in range(tokens_in_round(first, longest, per_round)):
            token, record = first + i * tl.num_programs(0), SHAPE.header_bytes + i * RECORD
            _read_label(link, routes, token, brought, record, capacity, packing, SHAPE)
        tl.debug_barrier()  # Threads read routes that other threads have written.
        for i in range(tokens_in_round(first, longest, per_round)):
            start = SHAPE.header_bytes + i * RECORD + SHAPE.label_bytes
            for p in tl.static_range(len(planes)):
                _place(link, planes[p], routes, first + i * tl.num_programs(0), start, SHAPE, ONCE)
                start += planes[p].rows.padded_bytes
        first += per_round * tl.num_programs(0)

    if tl.program_id(0) == 0:
        if ONCE:  # What the GEMMs need instead: the experts' ends, then that of the tokens.
            _store_ends(link, counts, 1, SHAPE)
            tl.store(counts + SHAPE.experts, longest.to(tl.int32) * SHAPE.world)
        else:
            _store_counts(link, counts, SHAPE)
        tl.store(routes.longest, longest.to(tl.int32))
    finish(link)


@triton.jit
def expert_ids_kernel(
    counts: tl.tensor, ids: tl.tensor, SHAPE: tl.constexpr, STEP: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """For each of a program's `STEP` packed rows its expert, or -1. They have at most one."""
    await_stream(ARCH)
    admit_next_kernel(ARCH)
    expert, first = tl.arange(0, SHAPE.expert_block), tl.program_id(0) * STEP
    rows = tl.load(counts + expert, expert < SHAPE.experts, 0)
    room = (rows + (STEP - 1)) // STEP * STEP
    starts = tl.cumsum(room, 0) - room
    owns = (starts <= first) & (first < starts + room)
    owner, end = tl.sum(tl.where(owns, expert, 0)), tl.sum(tl.where(owns, starts + rows, 0))
    row = first + tl.arange(0, STEP)
    tl.store(ids + row, tl.where(row < end, owner, -1))
