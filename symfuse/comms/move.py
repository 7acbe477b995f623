"""Moving bytes: part `p` of each rank's `x` goes to rank `p`, into the sender's part of `out`.

All-gather, all-to-all and broadcast differ only in their parts. Each byte crosses one link once.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import heap_offset
from symfuse.comms.cost import Cost, off_heap, packets_cost, staged_cost
from symfuse.comms.rounds import Round, chunk_of, launch_rounds, load_for_teams, store_from_teams
from symfuse.comms.routes import (
    Chunk,
    collect,
    copy_each,
    count_of,
    first_start,
    offset_of,
    ranks_from,
    stride,
    target_on,
)
from symfuse.comms.schedule import Parts, Schedule, copy_tiling, stream_schedule, vector_width
from symfuse.runtime.call import Call
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.device.packets import exchange
from symfuse.runtime.device.teams import team_ranks
from symfuse.runtime.launch.parameters import Pointer
from symfuse.runtime.startup.connect import Communicator


@triton.jit
def move_chunks(
    link: Link,
    x: tl.tensor,
    out: tl.tensor,
    sends: Parts,
    receives: Parts,
    schedule: Schedule,
    PUSH: tl.constexpr,
    TILING: tl.constexpr,
) -> Link:
    for start in range(first_start(schedule), schedule.longest, stride(schedule)):
        sent, received = Chunk(sends, start, schedule.chunk), Chunk(receives, start, schedule.chunk)
        if healthy(link):
            ranks, live = ranks_from(link, 0)
            own = offset_of(received, link.frame.rank) * TILING.width
            sources = x + offset_of(sent, ranks) * TILING.width
            counts = tl.where(live, count_of(sent, ranks), 0)
            targets = target_on(link, ranks, out, own, PUSH)
            copy_each(link, sources, targets, counts, sent.size, TILING, not PUSH)
        if not PUSH:
            link = barrier(link)
            collect(link, out, received, TILING)
    return link


@triton.jit
def _move_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    sends: Parts,
    receives: Parts,
    schedule: Schedule,
    PUSH: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    link = begin(frame)
    if PUSH:
        link = barrier(link)  # Every peer's out is free.
    link = move_chunks(link, x, out, sends, receives, schedule, PUSH, TILING)
    if PUSH:
        link = barrier(link)  # Every peer has written this rank's out.
    finish(link)


@triton.jit
def _move_packets_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    sends: Parts,
    receives: Parts,
    this: Round,
    TILING: tl.constexpr,
) -> None:
    received = chunk_of(receives, this)
    coming = count_of(received, team_ranks(frame)) * TILING.width
    steps, going = load_for_teams(frame, x, chunk_of(sends, this), TILING)
    link, steps = exchange(begin(frame), steps, going, coming)
    store_from_teams(link, out, received, steps, TILING)
    finish(link)


def words_of(tensor: torch.Tensor, unit_bytes: int) -> Pointer:
    """A tensor of any dtype as kernels move it: in whole words where the units allow."""
    return Pointer(tensor.data_ptr(), torch.int32 if unit_bytes >= 4 else torch.uint8)


@dataclass(frozen=True, slots=True)
class Move:
    """Dense tensors and their parts, in bytes."""

    x: torch.Tensor
    out: torch.Tensor
    sends: Parts
    receives: Parts

    def unit_bytes(self) -> int:
        return vector_width(1, self.sends, self.receives)

    def arguments(self, unit_bytes: int) -> tuple[Pointer, Pointer, Parts, Parts]:
        return (
            words_of(self.x, unit_bytes),
            words_of(self.out, unit_bytes),
            self.sends.divided(unit_bytes),
            self.receives.divided(unit_bytes),
        )


def move_costs(comm: Communicator, longest: int, on_heap: bool) -> dict[str, Cost | str]:
    """For parts of up to `longest` bytes. `on_heap` is about the tensor that receives them."""
    sent = longest * (comm.world_size - 1)
    return {
        "packets": packets_cost(comm, longest, sent),
        "direct": Cost(2, 2, sent) if on_heap else off_heap("out"),
        "streamed": staged_cost(sent),
    }


def launch_move(call: Call, move: Move, algorithm: str, agreed: dict[str, object]) -> None:
    """Queue a move whose unit and longest part are the same on all ranks.

    The direct route also needs each sender's part to lie at the same place in every rank's `out`.
    """
    comm, unit = call.comm, move.unit_bytes()
    x, out, sends, receives = move.arguments(unit)
    longest, itemsize = max(sends.counts + receives.counts), x.dtype.itemsize
    agreed = {**agreed, "algorithm": algorithm}
    if algorithm == "packets":
        launch_rounds(
            *(call, _move_packets_kernel, x, out, sends, receives),
            longest=longest,
            width=unit // itemsize,
            agreed=agreed,
            result=move.out,
        )
        return

    schedule = stream_schedule(comm, longest, unit)
    if algorithm == "direct":
        agreed["out at"] = heap_offset(call, move.out)
    call.launch(
        _move_kernel,
        schedule.programs(comm.programs),
        *(x, out, sends, receives, schedule),
        agreed=agreed,
        results=[move.out],
        PUSH=algorithm == "direct",
        TILING=copy_tiling(unit // itemsize, itemsize),
    )
