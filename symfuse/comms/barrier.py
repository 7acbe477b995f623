"""Barrier."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton

from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.calls.request import Request
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame
from symfuse.runtime.launch.buffers import Buffer


@triton.jit
def _meet_kernel(frame: Frame) -> None:
    finish(barrier(begin(frame)))


def meet(plan: Planner) -> None:
    """A bare barrier. Like any kernel, it checks that the ranks agree on the call."""
    plan.launch(_meet_kernel, 1, threads=64)


@dataclass(frozen=True, kw_only=True)
class Barrier(Request):
    name = "barrier"

    def plan(self, plan: Planner, outputs: Sequence[Buffer]) -> None:
        meet(plan)
        plan.record("direct", 0)


@dataclass(frozen=True, kw_only=True)
class Agreement(Request):
    """A barrier behind something that each rank has done by itself, such as an allocation."""

    on: tuple[tuple[str, object], ...]

    def terms(self) -> dict[str, object]:
        return dict(self.on)

    def plan(self, plan: Planner, outputs: Sequence[Buffer]) -> None:
        meet(plan)
