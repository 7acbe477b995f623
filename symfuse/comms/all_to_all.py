"""All-to-all. A rank sends each peer its part of `x`."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import (
    Output,
    check_dim,
    check_sizes,
    check_tensor,
    coincide,
    dense,
    heap_offset,
    overlap,
    resized,
    split_sizes,
)
from symfuse.comms.cost import Cost, choose
from symfuse.comms.move import Move, launch_move, move_chunks, move_costs
from symfuse.comms.schedule import Parts, Schedule, copy_tiling, staging_bytes
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.layout import Fault
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy, with_fault
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span

_SIZES = tl.constexpr(Fault.SIZES.value)


@triton.jit
def _compare_sizes(
    link: Link, sends: Parts, receives: Parts, UNIT: tl.constexpr
) -> tuple[Link, tl.tensor]:
    """Check each pair's sizes, and find the bytes of the longest part that any rank sends."""
    WORLD: tl.constexpr = len(sends.counts)
    longest = tl.full((), 0, tl.int64)
    for rank in tl.static_range(WORLD):
        longest = tl.maximum(longest, sends.counts[rank] * UNIT)
    if healthy(link):
        for rank in tl.static_range(WORLD):
            tl.store(send_buffer(link, rank, tl.int64), sends.counts[rank] * UNIT)
            tl.store(send_buffer(link, rank, tl.int64) + 1, longest)
    link = barrier(link)
    if healthy(link):
        for rank in tl.static_range(WORLD):
            announced = recv_buffer(link, rank, tl.int64)
            link = with_fault(
                link, tl.load(announced) != receives.counts[rank] * UNIT, _SIZES, rank
            )
            longest = tl.maximum(longest, tl.load(announced + 1))
    return link, longest


@triton.jit
def _unequal_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    sends: Parts,
    receives: Parts,
    most: tl.tensor,
    UNIT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    link, longest = _compare_sizes(begin(frame), sends, receives, UNIT)
    if healthy(link):
        # Ranks may differ in their unit, so the schedule is settled in bytes.
        share = tl.cdiv(tl.cdiv(longest, tl.num_programs(0)), 4096) * 4096
        chunk = tl.minimum(tl.maximum(share, 4096), most)
        schedule = Schedule(chunk // UNIT, tl.cdiv(longest, UNIT))
        link = move_chunks(link, x, out, sends, receives, schedule, False, TILING)
    finish(link)


def _launch_unequal(call: Call, move: Move, agreed: dict[str, object]) -> None:
    """A rank knows only its own sizes, so the grid is the largest and the kernel finds the rest."""
    comm, unit = call.comm, move.unit_bytes()
    x, out, sends, receives = move.arguments(unit)
    call.launch(
        _unequal_kernel,
        comm.programs,
        *(x, out, sends, receives, staging_bytes(comm)),
        agreed=agreed,
        results=[move.out],
        UNIT=unit,
        TILING=copy_tiling(unit // x.dtype.itemsize, x.dtype.itemsize),
    )


def exchange_sizes(
    ctx: Context, total: int, send_sizes: Sequence[int] | None, recv_sizes: Sequence[int] | None
) -> tuple[Sequence[int], Sequence[int]]:
    """The checked sizes. Without any, `total` goes in equal parts."""
    world = ctx.world_size
    if send_sizes is None and recv_sizes is None:
        if total % world:
            raise ValueError(
                f"x has {total} along that dimension, which {world} ranks cannot share equally: "
                "pass send_sizes and recv_sizes"
            )
        equal = (total // world,) * world
        return equal, equal
    if send_sizes is None or recv_sizes is None:
        raise ValueError("send_sizes and recv_sizes go together: give both or neither")
    send_sizes = split_sizes("send_sizes", send_sizes, total, world)
    recv_sizes = check_sizes("recv_sizes", recv_sizes, world)
    if send_sizes[ctx.rank] != recv_sizes[ctx.rank]:
        raise ValueError(f"send_sizes[{ctx.rank}] and recv_sizes[{ctx.rank}] must be equal")
    return send_sizes, recv_sizes


@repeatable
@may_span
def all_to_all(
    x: torch.Tensor,
    ctx: Context,
    *,
    dim: int = 0,
    send_sizes: Sequence[int] | None = None,
    recv_sizes: Sequence[int] | None = None,
    out: torch.Tensor | None = None,
    algorithm: str | None = None,
) -> torch.Tensor:
    """Split `x` along `dim`, send part `p` to rank `p`, and concatenate what arrives.

    Parts are equal unless every rank gives both `send_sizes` and `recv_sizes`.
    """
    with start_call(ctx, "all_to_all") as call:
        check_tensor("x", x, ctx.device)
        dim = check_dim(x, dim)
        equal = send_sizes is None and recv_sizes is None
        send_sizes, recv_sizes = exchange_sizes(ctx, x.shape[dim], send_sizes, recv_sizes)
        shape = resized(x.shape, dim, sum(recv_sizes))
        result = Output("out", out, shape, x.dtype, x.device, dim=dim)
        x, received = dense(x, dim), result.buffer

        slice_bytes = math.prod(x.shape[1:]) * x.itemsize
        sends = Parts.adjacent([size * slice_bytes for size in send_sizes])
        receives = Parts.adjacent([size * slice_bytes for size in recv_sizes])
        costs = move_costs(call.comm, max(sends.counts), heap_offset(call, received) is not None)
        if not equal:
            unknown = "with sizes, a rank does not know its peers' layouts"
            costs = {"packets": unknown, "direct": unknown, "streamed": Cost(2, 2, x.nbytes)}
        algorithm = choose(call, algorithm, x.nbytes, costs)

        # In place, a chunk leaves before its replacement is copied in, unless peers push.
        if overlap(x, received) and not (equal and coincide(x, received) and algorithm != "direct"):
            x = x.clone()
        move = Move(x, received, sends, receives)
        agreed = {
            "shape": shape if equal else resized(shape, dim, -1),
            "dtype": x.dtype,
            "dim": dim,
        }
        if equal:
            launch_move(call, move, algorithm, agreed)
        else:
            _launch_unequal(call, move, agreed)
        return result.deliver()
