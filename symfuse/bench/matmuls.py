"""The two GEMMs of a sequence-parallel MLP as cases, and the second of a tensor-parallel one."""

import functools
from typing import NamedTuple

import torch

import symfuse
from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.formats import count_far
from symfuse.bench.options import MATMUL_SUM, MATMULS, Options
from symfuse.bench.slots import Slot, Spec
from symfuse.bench.team import Team
from symfuse.runtime.sizes import ceil_div, round_up


class Unsummed(NamedTuple):
    """What the bare GEMM returns: this rank's own product."""

    product: torch.Tensor


class Matmul(Case):
    """`rows` in all. Peers keep the gathered input, or the GEMM before its sum, in "whole"."""

    rows: int
    hidden: int

    def __init__(self, operation: str, options: Options, team: Team, rows: int) -> None:
        super().__init__(operation, options, team)
        world, self.gathers = self.world_size, operation == "all-gather-matmul"
        self.replicates = operation == MATMUL_SUM
        self._has_norm = options.tuning  # As in a model: it adds a launch only if overlapped.
        shards = 1 if self.replicates else world
        self.rows, self.hidden = round_up(rows, shards), options.hidden
        inner = ceil_div(
            options.intermediate or (7 * self.hidden // 2 if team.on_gpu else 64), world
        )
        self.note = f"The GEMMs' inner size is {inner * world}, over all ranks."
        each = self.rows // shards
        self.own = slice(first := self.rank % shards * each, first + each)

        shard, wide = Spec((each, self.hidden), self.dtype), Spec((self.rows, inner), self.dtype)
        weight = (inner, self.hidden) if self.gathers else (self.hidden, inner)
        self.inputs = {"x": shard if self.gathers else wide, "weight": Spec(weight, self.dtype)}
        self.outputs = {"out": wide if self.gathers else shard}
        self.spare = {"whole": Spec((self.rows, self.hidden), self.dtype)}
        self.size, self.count = self.spare["whole"].nbytes, self.rows * self.hidden
        self.link_bytes = (2 if self.replicates else 1) * self.size * (world - 1) // world

    def left(self, rank: int) -> torch.Tensor:
        """All rows that `rank` multiplies. Flipped, or some would be rows of the weight."""
        x = self.noise(self.rows, self.inputs["x"].shape[1]).flip(1)
        return x if self.gathers else x.roll(rank, 1)

    def trial(self) -> Trial:
        shape, x = self.inputs["weight"].shape, self.left(self.rank)
        weight = self.noise(*shape) * shape[1] ** -0.5

        def wrong(result: torch.Tensor | Unsummed) -> int:
            rows = x.float()
            if isinstance(result, Unsummed):
                result = result.product
            elif not self.gathers:
                terms = [self.left(rank)[self.own].float() for rank in range(self.world_size)]
                rows = functools.reduce(torch.add, terms)
            return count_far(result, rows @ weight.float().T)  # NCCL rounds after each term.

        return Trial({"x": x[self.own] if self.gathers else x, "weight": weight}, wrong)

    def ours(self, slot: Slot, ctx: symfuse.Context, algorithm: str | None) -> Call:
        function = getattr(symfuse, MATMULS[self.operation])
        keywords = {"out": slot["out"], "algorithm": algorithm}
        call = functools.partial(function, slot["x"], slot["weight"], ctx, **keywords)
        if not self._has_norm:
            return call
        norm = {"norm_weight": torch.ones_like(slot["out"][0]), "residual_out": slot["whole"]}
        return lambda: call(**norm).residual
