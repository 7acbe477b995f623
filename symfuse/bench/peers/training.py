"""Passes with gradients from torch.distributed's collectives, PyTorch's norm and its autograd."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from symfuse.bench.case import Call
from symfuse.bench.contender import Setting
from symfuse.bench.gradients import AddNorm, NormGrad, add_norm
from symfuse.bench.peers.pytorch import compiled
from symfuse.bench.slots import Slot
from symfuse.bench.training import Joints, TrainingStep

_Map = Callable[[Tensor], Tensor]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, x: Tensor, there: _Map, back: _Map) -> Tensor:
        saved.back = back
        return there(x)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        return saved.back(gradient.contiguous()), None, None


class Collectives(NamedTuple):
    """One group's, as torch.distributed has them, and then with gradients."""

    world_size: int
    all_reduce: Callable[[Tensor], object]
    all_gather: Callable[[Tensor, Tensor], object]
    reduce_scatter: Callable[[Tensor, Tensor], object]

    def summed(self, x: Tensor) -> Tensor:
        """Forward it is in place. The gradient needs a copy, because it is the residual's too."""
        return _Collective.apply(x, self._sum, lambda gradient: self._sum(gradient.clone()))

    def gathered(self, x: Tensor) -> Tensor:
        return _Collective.apply(x, self._gather, self._scatter)

    def scattered(self, x: Tensor) -> Tensor:
        return _Collective.apply(x, self._scatter, self._gather)

    def _sum(self, x: Tensor) -> Tensor:
        self.all_reduce(x := x.detach())
        return x

    def _gather(self, x: Tensor) -> Tensor:
        self.all_gather(out := x.new_empty(len(x) * self.world_size, x.shape[1]), x)
        return out

    def _scatter(self, x: Tensor) -> Tensor:
        self.reduce_scatter(out := x.new_empty(len(x) // self.world_size, x.shape[1]), x)
        return out


def with_gradients(case: NormGrad | TrainingStep, group: Collectives) -> dict[str, Setting]:
    """The eager norm has more kernels than the compiled one, but costs the host less."""
    bind: Any = _norm if isinstance(case, NormGrad) else _step
    norms = {"compiled": compiled(add_norm, case)} if case.device.type == "cuda" else {}
    norms["eager"] = add_norm
    return {f"{how} norm": functools.partial(bind, case, group, norms[how]) for how in norms}


def _norm(case: NormGrad, group: Collectives, local: AddNorm, slot: Slot) -> Call:
    def norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if not case.sharded:
            return local(group.summed(x), residual, weight)
        y, h = local(group.scattered(x), residual, weight)
        return group.gathered(y), h

    return case.bind(norm, slot)


def _step(case: TrainingStep, group: Collectives, local: AddNorm, slot: Slot) -> Call:
    joints = Joints(
        lambda x, weight: F.linear(group.gathered(x), weight),
        lambda x, residual, weight: local(group.scattered(x), residual, weight),
    )
    return case.sequence_parallel(joints, group.all_reduce)
