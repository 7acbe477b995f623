"""The options and the result that the fused norms share."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from symfuse.fused.norm.rmsnorm import Norm, NormJob
from symfuse.fused.planes import Outs, Planes, deliver_planes, quant_term, resolve_quant
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import FLOATS
from symfuse.runtime.calls import (
    Buffer,
    Buffers,
    Delivery,
    Out,
    Output,
    Planner,
    Request,
    check_tensor,
)


@dataclass(frozen=True, slots=True)
class NormResult:
    """What a fused norm returns. It is no tuple: read its fields by name.

    Attributes:
        values: The normalised rows, quantised if the call has `quant`.
        scales: Their scales, or None without `quant`.
        residual: The sum over the ranks plus the residual, which is the next layer's residual.
        normed: With `keep_normed`, the rows of `values` before quantisation.
    """

    values: torch.Tensor
    scales: torch.Tensor | None
    residual: torch.Tensor
    normed: torch.Tensor | None = None


class NormRequest(Request):
    """A request that ends in the norm of a sum. The norm's weight is a field of each subclass."""

    residual: Buffer | None = None
    eps: float = 1e-6
    quant: QuantLike | None = None
    out: Outs = None
    residual_out: Out = None
    weight_offset: float = 0.0
    keep_normed: bool = False

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """Of the sum, and of its norm."""

    @property
    def residual_dtype(self) -> torch.dtype:
        is_wide = self.residual is not None and self.residual.dtype == torch.float32
        return torch.float32 if is_wide else self.dtype

    def check_norm(self, weight: Buffer, residual: Output) -> None:
        """`residual` is the last of the outputs."""
        check_tensor("weight", weight, None, dtypes=FLOATS, shape=residual.shape[-1:])
        if self.residual is not None:
            dtypes = [*dict.fromkeys([self.dtype, torch.float32])]
            check_tensor("residual", self.residual, None, dtypes=dtypes, shape=residual.shape)
        if not (0 <= self.eps < math.inf and math.isfinite(self.weight_offset)):
            raise ValueError(
                f"eps must be finite and not negative, and weight_offset finite: "
                f"got {self.eps} and {self.weight_offset}"
            )

    def planes(self, total: Buffer, leading: Sequence[int]) -> Planes:
        fmt, _ = resolve_quant(self.quant, self.group)
        return Planes(leading, total.shape[-1], self.dtype, fmt, bool(self.keep_normed))

    def norm_outputs(
        self, total: Buffer, leading: Sequence[int], residual_shape: Sequence[int]
    ) -> list[Output]:
        """For rows like those of `total`, which the kernel reads."""
        reads, dtype = (total, self.residual), self.residual_dtype
        residual = Output("residual_out", self.residual_out, residual_shape, dtype, reads)
        return [*self.planes(total, leading).outputs(self.out, reads), residual]

    def terms(self) -> dict[str, object]:
        return {**super().terms(), "quant": quant_term(self.quant, self.group)}

    def shard_terms(self, sizes: Sequence[int]) -> dict[str, object]:
        """Where each rank has its own rows of the residual. One that owns none need not give it."""
        return {} if all(sizes) else {"residual": None}

    def job(self, plan: Planner, weight: Buffer, outputs: Buffers) -> NormJob:
        weight, planes = plan.dense(weight), self.planes(outputs[-1], outputs[0].shape[:-1])
        if any(map(weight.overlaps, outputs)):
            raise ValueError("an output shares memory with the weight: give it a tensor of its own")
        norm = Norm(
            weight=weight,
            weight_offset=float(self.weight_offset),
            eps=float(self.eps),
            residual=None if self.residual is None else plan.dense(self.residual),
            residual_out=outputs[-1],
            given_scale=resolve_quant(self.quant, self.group)[1],
            rows=planes.rows,
            format=planes.format,
            keep_normed=planes.keep_unquantised,
        )
        return NormJob(norm, planes, outputs)

    def result(self, outputs: Sequence[Any], by: Delivery) -> Any:
        values, scales = deliver_planes(outputs, self.quant, self.out, by)
        residual = by.put("residual_out", self.residual_out, outputs[-1])
        normed = None if not self.keep_normed else values if self.quant is None else outputs[-2]
        return NormResult(values, scales, residual, normed)
