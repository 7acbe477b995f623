"""What the row-parallel GEMMs share: each rank's GEMM is a term of a sum, and a norm may follow."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from symfuse.comms.algorithm import launch_best
from symfuse.comms.schedule import Parts
from symfuse.fused.matmul.local import Gemm
from symfuse.fused.matmul.request import GemmRequest
from symfuse.fused.norm.request import NormRequest
from symfuse.fused.norm.rmsnorm import NormJob
from symfuse.fused.rows import check_rows
from symfuse.runtime.calls import Buffer, Buffers, Delivery, Output, Planner

_NO_NORM = "residual, quant and the norm's other options need a norm_weight"


class GemmSum(NamedTuple):
    """`out` gets this rank's rows of the sum of all ranks' GEMMs. `shards` are in rows."""

    gemm: Gemm
    out: Buffer
    shards: Parts
    norm: NormJob | None

    def launch_norm(self, plan: Planner) -> None:
        """If there is one, in a launch of its own."""
        if self.norm:
            self.norm.launch_on(plan, self.out)


class RowParallel(GemmRequest, NormRequest):
    without_gradient = ("out", "x_scales", "norm_weight", "residual")
    has_one_bias: ClassVar[bool] = True
    """Whether only the first rank's bias counts."""

    norm_weight: Buffer | None = None

    @property
    @abstractmethod
    def own_rows(self) -> int: ...

    @property
    @abstractmethod
    def shards(self) -> Parts:
        """The rows of the sum, as a matrix, that each rank gets."""

    @property
    def total(self) -> Buffer:
        """What this rank's rows of the sum are like."""
        shape = self.own_rows, *self.x.shape[1:-1], self.weight.shape[0]
        return Buffer.unplaced(shape, self.dtype, self.x.device)

    @property
    def nbytes(self) -> int:
        return math.prod(self.x.shape[:-1]) * len(self.weight) * self.dtype.itemsize

    def check_shards(self) -> None:
        """Once `x` is known to be good, and before anything reads `own_rows`."""

    def check(self) -> None:
        super().check()
        self.check_shards()
        if self.norm_weight is not None:
            check_rows("the GEMM's result", self.total)
            self.check_norm(self.norm_weight, self.outputs()[-1])
        elif (
            self.quant is not None
            or self.residual is not None
            or self.weight_offset
            or self.keep_normed
        ):
            raise ValueError(_NO_NORM)

    def outputs(self) -> list[Output]:
        total = self.total
        if self.norm_weight is None:
            return [Output("out", self.out, total.shape, total.dtype)]  # type: ignore[arg-type]
        return self.norm_outputs(total, total.shape[:-1], total.shape)

    def terms(self) -> dict[str, object]:
        terms = super().terms() | {"shape": (len(self.x), *self.total.shape[1:])}
        return terms if self.norm_weight is not None else terms | {"eps": None}

    def gemm_sum(self, plan: Planner, outputs: Buffers) -> GemmSum:
        weight = self.norm_weight
        total = outputs[0] if weight is None else plan.empty(self.total.shape, self.dtype)
        gemm = self.gemm(plan, total)
        if self.group.rank and self.has_one_bias:
            gemm = gemm._replace(bias=None)
        norm = None if weight is None else self.job(plan, weight, outputs)
        return GemmSum(gemm, total.as_matrix(), self.shards, norm)

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        job = self.gemm_sum(plan, outputs)
        launch_best(plan, self.algorithms, job, self.algorithm, self.nbytes)

    def result(self, outputs: Sequence[Any], by: Delivery) -> Any:
        if self.norm_weight is not None:
            return NormRequest.result(self, outputs, by)
        if self.residual_out is not None:
            raise ValueError(_NO_NORM)
        return by.put("out", self.out, outputs[0])
