"""The end of a tensor-parallel layer of experts as a case: weighted sum, all-reduce and norm."""

import functools

import torch

import symfuse
from symfuse.bench.case import Call, Trial
from symfuse.bench.fusions import Norm
from symfuse.bench.options import Options
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team


class MoeNorm(Norm):
    """Each rank has a slice of every expert, and so a row of `y` for every choice."""

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team, rows)
        self.note = f"{operation}: top {options.top_k}, and a shared expert."
        self._choices = rows, options.top_k
        self.inputs = {
            "y": Spec((rows * options.top_k, self.hidden), self.dtype),
            "topk_rows": Spec(self._choices, torch.int32),
            "topk_weights": Spec(self._choices, torch.float32),
            "shared": self.whole,
            "residual": self.whole,
        }

    def trial(self) -> Trial:
        """The shared expert makes up the plain norm's `x`. All are a few eighths, and so exact."""
        plain, shape = super().trial(), self.inputs["y"].shape
        y = (self.digits(shape[0] * shape[1])[self.rank] % 3 - 1).view(shape)
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(self.rank))
        rows = order.view(self._choices).to(self.device, torch.int32)
        weights = (1 + rows % 2) / 8
        routed = torch.einsum("tk,tkh->th", weights.to(self.dtype), y[rows])
        shared = plain.inputs["x"].view_as(routed) - routed
        inputs = {"y": y, "topk_rows": rows, "topk_weights": weights, "shared": shared}
        return Trial(inputs | {"residual": plain.inputs["residual"]}, plain.count_wrong)

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        routed = slot["y"], slot["topk_rows"], slot["topk_weights"]
        function = functools.partial(
            symfuse.moe_all_reduce_rmsnorm, *routed, shared_output=slot["shared"]
        )
        return self.bind(function, slot, ctx, algorithm)
