"""The experts' fused ending in steps: a compiled weighted sum, then the rest."""

import functools

import torch
from torch import Tensor

import symfuse
from symfuse.bench.case import Call, Case
from symfuse.bench.contender import Ours, Setting
from symfuse.bench.fusions import Norm
from symfuse.bench.moe_norm import MoeNorm
from symfuse.bench.peers.pytorch import compiled
from symfuse.bench.slots import Slot
from symfuse.bench.team import UnavailableError


def weighted_sum(out: Tensor, y: Tensor, rows: Tensor, weights: Tensor, shared: Tensor) -> None:
    """Choice by choice, which compiles to one pointwise kernel."""
    terms = [
        torch.where(row[:, None] >= 0, y[row.clamp(min=0)] * weight[:, None], 0)
        for row, weight in zip(rows.unbind(1), weights.unbind(1), strict=True)
    ]
    out.copy_(sum(terms) + shared)


def behind_weighted_sum(case: MoeNorm, all_reduce_norm: Setting) -> Setting:
    # As a temporary in a model would be, the sum is one tensor that stays in the L2.
    x = torch.empty(case.whole.shape, dtype=case.dtype, device=case.device)
    weigh = compiled(weighted_sum, case)

    def bind(slot: Slot) -> Call:
        inputs = slot["y"], slot["topk_rows"], slot["topk_weights"], slot["shared"]
        rest = all_reduce_norm(slot | {"x": x})

        def call() -> object:
            weigh(x, *inputs)
            return rest()

        return call

    return bind


class Unfused(Ours):
    """No peer but a reference: symfuse's own `all_reduce_rmsnorm` behind the weighted sum."""

    def __init__(self, ctx: symfuse.Context, arena: Tensor) -> None:
        super().__init__(ctx, arena, None)

    def settings(self, case: Case) -> dict[str, Setting]:
        if not isinstance(case, MoeNorm):
            raise UnavailableError("it has no such operation")
        torch.compiler.reset()  # past a few shapes, Dynamo would fall back to eager code
        self._before = self._paths()
        plain = functools.partial(Norm.ours, case, ctx=self._ctx, algorithm=None)
        return {"default": behind_weighted_sum(case, plain)}
