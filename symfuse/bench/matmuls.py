"""The two GEMMs of a sequence-parallel MLP as cases."""

import functools

import torch

import symfuse
from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.options import MATMULS, Options
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team
from symfuse.runtime.sizes import ceil_div, round_up


class Matmul(Case):
    """`rows` in all. Peers keep the gathered input, or the GEMM before its sum, in "whole"."""

    rows: int
    hidden: int

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team)
        world, self.gathers = self.world_size, operation == "all-gather-matmul"
        self.rows, self.hidden = round_up(rows, world), options.hidden
        inner = ceil_div(
            options.intermediate or (7 * self.hidden // 2 if team.on_gpu else 64), world
        )
        self.note = f"The GEMMs' inner size is {inner * world}, over all ranks."
        each = self.rows // world
        self.own = slice(self.rank * each, (self.rank + 1) * each)

        shard, wide = Spec((each, self.hidden), self.dtype), Spec((self.rows, inner), self.dtype)
        weight = (inner, self.hidden) if self.gathers else (self.hidden, inner)
        self.inputs = {"x": shard if self.gathers else wide, "weight": Spec(weight, self.dtype)}
        self.outputs = {"out": wide if self.gathers else shard}
        self.spare = {"whole": Spec((self.rows, self.hidden), self.dtype)}
        self.size, self.count = self.spare["whole"].nbytes, self.rows * self.hidden
        self.link_bytes = self.size - shard.nbytes

    def left(self, rank: int) -> torch.Tensor:
        """All rows that `rank` multiplies. Flipped, or some would be rows of the weight."""
        x = self.noise(self.rows, self.inputs["x"].shape[1]).flip(1)
        return x if self.gathers else x.roll(rank, 1)

    def trial(self) -> Trial:
        shape, x = self.inputs["weight"].shape, self.left(self.rank)
        weight = self.noise(*shape) * shape[1] ** -0.5

        def wrong(result: torch.Tensor) -> int:
            rows = x.float()
            if len(result) < self.rows:  # all but the bare GEMM go on to sum
                terms = [self.left(rank)[self.own].float() for rank in range(self.world_size)]
                rows = functools.reduce(torch.add, terms)
            expected = rows @ weight.float().T
            # NCCL rounds after each rank's term.
            allowed = 2**-5 * expected.abs().amax(1, keepdim=True)
            return result.numel() - int(((result - expected).abs() <= allowed).sum())

        return Trial({"x": x[self.own] if self.gathers else x, "weight": weight}, wrong)

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        function = getattr(symfuse, MATMULS[self.operation])
        keywords = {"out": slot["out"], "algorithm": algorithm}
        return functools.partial(function, slot["x"], slot["weight"], ctx, **keywords)
