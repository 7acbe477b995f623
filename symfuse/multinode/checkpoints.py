"""The kernels on both sides of a transfer, which guard it even in a graph, where no Python runs.

Each message travels with a *stamp*: the call's signature, or zero if its sender has failed. A rank
that hears any stamp but its own fails as it would in a kernel, and so takes its node's ranks along.

The *pulse* is a few words of host memory, through which the watchdog follows the device.
"""

from typing import Final

import torch
import triton
import triton.language as tl

from symfuse.runtime.calls import Buffer, Buffers, Planner, Request
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.device.layout import Fault
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy, with_fault
from symfuse.runtime.sizes import next_power_of_2

TICKS: Final = 0  # It grows at each checkpoint, and is odd while a transfer is under way.
STAMP: Final = 1  # Of the latest transfer.
SEVERED: Final = 2  # Set by the node or by a peer: what arrives from now on may be incomplete.
REJECTED: Final = 3  # Why this rank's kernel failed, if it did so here.

PEER_FAILED: Final = 1
OTHER_CALL: Final = 2

_TICKS, _STAMP, _SEVERED, _REJECTED = map(tl.constexpr, (TICKS, STAMP, SEVERED, REJECTED))
_PEER_FAILED, _OTHER_CALL = tl.constexpr(PEER_FAILED), tl.constexpr(OTHER_CALL)
_ABANDONED = tl.constexpr(Fault.ABANDONED.value)
_THREADS = 64


@triton.jit
def _depart_kernel(
    frame: Frame,
    stamps: tl.tensor,
    count: tl.tensor,
    stamp: tl.tensor,
    pulse: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    link, index = begin(frame), tl.arange(0, BLOCK)
    tl.store(stamps + index, tl.where((index == 0) & healthy(link), stamp, 0), index < count)
    if healthy(link):  # After the context has closed, the pulse is no longer mapped.
        words = pulse.to(tl.pointer_type(tl.int64)) + index
        ticks = tl.load(words, index == _TICKS, 0, volatile=True)
        tl.store(words, tl.where(index == _TICKS, (ticks + 1) | 1, stamp), index <= _STAMP)
    finish(link)


@triton.jit
def _arrive_kernel(
    frame: Frame,
    stamps: tl.tensor,
    count: tl.tensor,
    stamp: tl.tensor,
    pulse: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    link, index = begin(frame), tl.arange(0, BLOCK)
    if healthy(link):
        words = pulse.to(tl.pointer_type(tl.int64)) + index
        state = tl.load(words, index <= _SEVERED, 0, volatile=True)
        heard = tl.load(stamps + index, index < count, 0)
        reasons = tl.where(heard == 0, _PEER_FAILED, _OTHER_CALL)
        reasons = tl.where((index < count) & (heard != stamp), reasons, 0)
        # One reduction over all threads, so that the warps agree.
        reason = tl.max(tl.where((index == _SEVERED) & (state != 0), _PEER_FAILED, reasons))
        news = tl.where(index == _TICKS, (state | 1) + 1, reason.to(tl.int64))
        tl.store(words, news, (index == _TICKS) | (index == _REJECTED))
        link = with_fault(link, reason != 0, _ABANDONED, 0)
    finish(link)


@triton.jit
def _seal_kernel(frame: Frame) -> None:
    finish(begin(frame))


class _Checkpoint(Request):
    name = "transfer between nodes"

    kernel: object
    """No key can hold a kernel, so this is planned every time. Its stamp is new every time too."""
    stamps: Buffer
    stamp: int
    pulse: int

    def terms(self) -> dict[str, object]:
        return {}

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        args = self.stamps, len(self.stamps), self.stamp, self.pulse
        block = max(next_power_of_2(len(self.stamps)), _THREADS)
        plan.launch(self.kernel, 1, *args, threads=_THREADS, BLOCK=block)


class Seal(Request):
    """Turn dense `results` into NaN if this rank has failed by now."""

    name = _Checkpoint.name
    per_rank = ("results",)

    results: Buffers

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        plan.launch(_seal_kernel, 1, results=self.results, threads=_THREADS)


def depart(local: NodeExecutor, stamps: torch.Tensor, stamp: int, pulse: int) -> None:
    """Put the stamp to send in `stamps[0]`, and clear the others for those to come."""
    local.run(
        _Checkpoint, {"kernel": _depart_kernel, "stamps": stamps, "stamp": stamp, "pulse": pulse}
    )


def arrive(local: NodeExecutor, stamps: torch.Tensor, stamp: int, pulse: int) -> None:
    local.run(
        _Checkpoint, {"kernel": _arrive_kernel, "stamps": stamps, "stamp": stamp, "pulse": pulse}
    )
