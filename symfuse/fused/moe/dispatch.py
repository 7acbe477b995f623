"""Dispatch. A token goes once to each rank that needs it, which copies it to its experts.

An expert's rows are in the order of source rank, then token. A local kernel first finds each
token's *turn* among this rank's tokens at each of its experts. The totals travel with the tokens,
so a receiver can place any token by itself: one trip, no atomics, and the same order every time.

A staging buffer holds a header, then a record for each token of the round: a label, which every
rank gets, and the token's planes, which are written only for the ranks that need them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from symfuse.fused.moe.routing import (
    DispatchHandle,
    Routes,
    Shape,
    checked_shape,
    first_choices,
    plan_rounds,
    read_depths,
    routed_on_node,
    tokens_in_round,
)
from symfuse.fused.planes import Planes, quant_term, resolve_quant
from symfuse.fused.quant.codec import quantize_tile
from symfuse.fused.quant.formats import Quant, QuantLike, as_quant, format_of
from symfuse.fused.rows import FLOATS, Matrix, check_rows, rows_of
from symfuse.fused.tiles import Tile, load_rows, store_rows
from symfuse.runtime.arch import Arch
from symfuse.runtime.calls import Buffer, Buffers, Delivery, Output, Planner, Request, check_tensor
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.lifecycle import begin, finish, reject_value
from symfuse.runtime.device.link import Frame, Link, healthy, pointer_at
from symfuse.runtime.device.target import admit_next_kernel, await_stream
from symfuse.runtime.sizes import ceil_div

_BLOCK = tl.constexpr(256)


class Batch(NamedTuple):
    """This rank's tokens and their choices."""

    count: tl.tensor
    x: tl.tensor
    ids: tl.tensor
    weights: tl.tensor
    turns: tl.tensor
    """For each choice, how many earlier tokens chose that expert."""
    totals: tl.tensor
    """For each expert of every rank, how many tokens chose it."""


