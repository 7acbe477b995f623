"""The fused norms' forward and backward pass as cases."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import symfuse
from symfuse.bench.case import Call, Trial
from symfuse.bench.formats import count_far
from symfuse.bench.fusions import EPS, Rowwise
from symfuse.bench.options import Options
from symfuse.bench.slots import Slot
from symfuse.bench.team import Team

AddNorm = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From `x`, the residual and the weight to the normalised rows and the new residual."""


def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return F.rms_norm(h, weight.shape, weight, EPS), h


def fused(function: Callable[..., Any], ctx: symfuse.Context, **options: Any) -> AddNorm:
    def norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        result = function(x, weight, ctx, residual=residual, eps=EPS, **options)
        return result.values, result.residual

    return norm


class NormGrad(Rowwise):
    """Returns both results, and the gradients of `x`, the residual and the weight."""

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, dataclasses.replace(options, quant="none"), team, rows)
        self.weight = 1 + self.noise(self.hidden).flip(0) / 8
        self.inputs = {"x": self.whole, "residual": self.shard, "dy": self.whole, "dh": self.shard}
        self.link_bytes = 4 * self.to_others(self.size)

    @property
    def memory_bytes(self) -> int:
        """Each input has an output of its size, and the backward pass reads the new residual."""
        return 2 * self.read_bytes + self.shard.nbytes

    def trial(self) -> Trial:
        terms = [x.view(self.whole.shape) for x in self.digits(self.count)]
        residual = self.noise(self.rows, self.hidden)
        dh, ranks = residual.flip(1), range(self.world_size)
        dy = residual.roll(1 + self.rank, 1)
        x = functools.reduce(torch.add, terms).float() - 3.5 * self.world_size
        all_dy: Any = sum(residual.roll(1 + rank, 1).float() for rank in ranks)

        def exact(rows: slice, dy: Tensor, dh: Tensor) -> list[Tensor]:
            inputs = x[rows], residual[rows], self.weight
            return [it.detach() for it in _both_passes(add_norm, *map(_wide, (*inputs, dy, dh)))]

        # A rank's share of the gradient is that of its own rows, or else that of its own loss.
        y, _, dx, *_ = exact(slice(None), all_dy, dh if self.sharded else _wide(dh) * len(ranks))
        _, h, _, *own = exact(self.own, all_dy[self.own] if self.sharded else dy, dh[self.own])
        inputs = {"x": terms[self.rank] - 3.5, "residual": residual[self.own]}
        return Trial(
            inputs | {"dy": dy, "dh": dh[self.own]},
            lambda results: sum(map(count_far, results, [y, h, dx, *own])),
        )

    def bind(self, norm: AddNorm, slot: Slot) -> Call:
        inputs = slot["x"], slot["residual"], self.weight
        leaves = [it.detach().requires_grad_() for it in inputs]
        return functools.partial(_both_passes, norm, *leaves, slot["dy"], slot["dh"])

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        if self.sharded:
            return self.bind(fused(symfuse.autograd.reduce_scatter_rmsnorm, ctx, gather=True), slot)
        return self.bind(fused(symfuse.autograd.all_reduce_rmsnorm, ctx), slot)


def _wide(x: Tensor) -> Tensor:
    return x.detach().float().requires_grad_()


def _both_passes(norm: AddNorm, *tensors: Tensor) -> tuple[Tensor, ...]:
    """`tensors` are the norm's three inputs, and the gradients of its two results."""
    results = norm(*tensors[:3])
    return *results, *torch.autograd.grad(results, tensors[:3], tensors[3:])
