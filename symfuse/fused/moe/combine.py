"""Combine. A rank sums its experts' results for a token, and sends its owner that one row."""

import math

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import Output, check_tensor, dense, overlap
from symfuse.fused.moe.routing import (
    DispatchHandle,
    Routes,
    first_choices,
    plan_rounds,
    read_depths,
    tokens_in_round,
)
from symfuse.fused.rows import check_rows
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.sizes import next_power_of_2
from symfuse.runtime.spanning import may_span


@triton.jit
def _send_sums(
    link: Link,
    y: tl.tensor,
    routes: Routes,
    token: tl.tensor,
    slot: tl.tensor,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For each rank's `token`, the weighted sum of its rows here, in the order of its choices."""
    DTYPE: tl.constexpr = y.dtype.element_ty
    RANKS: tl.constexpr = SHAPE.rank_block
    owners = send_buffer(link, tl.arange(0, RANKS), DTYPE)[:, None] + slot * WIDTH
    depths = read_depths(routes, token, SHAPE)
    deepest = tl.max(depths)
    for done in range(0, WIDTH, BLOCK):
        column = done + tl.arange(0, BLOCK)[None, :]
        total = tl.zeros((RANKS, BLOCK), tl.float32)
        for choice in range(deepest):
            at, chosen = first_choices(token, SHAPE) + choice, choice < depths
            rows = tl.load(routes.rows + at, chosen, 0).to(tl.int64)[:, None]
            weights = tl.load(routes.weights + at, chosen, 0)[:, None]
            block = tl.load(y + rows * WIDTH + column, chosen[:, None] & (column < WIDTH), 0)
            total += weights * widen(block)
        live = (depths > 0)[:, None] & (column < WIDTH)
        tl.store(owners + column, narrow(total, DTYPE, link.frame.arch), live)


@triton.jit
def _sum_over_ranks(
    link: Link, targets: tl.tensor, at: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(at.shape, tl.float32)
    for rank in tl.static_range(len(link.frame.heaps)):
        answered = (targets >> rank) & 1 != 0
        total += widen(tl.load(recv_buffer(link, rank, DTYPE) + at, live & answered, 0))
    return total


@triton.jit
def _combine_kernel(
    frame: Frame,
    y: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    routes: Routes,
    count: tl.tensor,
    scale: tl.tensor,
    per_round: tl.tensor,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = y.dtype.element_ty
    link = begin(frame)
    # A dispatch that failed has left the routes unwritten, and this channel failed.
    longest = tl.load(routes.longest, healthy(link), 0).to(tl.int64)
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    stop = tl.maximum(longest, program + 1)
    for first in tl.range(program, stop, per_round * programs, disable_licm=True):
        if healthy(link):
            for i in range(tokens_in_round(first, longest, per_round)):
                _send_sums(link, y, routes, first + i * programs, i, SHAPE, WIDTH, BLOCK)
        link = barrier(link)
        if healthy(link):
            for i in range(tokens_in_round(first, count, per_round)):
                token = first + i * programs
                targets = tl.load(routes.targets + token)
                for done in range(0, WIDTH, BLOCK):
                    column = done + tl.arange(0, BLOCK)
                    at, live = token * WIDTH + column, column < WIDTH
                    total = scale * _sum_over_ranks(link, targets, i * WIDTH + column, live, DTYPE)
                    if residual is not None:
                        total += widen(tl.load(residual + at, live, 0))
                    tl.store(out + at, narrow(total, DTYPE, frame.arch), live)
    finish(link)


def check_scale(name: str, scale: float) -> float:
    if isinstance(scale, bool) or not isinstance(scale, int | float):
        raise TypeError(f"{name} must be a float, got {type(scale).__name__}")
    if not math.isfinite(scale):
        raise ValueError(f"{name} must be finite, got {scale}")
    return float(scale)


def check_combine(
    y: torch.Tensor,
    handle: DispatchHandle,
    ctx: Context,
    scale: float,
    residual: torch.Tensor | None,
) -> tuple[float, tuple[int, int]]:
    """The scale as a float, and the result's shape."""
    if not isinstance(handle, DispatchHandle):
        raise TypeError(f"handle must be what dispatch returned, got {type(handle).__name__}")
    if handle._ctx is not ctx:
        raise ValueError("handle is from a dispatch on another context")
    _, hidden = check_rows("y", y, ctx.device)
    grouped = handle._shape.experts, ctx.world_size * handle._max_tokens, hidden
    check_tensor("y", y, ctx.device, shape=grouped)
    scale, shape = check_scale("scale", scale), (handle._tokens, hidden)
    if residual is not None:
        check_tensor("residual", residual, ctx.device, dtypes=(y.dtype,), shape=shape)
    return scale, shape


def launch_combine(
    call: Call,
    y: torch.Tensor,
    handle: DispatchHandle,
    scale: float,
    residual: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    shape, hidden = handle._shape, y.shape[-1]
    row_bytes = hidden * y.itemsize
    rounds = plan_rounds(call, shape, handle._max_tokens, row_bytes, row_bytes)
    call.launch(
        _combine_kernel,
        rounds.programs,
        *(y, residual, out, handle._routes, handle._tokens, scale, rounds.tokens),
        agreed={
            "hidden": hidden,
            "dtype": y.dtype,
            "scale": scale,
            # It stands for all that the dispatch agreed on, and for the routing itself.
            "calls since its dispatch": call.number - handle._call_number,
        },
        results=[out],
        channels=rounds.channels,
        SHAPE=shape,
        WIDTH=hidden,
        BLOCK=min(shape.column_block, next_power_of_2(hidden)),
    )
    call.record("streamed", out.nbytes)


@may_span
def combine(
    y: torch.Tensor,
    handle: DispatchHandle,
    ctx: Context,
    *,
    scale: float = 1.0,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each of this rank's tokens, `scale * sum(weight * its row of y) + residual`.

    `y` has a row in the place of each row of the dispatched tokens, of any length.
    """
    with start_call(ctx, "combine") as call:
        scale, shape = check_combine(y, handle, ctx, scale, residual)
        residual = None if residual is None else dense(residual)
        y, result = dense(y), Output("out", out, shape, y.dtype, y.device, reads=[residual])
        if overlap(y, result.buffer):
            y = y.clone()
        if y.is_cuda:  # The handle may be from another stream, whose allocations could reuse it.
            for tensor in handle._routes:
                tensor.record_stream(torch.cuda.current_stream(y.device))
        launch_combine(call, y, handle, scale, residual, result.buffer)
        return result.deliver()
