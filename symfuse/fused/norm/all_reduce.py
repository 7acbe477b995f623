"""All-reduce, residual, RMSNorm and quantisation, with all rows on every rank.

At decode sizes it is one kernel and one trip, with each row split among several programs.
Rows that keep most programs busy take `two_shot.py`. Between the two, an all-reduce is followed by
a norm that has the whole GPU to itself.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, launch_best
from symfuse.comms.all_reduce import OneShot, Reduction, Relayed, TwoShot
from symfuse.comms.cost import Cost, packets_cost
from symfuse.fused.norm.request import NormRequest
from symfuse.fused.norm.rmsnorm import Norm, NormJob
from symfuse.fused.norm.split_rows import (
    load_parts,
    norm_part,
    row_of,
    size_of,
    split_rows,
    threads_for,
    tile_of,
)
from symfuse.fused.norm.two_shot import launch_two_shot_norm, two_shot_norm_pays
from symfuse.fused.rows import check_rows
from symfuse.fused.tiles import store_planes
from symfuse.runtime.calls import Buffer, Buffers, Output, Planner
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.device.packets import exchange_and_reduce
from symfuse.runtime.device.teams import team_ranks


@triton.jit
def _one_shot_kernel(
    frame: Frame, x: tl.tensor, norm: Norm, planes: tl.tuple, count: tl.tensor
) -> None:
    ROWS: tl.constexpr = norm.rows
    row, tile = row_of(ROWS), tile_of(count, ROWS)
    size = size_of(tile, ROWS)
    terms, inputs = load_parts(frame, x + tl.zeros_like(team_ranks(frame)), size, norm, tile)
    link, total = exchange_and_reduce(begin(frame), terms, size, size, "sum")
    link, blocks = norm_part(link, total, inputs, norm, tile)
    if healthy(link):
        store_planes(planes, row, tile, blocks)
    finish(link)


class SumAndNorm(NamedTuple):
    sum: Reduction
    """Into a temporary, which only `_ThenNorm` needs."""
    norm: NormJob

    @property
    def rows(self) -> int:
        return self.sum.x.numel() // self.norm.planes.rows.width


class _ThenNorm(Algorithm[SumAndNorm]):
    """An all-reduce, and the norm in a launch of its own. Subclasses fuse them if they can."""

    def __init__(self, all_reduce: Algorithm[Reduction]) -> None:
        self.name, self._all_reduce = all_reduce.name, all_reduce

    def unmet(self, plan: Planner, job: SumAndNorm) -> str | None:
        return self._all_reduce.unmet(plan, job.sum)

    def cost(self, plan: Planner, job: SumAndNorm) -> Cost:
        cost = self._all_reduce.cost(plan, job.sum)
        return cost._replace(launches=cost.launches + 1)

    def launch(self, plan: Planner, job: SumAndNorm) -> None:
        self._all_reduce.launch(plan, job.sum)
        job.norm.launch_on(plan, job.sum.out)


class _OneShot(_ThenNorm):
    def cost(self, plan: Planner, job: SumAndNorm) -> Cost:
        if not split_rows(plan.comm, job.rows, job.sum.x):
            return super().cost(plan, job)
        return packets_cost(plan.comm, 0, job.sum.x.nbytes * (plan.comm.world_size - 1))

    def launch(self, plan: Planner, job: SumAndNorm) -> None:
        if not (rows := split_rows(plan.comm, job.rows, job.sum.x)):
            return super().launch(plan, job)
        plan.launch(
            _one_shot_kernel,
            max(job.rows, 1) * rows.parts,
            *(job.sum.x, *job.norm.arguments(plan, rows), job.rows),
            results=job.norm.results,
            threads=threads_for(rows, plan.comm.world_size),
        )


class _Sum(TwoShot):
    needs = "x"  # Its out is a temporary.


class _TwoShot(_ThenNorm):
    _all_reduce: TwoShot

    def cost(self, plan: Planner, job: SumAndNorm) -> Cost:
        if not two_shot_norm_pays(plan.comm, job.rows, job.norm):
            return super().cost(plan, job)
        return self._all_reduce.cost(plan, job.sum)

    def launch(self, plan: Planner, job: SumAndNorm) -> None:
        if not two_shot_norm_pays(plan.comm, job.rows, job.norm):
            return super().launch(plan, job)
        launch_two_shot_norm(
            plan, job.sum.x, job.norm, self._all_reduce.agree_on_route(plan, job.sum).pull
        )


class AllReduceRmsNorm(NormRequest):
    name = "all_reduce_rmsnorm"
    algorithms = (
        _OneShot(OneShot()),
        _ThenNorm(Relayed()),
        _TwoShot(_Sum("direct")),
        _TwoShot(_Sum("streamed")),
    )

    x: Buffer
    weight: Buffer
    algorithm: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    def check(self) -> None:
        check_rows("x", self.x)
        self.check_norm(self.weight, self.outputs()[-1])

    def outputs(self) -> list[Output]:
        return self.norm_outputs(self.x, self.x.shape[:-1], self.x.shape)

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        x = plan.dense(self.x)
        total = Reduction(x, plan.empty(x.shape, x.dtype), "sum")
        job = SumAndNorm(total, self.job(plan, self.weight, outputs))
        launch_best(plan, self.algorithms, job, self.algorithm, x.nbytes)
