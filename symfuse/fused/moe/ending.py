"""The end of a tensor-parallel layer: the weighted sum, then the all-reduce and the norm.

At decode sizes it is the norm's kernel for packets, which computes its term where it would load it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from symfuse.comms.algorithm import Algorithm, launch_best
from symfuse.comms.all_reduce import Reduction
from symfuse.comms.cost import Cost
from symfuse.fused.moe.combine import check_scale
from symfuse.fused.moe.finalize import Terms, launch_checked, reject_strays, weighted_sum
from symfuse.fused.moe.routing import MAX_TOP_K, check_count
from symfuse.fused.norm.all_reduce import AllReduceRmsNorm, Packets, SumAndNorm
from symfuse.fused.norm.request import NormRequest
from symfuse.fused.norm.rmsnorm import Norm, load_norm_inputs
from symfuse.fused.norm.split_rows import norm_part, relay_sum, row_of, size_of, tile_of
from symfuse.fused.rows import FLOATS, check_rows
from symfuse.fused.tiles import columns, store_planes
from symfuse.runtime.calls import Buffer, Buffers, Output, Planner, Request, check_tensor
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.device.packets import exchange_and_reduce
from symfuse.runtime.device.target import await_stream
from symfuse.runtime.device.teams import among_teams, to_all_teams

_STRAY_ROW = "topk_rows has the row {}, which is neither -1 nor one of y's"


@triton.jit
def _ending_kernel(
    frame: Frame, terms: Terms, norm: Norm, planes: tl.tuple, RELAYS: tl.constexpr
) -> None:
    ROWS: tl.constexpr = norm.rows
    row, tile = row_of(ROWS), tile_of(terms.tokens, ROWS)
    token, size = row + tl.zeros((1, 1), tl.int64), size_of(tile, ROWS)
    await_stream(frame.arch)
    term = tl.ravel(weighted_sum(terms, token, columns(ROWS), frame.arch))
    inputs = load_norm_inputs(norm, row, tile)
    link = reject_strays(begin(frame), terms, token, terms.rows, terms.height)
    if RELAYS:
        link, total = relay_sum(link, among_teams(frame, term), size, ROWS.block)
    else:
        link, total = exchange_and_reduce(link, to_all_teams(frame, term), size, size, "sum")
    link, blocks = norm_part(link, total, inputs, norm, tile)
    if healthy(link):
        store_planes(planes, row, tile, blocks)
    finish(link)


class _Job(NamedTuple):
    terms: Terms
    then: SumAndNorm
    """Of a temporary that takes the weighted sums."""


class _InTurn(Algorithm[_Job]):
    """The weighted sum in a launch of its own, and then one of the norm's algorithms."""

    def __init__(self, then: Algorithm[SumAndNorm]) -> None:
        self.name, self._then = then.name, then

    def unmet(self, plan: Planner, job: _Job) -> str | None:
        return self._then.unmet(plan, job.then)

    def cost(self, plan: Planner, job: _Job) -> Cost:
        cost = self._then.cost(plan, job.then)
        return cost._replace(launches=cost.launches + 1)

    def launch(self, plan: Planner, job: _Job) -> None:
        launch_checked(plan, job.terms, job.then.sum.x, job.terms.rows, job.terms.height)
        self._then.launch(plan, job.then)


class _Fused(_InTurn):
    """In one launch, wherever the norm's own kernel holds the rows."""

    _then: Packets

    def cost(self, plan: Planner, job: _Job) -> Cost:
        fits = self._then.split(plan, job.then)
        return self._then.cost(plan, job.then) if fits else super().cost(plan, job)

    def launch(self, plan: Planner, job: _Job) -> None:
        if not (rows := self._then.split(plan, job.then)):
            return super().launch(plan, job)
        plan.launch(
            _ending_kernel,
            max(job.terms.tokens, 1) * rows.parts,
            *(job.terms, *job.then.norm.arguments(plan, rows)),
            results=job.then.norm.results,
            threads=self._then.threads(plan, rows),
            RELAYS=self._then.relays,
        )


_PACKETS, _RELAYED, _, _STREAMED, _ONE_SHOT = AllReduceRmsNorm.algorithms


class WeightedSum(Request):
    """The first step alone, for several nodes."""

    name = "weighted_sum"
    per_rank = ("topk_rows", "topk_weights", "shared_output")

    y: Buffer
    topk_rows: Buffer
    topk_weights: Buffer
    shared_output: Buffer | None = None
    routed_scale: float = 1.0

    @property
    def term(self) -> Buffer:
        """The shape and type of this rank's term of the sum."""
        shape = self.topk_rows.shape[0], self.y.shape[1]
        return Buffer.unplaced(shape, self.y.dtype, self.y.device)

    def check(self) -> None:
        y, rows, shared = self.y, self.topk_rows, self.shared_output
        check_rows("y", y)
        check_tensor("topk_rows", rows, None, dtypes=(torch.int32, torch.int64))
        if y.dim() != 2 or rows.dim() != 2:
            raise ValueError(
                "y must be [rows, hidden] and topk_rows [tokens, top_k], "
                f"got {list(y.shape)} and {list(rows.shape)}"
            )
        check_count("top_k", rows.shape[1], MAX_TOP_K)
        check_tensor("topk_weights", self.topk_weights, None, dtypes=FLOATS, shape=rows.shape)
        check_scale("routed_scale", self.routed_scale)
        if shared is not None:
            check_tensor("shared_output", shared, None, dtypes=[y.dtype], shape=self.term.shape)

    def outputs(self) -> list[Output]:
        return [Output("out", None, self.term.shape, self.y.dtype)]

    def terms(self) -> dict[str, object]:
        return super().terms() | {"shape": self.term.shape}  # Ranks may differ in the rows of y.

    def for_kernel(self, plan: Planner, outputs: Buffers) -> Terms:
        def apart(buffer: Buffer) -> Buffer:
            return plan.clone(buffer) if any(map(buffer.overlaps, outputs)) else plan.dense(buffer)

        plan.complaint, shared = _STRAY_ROW, self.shared_output and apart(self.shared_output)
        y, rows, weights = map(apart, (self.y, self.topk_rows, self.topk_weights))
        return Terms.of(y, rows, weights, self.routed_scale, shared)

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        terms = self.for_kernel(plan, outputs)
        launch_checked(plan, terms, outputs[0], terms.rows, terms.height)


class MoeAllReduceRmsNorm(NormRequest, WeightedSum):
    name = "moe_all_reduce_rmsnorm"
    algorithms = _Fused(_PACKETS), _Fused(_RELAYED), _InTurn(_STREAMED), _InTurn(_ONE_SHOT)

    weight: Buffer
    algorithm: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.y.dtype

    def check(self) -> None:
        super().check()
        self.check_norm(self.weight, self.outputs()[-1])

    def outputs(self) -> list[Output]:
        term = self.term
        return self.norm_outputs(term, term.shape[:1], term.shape)

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        term, total = (plan.empty(self.term.shape, self.y.dtype) for _ in range(2))
        then = SumAndNorm(Reduction(term, total, "sum"), self.job(plan, self.weight, outputs))
        job = _Job(self.for_kernel(plan, outputs), then)
        launch_best(plan, self.algorithms, job, self.algorithm, term.nbytes)