@triton.jit
def _turns_kernel(batch: Batch, SHAPE: tl.constexpr, ARCH: tl.constexpr) -> None:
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
def _part(buffer: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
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

    label = _part(send_buffer(link, rank, tl.int32), record, tl.int32)[:, None] + choice[None, :]
    live = (rank < SHAPE.world)[:, None] & exists[None, :]
    tl.store(label, ids[None, :], live)
    tl.store(label + SHAPE.top_k, turns[None, :], live)
    tl.store(label + 2 * SHAPE.top_k, weights[None, :], live)

    owns = valid[None, :] & (ids[None, :] // SHAPE.experts == rank[:, None])
    targets = tl.sum(tl.max(owns.to(tl.int32), axis=1) << rank)
    return targets, tl.where(valid | (given == -1), 0, given).to(tl.int64)


@triton.jit
def _send_planes(
    link: Link, planes: tl.tuple, blocks: tl.tuple, targets: tl.tensor, start: tl.tensor
) -> None:
    for i in tl.static_range(len(planes)):
        for rank in tl.static_range(len(link.frame.heaps)):
            row = _part(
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
    SHAPE: tl.constexpr,
) -> None:
    """Enter into `routes` those choices of each rank's `token` whose experts are here."""
    rank, choice = tl.arange(0, SHAPE.rank_block), tl.arange(0, SHAPE.choice_block)[None, :]
    label = _part(recv_buffer(link, rank, tl.int32), record, tl.int32)[:, None] + choice
    live = (token < brought)[:, None] & (choice < SHAPE.top_k)
    expert = tl.load(label, live, -1) - link.frame.rank.to(tl.int32) * SHAPE.experts
    rows = expert * capacity.to(tl.int32) + tl.load(label + SHAPE.top_k, live, 0)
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


@triton.jit
def _place(
    link: Link,
    plane: Matrix,
    routes: Routes,
    token: tl.tensor,
    start: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Copy one plane of each rank's `token` to the rows of its experts."""
    WIDTH: tl.constexpr = plane.rows.width
    BLOCK: tl.constexpr = min(SHAPE.column_block, plane.rows.block)
    buffers = recv_buffer(link, tl.arange(0, SHAPE.rank_block), tl.int32)
    sources = _part(buffers, start, plane.pointer.dtype.element_ty)[:, None]
    depths = read_depths(routes, token, SHAPE)
    deepest = tl.max(depths)
    for done in range(0, WIDTH, BLOCK):
        column = done + tl.arange(0, BLOCK)[None, :]
        block = tl.load(sources + column, (depths > 0)[:, None] & (column < WIDTH))
        for choice in range(deepest):
            rows = tl.load(routes.rows + first_choices(token, SHAPE) + choice, choice < depths, 0)
            places = plane.pointer + rows.to(tl.int64)[:, None] * WIDTH + column
            tl.store(places, block, (choice < depths)[:, None] & (column < WIDTH))


@triton.jit
def _count_rows(link: Link, counts: tl.tensor, SHAPE: tl.constexpr) -> None:
    """The kernels that follow index by these, so a failed exchange must not leave any junk."""
    for first in range(0, SHAPE.experts, _BLOCK):
        expert = first + tl.arange(0, _BLOCK)
        total = tl.zeros_like(expert)
        for rank in tl.static_range(len(link.frame.heaps)):
            totals = recv_buffer(link, rank, tl.int32) + 1
            total += tl.load(totals + expert, healthy(link) & (expert < SHAPE.experts), 0)
        tl.store(counts + expert, total, expert < SHAPE.experts)


@triton.jit
def _dispatch_kernel(
    frame: Frame,
    batch: Batch,
    planes: tl.tuple,
    counts: tl.tensor,
    routes: Routes,
    capacity: tl.tensor,
    per_round: tl.tensor,
    RECORD: tl.constexpr,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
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
                if FORMAT is None:
                    blocks = (row,)
                else:
                    blocks = quantize_tile(widen(row), 1.0, ROWS.width, FORMAT, frame.arch)
                _send_planes(link, planes, blocks, targets, record + SHAPE.label_bytes)
                tl.store(routes.targets + token, targets)
                strays = tl.where(found != 0, found, strays)
            stray = tl.where(tl.min(strays) < 0, tl.min(strays), tl.max(strays))
            link = reject_value(link, stray != 0, stray)

        link = barrier(link)
        brought = tl.load(
            recv_buffer(link, rank, tl.int32), healthy(link) & (rank < SHAPE.world), 0
        )
        longest = tl.max(brought).to(tl.int64)  # Zero after a fault, which ends every loop.
        for i in range(tokens_in_round(first, longest, per_round)):
            token, record = first + i * tl.num_programs(0), SHAPE.header_bytes + i * RECORD
            _read_label(link, routes, token, brought, record, capacity, SHAPE)
        tl.debug_barrier()  # Threads read routes that other threads have written.
        for i in range(tokens_in_round(first, longest, per_round)):
            start = SHAPE.header_bytes + i * RECORD + SHAPE.label_bytes
            for p in tl.static_range(len(planes)):
                _place(link, planes[p], routes, first + i * tl.num_programs(0), start, SHAPE)
                start += planes[p].rows.padded_bytes
        first += per_round * tl.num_programs(0)

    if tl.program_id(0) == 0:
        _count_rows(link, counts, SHAPE)
        tl.store(routes.longest, longest.to(tl.int32))
    finish(link)


class DispatchResult(NamedTuple):
    tokens: torch.Tensor
    """`[local experts, world_size * max_tokens, hidden]`. Rows past `counts` are undefined."""
    scales: torch.Tensor | None
    """The tokens' scales, or None without `quant`."""
    counts: torch.Tensor
    """`[local experts]`, int32, on the device."""
    handle: DispatchHandle


class Dispatched(NamedTuple):
    """The outputs of a dispatch, by name."""

    planes: Sequence[Any]
    counts: Any
    routes: Routes

    @staticmethod
    def of(outputs: Sequence[Any]) -> "Dispatched":
        return Dispatched(outputs[:-6], outputs[-6], Routes(*outputs[-5:]))

    @property
    def scales(self) -> Any:
        return self.planes[1] if len(self.planes) > 1 else None


class Dispatch(Request):
    name = "dispatch"
    per_rank = ("topk_ids", "topk_weights")  # Their types change nothing that travels.

    x: Buffer
    topk_ids: Buffer
    topk_weights: Buffer
    num_experts: int
    max_tokens: int
    quant: QuantLike | None = None

    @property
    def shape(self) -> Shape:
        world = self.group.world_size
        return Shape(world, self.num_experts // world, self.topk_ids.shape[1])

    @property
    def planes(self) -> Planes:
        x, (fmt, _) = self.x, resolve_quant(self.quant, self.group)
        return Planes.of(x, (self.shape.experts, self.group.world_size * self.max_tokens), fmt)

    def check(self) -> None:
        x, ids = self.x, self.topk_ids
        check_rows("x", x)
        check_tensor("topk_ids", ids, None, dtypes=(torch.int32, torch.int64))
        if x.dim() != 2 or ids.dim() != 2 or len(ids) != len(x):
            raise ValueError(
                "x must be [tokens, hidden] and topk_ids [tokens, top_k], "
                f"got {list(x.shape)} and {list(ids.shape)}"
            )
        check_tensor("topk_weights", self.topk_weights, None, dtypes=FLOATS, shape=ids.shape)
        checked_shape(self.group.world_size, self.num_experts, ids.shape[1], self.max_tokens)
        if len(x) > self.max_tokens:
            raise ValueError(f"x has {len(x)} tokens, but max_tokens is {self.max_tokens}")
        if self.quant is not None:
            _check_wire_format(as_quant(self.quant), self.group.arch)

    def outputs(self) -> list[Output]:
        """The tokens' planes, their counts, and the routes."""
        choices = *routed_on_node(self.group, self.max_tokens), self.shape.top_k
        shapes = (self.shape.experts,), (1,), choices[:1], choices[:2], choices
        ints = [Output("routes", None, shape, torch.int32) for shape in shapes]
        return [*self.planes.outputs(), *ints, Output("routes", None, choices, torch.float32)]

    def terms(self) -> dict[str, object]:
        sizes = {"shape": (-1, self.x.shape[1]), "top_k": self.shape.top_k}
        return super().terms() | sizes | {"quant": quant_term(self.quant, self.group)}

    def plan(
        self,
        plan: Planner,
        outputs: Buffers,
        *,
        meanwhile: Callable[[], None] | None = None,
        poison: bool = True,
    ) -> None:
        """Without `poison`, a fault leaves the grouped tokens undefined rather than NaN.

        The steps of `meanwhile` run on a second stream. They are queued last and get half the SMs,
        since they cannot share one with a program of the exchange, for which the peers wait.
        """
        shape, planes, sent = self.shape, self.planes, Dispatched.of(outputs)
        tile = rows_of(planes.hidden, self.x.itemsize, planes.format, alone=True)
        planes = planes._replace(tile=tile)
        row_bytes = self.x.shape[1] * self.x.itemsize
        rounds = plan_rounds(plan, shape, self.max_tokens, row_bytes, planes.row_bytes)
        x, ids, weights = map(plan.dense, (self.x, self.topk_ids, self.topk_weights))
        turns, totals = (plan.empty(size, torch.int32) for size in (ids.shape, [self.num_experts]))
        batch = Batch(len(x), x, ids, weights, turns, totals)
        plan.launch_local(_turns_kernel, self.num_experts, batch, SHAPE=shape, ARCH=plan.arch)
        with plan.alongside(meanwhile):
            plan.launch(
                _dispatch_kernel,
                min(rounds.programs, ceil_div(plan.comm.programs, 2 if meanwhile else 1)),
                *(batch, planes.matrices(plan, sent.planes), sent.counts, sent.routes),
                *(planes.leading[1], rounds.tokens),
                results=sent.planes if poison else (),
                channels=rounds.channels,
                RECORD=shape.record_bytes(planes.row_bytes),
                SHAPE=shape,
                ROWS=planes.rows,
                FORMAT=planes.format,
            )
        plan.complaint = "topk_ids has the id {}, which is neither -1 nor an expert's"
        plan.record("streamed", self.x.nbytes)

    def result(self, outputs: Sequence[Any], by: Delivery) -> Any:
        sent = Dispatched.of(outputs)
        sizes = self.num_experts // self.group.world_size, self.max_tokens, self.x.shape[0]
        handle = DispatchHandle(self.group.name, by.call_number, *sizes, sent.routes)
        return DispatchResult(sent.planes[0], sent.scales, sent.counts, handle)


def _check_wire_format(quant: Quant, arch: Arch) -> None:
    fmt = format_of(quant, arch)
    if fmt.scaling not in ("fp32", "ue8m0") or not fmt.element.mantissa:
        raise ValueError(f"tokens travel as fp8_per_token or fp8_per_group, not as {quant.name}")
    if (fmt.scaling, fmt.layout) != ("fp32", "row_major"):
        raise ValueError("dispatched tokens have row-major fp32 scales: leave out layout and ue8m0")
