"""The plain collectives as cases, with sizes and counts as nccl-tests defines them."""

import functools
from typing import Any

import torch

import symfuse
from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.options import COLLECTIVES, Options
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team

_COMBINE: dict[str, Any] = {
    "sum": torch.add,
    "avg": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Collective(Case):
    """Takes a flat `x` and returns `out`. A broadcast is in place."""

    def __init__(self, operation: str, options: Options, team: Team, size: int) -> None:
        super().__init__(operation, options, team)
        world = self.world_size
        parts = 1 if operation in ("all-reduce", "broadcast") else world
        self.count = max(1, size // self.dtype.itemsize // parts)
        part, whole = Spec((self.count,), self.dtype), Spec((self.count * parts,), self.dtype)
        self.size = whole.nbytes
        self.inputs = {"x": part if operation == "all-gather" else whole}
        if operation == "broadcast":
            self.link_bytes, self.root = self.size if world > 1 else 0, options.root
            self.traits += [f"from rank {self.root}"] if self.root else []
        else:
            self.outputs = {"out": part if operation == "reduce-scatter" else whole}
            trips = 2 if operation == "all-reduce" else 1
            self.link_bytes = trips * self.size * (world - 1) // world
        if "reduce" in operation:
            self.reduction = options.reduction
        if self.behind_gemm:
            self.rows, self.hidden = self.count // options.hidden, options.hidden

    def trial(self) -> Trial:
        inputs = self.digits(self.inputs["x"].shape[0])
        expected = self._expected(inputs)

        def count_wrong(out: torch.Tensor) -> int:
            if self.reduction == "avg" and self.dtype.is_floating_point:
                # NCCL divides first and rounds at every hop.
                slack = self.world_size * torch.finfo(self.dtype).eps
                return int((~torch.isclose(out, expected, rtol=slack, atol=0)).sum())
            return int((out != expected).sum())

        return Trial({"x": inputs[self.rank]}, count_wrong)

    def _expected(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        if self.operation == "broadcast":
            return inputs[self.root]
        if self.operation in ("reduce-scatter", "all-to-all"):
            inputs = [x.chunk(self.world_size)[self.rank] for x in inputs]
        if self.reduction is None:
            return torch.cat(inputs)
        total = functools.reduce(_COMBINE[self.reduction], inputs)
        if self.reduction != "avg":
            return total
        return total / len(inputs) if self.dtype.is_floating_point else total // len(inputs)

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        keywords: dict[str, Any] = {name: slot[name] for name in self.outputs}
        if self.reduction:
            keywords["op"] = self.reduction
        if self.operation == "broadcast":
            keywords["src"] = self.root
        function = getattr(symfuse, COLLECTIVES[self.operation])
        return functools.partial(function, slot["x"], ctx, algorithm=algorithm, **keywords)


class Barrier(Case):
    def trial(self) -> Trial:
        return Trial({}, lambda _: 0)

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        return functools.partial(symfuse.barrier, ctx)
