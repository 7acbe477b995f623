"""Dispatch for an engine whose experts take a token once, with all its choices, and sum them.

The choices travel as part of the token, and `combine` sees a whole rank as one expert. Every token
of every rank has a fixed row, so no turns are counted, and the whole dispatch is one launch.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from symfuse.fused.moe.dispatch_kernel import landing, part_at, send_planes
from symfuse.fused.moe.routing import (
    DispatchHandle,
    Routes,
    RouteSizes,
    Shape,
    check_choices,
    checked_shape,
    plan_rounds,
    tokens_in_round,
)
from symfuse.fused.rows import Matrix, Rows
from symfuse.fused.tiles import Tile, load_rows
from symfuse.runtime.calls import Buffer, Buffers, Delivery, Output, Planner, Request
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.sizes import next_power_of_2

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def _send_token(
    link: Link,
    sources: tl.tuple,
    planes: tl.tuple,
    token: tl.tensor,
    exists: tl.tensor,
    record: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Tell every rank whether it gets the token. Return a bit for each that does."""
    blocks: tl.tuple = ()
    for p in tl.static_range(len(planes)):
        row = sources[p] + token * planes[p].rows.width
        blocks += (load_rows(row, Tile(0, exists.to(tl.int32), 1), planes[p].rows),)
    rank, ids = tl.arange(0, SHAPE.rank_block), blocks[0]
    chosen = exists & (tl.arange(0, ids.shape[1])[None, :] < SHAPE.top_k) & (ids >= 0)
    wanted = tl.max((chosen & (ids // SHAPE.experts == rank[:, None])).to(tl.int32), axis=1)
    wanted = tl.where(rank < SHAPE.world, wanted, 0)
    label = part_at(send_buffer(link, rank, tl.int32), record, tl.int32)
    tl.store(label, wanted, rank < SHAPE.world)
    targets = tl.sum(wanted << rank)
    send_planes(link, planes, blocks, targets, record + SHAPE.label_bytes)
    return targets


@triton.jit
def _land_tokens(
    link: Link,
    planes: tl.tuple,
    routes: Routes,
    token: tl.tensor,
    record: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Each rank's `token`. One that did not come is zeros, and chooses the next rank's experts."""
    rank, rows = tl.arange(0, SHAPE.rank_block), landing(token, SHAPE)
    buffers, exists = recv_buffer(link, rank, tl.int32), rank < SHAPE.world
    came = tl.load(part_at(buffers, record, tl.int32), healthy(link) & exists, 0)
    start = record + SHAPE.label_bytes
    for p in tl.static_range(len(planes)):
        width = planes[p].rows.width
        staged = part_at(buffers, start, planes[p].pointer.dtype.element_ty)[:, None]
        for done in range(0, width, min(SHAPE.column_block, planes[p].rows.block)):
            column = done + tl.arange(0, min(SHAPE.column_block, planes[p].rows.block))[None, :]
            block = tl.load(staged + column, (came != 0)[:, None] & (column < width), 0)
            if p == 0:
                beyond = (link.frame.rank + 1) * SHAPE.experts + column
                block = tl.where(came[:, None] != 0, block, beyond % (SHAPE.world * SHAPE.experts))
            places = planes[p].pointer + rows[:, None] * width + column
            tl.store(places, block, exists[:, None] & (column < width))
        start += planes[p].rows.padded_bytes
    tl.store(routes.depths + rows, came, exists)
    tl.store(routes.rows + rows, rows.to(tl.int32), exists)
    tl.store(routes.weights + rows, 1.0, exists)


@triton.jit
def _dispatch_to_ranks_kernel(
    frame: Frame,
    sources: tl.tuple,
    planes: tl.tuple,
    routes: Routes,
    count: tl.tensor,
    max_tokens: tl.tensor,
    per_round: tl.tensor,
    RECORD: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """It fills every row after a fault too, since the engine's kernels index by the ids."""
    link = begin(frame)
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    for first in tl.range(program, max_tokens, per_round * programs, disable_licm=True):
        tokens = tokens_in_round(first, max_tokens, per_round)
        if healthy(link):
            for i in range(tokens):
                token = first + i * programs
                sent = _send_token(link, sources, planes, token, token < count, i * RECORD, SHAPE)
                tl.store(routes.targets + token, sent)
        link = barrier(link)
        for i in range(tokens):
            _land_tokens(link, planes, routes, first + i * programs, i * RECORD, SHAPE)
    tl.store(routes.longest, max_tokens.to(tl.int32), program == 0)
    finish(link)


class DispatchToRanks(Request):
    """It returns the tensors that it was given, with `world_size * max_tokens` rows, and a handle.

    Token `t` of rank `r` has the row `t * world_size + r`. An id out of range chooses no expert.
    """

    name = "dispatch"

    x: Buffer
    topk_ids: Buffer
    topk_weights: Buffer
    scales: Sequence[Buffer]
    """Any more matrices that have a row for each token."""
    num_experts: int
    max_tokens: int

    @property
    def given(self) -> list[Buffer]:
        """The kernel takes the first for the ids."""
        return [self.topk_ids, self.topk_weights, self.x, *self.scales]

    @property
    def shape(self) -> Shape:
        world, top_k = self.group.world_size, self.topk_ids.shape[1]
        return checked_shape(world, self.num_experts, top_k, self.max_tokens)

    @property
    def route_sizes(self) -> RouteSizes:
        return RouteSizes(self.max_tokens, self.group.world_size, 1)

    def check(self) -> None:
        check_choices(self.x, self.topk_ids, self.topk_weights)
        if len(self.x) > self.max_tokens or any(
            it.shape[:-1] != (len(self.x),) for it in self.given
        ):
            shapes = [list(it.shape) for it in self.given]
            raise ValueError(f"{shapes} are not the rows of up to {self.max_tokens} tokens")

    def terms(self) -> dict[str, object]:
        scales = [(it.shape[1], it.dtype) for it in self.scales]
        sizes = {"shape": (-1, self.x.shape[1]), "top_k": self.shape.top_k, "scales": scales}
        return super().terms() | sizes

    def outputs(self) -> list[Output]:
        rows = self.group.world_size * self.max_tokens
        arrived = [Output("tokens", None, (rows, it.shape[1]), it.dtype) for it in self.given]
        return [*arrived, Output("routes", None, (self.route_sizes.words,), torch.int32)]

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        planes = tuple(Matrix(_bits(it), 1, _row_of(it)) for it in outputs[:-1])
        shape, payload = self.shape, sum(plane.rows.padded_bytes for plane in planes)
        rounds = plan_rounds(plan, shape, self.max_tokens, payload, payload)
        plan.launch(
            _dispatch_to_ranks_kernel,
            rounds.programs,
            *(tuple(_bits(plan.dense(it)) for it in self.given), planes),
            *(self.route_sizes.cut(outputs[-1]), len(self.x), self.max_tokens, rounds.tokens),
            channels=rounds.channels,  # It names no results: the combine leaves the NaN.
            RECORD=shape.record_bytes(payload),
            SHAPE=shape,
        )
        plan.record("streamed", self.x.nbytes)

    def result(self, outputs: Sequence[Any], by: Delivery) -> Any:
        ids, weights, x, *scales, routes = outputs
        sizes = 1, self.max_tokens, len(self.x), 1
        handle = DispatchHandle(self.group.name, by.call_number, *sizes, routes)
        return [x, weights, ids, *scales], handle


def _bits(matrix: Buffer) -> Buffer:
    return matrix.retyped(_BITS[matrix.itemsize])


def _row_of(matrix: Buffer) -> Rows:
    return Rows(matrix.shape[1], next_power_of_2(matrix.shape[1]), 1, matrix.itemsize)
