"""All-to-all. A rank sends each peer its part of `x`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, launch_best
from symfuse.comms.cost import Cost
from symfuse.comms.move import DirectMove, Move, PacketMove, StreamedMove, move_chunks
from symfuse.comms.schedule import Parts, Schedule, staging_bytes
from symfuse.comms.shards import check_dim, check_sizes, gathered_size, resized, split_sizes
from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.calls.request import Out, Output, Request
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.layout import Fault
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy, with_fault
from symfuse.runtime.launch.buffers import Buffer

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


class Exchange(NamedTuple):
    move: Move
    equal: bool
    """Whether the caller gave no sizes. Otherwise a rank knows only its own."""

    def apart(self, plan: Planner, in_place: bool) -> Move:
        """The move, from a copy of `x` if `out` overlaps that in a way that cannot be served."""
        x, out, *_ = move = self.move
        clashes = x.overlaps(out) and not (in_place and x.coincides(out))
        return move._replace(x=plan.clone(x)) if clashes else move


class _EqualParts(Algorithm[Exchange]):
    """In place, a chunk leaves before its replacement is copied in, unless peers push."""

    def __init__(self, move: Algorithm[Move], *, in_place: bool) -> None:
        self.name, self._move, self._in_place = move.name, move, in_place

    def unmet(self, plan: Planner, job: Exchange) -> str | None:
        unknown = "with sizes, a rank does not know its peers' layouts"
        return self._move.unmet(plan, job.move) if job.equal else unknown

    def cost(self, plan: Planner, job: Exchange) -> Cost:
        return self._move.cost(plan, job.move)

    def launch(self, plan: Planner, job: Exchange) -> None:
        self._move.launch(plan, job.apart(plan, self._in_place))


class _AnyParts(_EqualParts):
    """With sizes, the grid is the largest, and the kernel finds the longest part."""

    def unmet(self, plan: Planner, job: Exchange) -> str | None:
        return None

    def launch(self, plan: Planner, job: Exchange) -> None:
        if job.equal:
            return super().launch(plan, job)
        move = job.apart(plan, in_place=False)
        plan.launch(
            _unequal_kernel,
            plan.comm.programs,
            *(*move.arguments(), staging_bytes(plan.comm)),
            results=[move.out],
            UNIT=move.unit_bytes,
            TILING=move.tiling(),
        )


@dataclass(frozen=True, kw_only=True)
class AllToAll(Request):
    name = "all_to_all"
    algorithms = (
        _EqualParts(PacketMove(), in_place=True),
        _EqualParts(DirectMove(), in_place=False),
        _AnyParts(StreamedMove(), in_place=True),
    )
    per_rank = ("send_sizes", "recv_sizes")  # Each pair of ranks compares its own two.

    x: Buffer
    dim: int = 0
    send_sizes: Sequence[int] | None = None
    recv_sizes: Sequence[int] | None = None
    out: Out = None
    algorithm: str | None = None

    @property
    def axis(self) -> int:
        return check_dim(self.x, self.dim)

    @property
    def is_equal(self) -> bool:
        return self.send_sizes is None and self.recv_sizes is None

    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those that this rank sends, and those that it receives."""
        rank, world, total = self.group.rank, self.group.world_size, self.x.shape[self.axis]
        if self.is_equal:
            if total % world:
                raise ValueError(
                    f"x has {total} along that dimension, which {world} ranks cannot share "
                    "equally: pass send_sizes and recv_sizes"
                )
            return (total // world,) * world, (total // world,) * world
        if self.send_sizes is None or self.recv_sizes is None:
            raise ValueError("send_sizes and recv_sizes go together: give both or neither")
        sends = split_sizes("send_sizes", self.send_sizes, total, self.group)
        receives = check_sizes("recv_sizes", self.recv_sizes, world)
        if sends[rank] != receives[rank]:
            raise ValueError(f"send_sizes[{rank}] and recv_sizes[{rank}] must be equal")
        return sends, receives

    def check(self) -> None:
        super().check()
        self.sizes()

    def outputs(self) -> list[Output]:
        shape, axis = self.x.shape, self.axis
        if self.recv_sizes is not None:
            shape = resized(shape, axis, gathered_size(self.recv_sizes, 0, self.group))
        return [Output("out", self.out, shape, self.x.dtype, dim=axis)]

    def terms(self) -> dict[str, object]:
        shape = self.x.shape if self.is_equal else resized(self.x.shape, self.axis, -1)
        return {"shape": shape, **super().terms(), "dim": self.axis}

    def plan(self, plan: Planner, outputs: Sequence[Buffer]) -> None:
        x = plan.dense(self.x, self.axis)
        slice_bytes = math.prod(x.shape[1:]) * x.itemsize
        sends, receives = (Parts.adjacent([n * slice_bytes for n in side]) for side in self.sizes())
        job = Exchange(Move(x, outputs[0], sends, receives), self.is_equal)
        launch_best(plan, self.algorithms, job, self.algorithm, x.nbytes)
