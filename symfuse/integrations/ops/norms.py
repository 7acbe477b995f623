"""The fused norms.

A norm's op returns its planes, then the unquantised rows if they are kept, then the residual.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from symfuse.fused.norm.all_reduce import all_reduce_rmsnorm
from symfuse.fused.norm.reduce_scatter import reduce_scatter_rmsnorm
from symfuse.fused.norm.rmsnorm import NormResult
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.integrations.ops.formats import decode, deliver_planes, encode, fake_planes, planes
from symfuse.integrations.ops.library import (
    context,
    define,
    deliver,
    detached,
    ops,
    own_rows,
    stands_in_for,
)
from symfuse.runtime.context import Context


def norm_results(result: NormResult, quant: str | None) -> list[Tensor]:
    kept = [] if result.normed is None or quant is None else [result.normed]
    return [*planes(result.values, result.scales, quant), *kept, result.residual]


def fake_norm(
    x: Tensor, leading: Sequence[int], residual: Sequence[int], keep_normed: bool, quant: str | None
) -> list[Tensor]:
    kept = fake_planes(x, leading, None) if keep_normed and quant else []
    return [*fake_planes(x, leading, quant), *kept, x.new_empty(residual)]


def deliver_norm(
    results: list[Tensor],
    quant: QuantLike | None,
    out: OutLike,
    residual_out: Tensor | None,
    keep_normed: bool,
) -> NormResult:
    values, scales = deliver_planes(results, quant, out)
    normed = None if not keep_normed else values if quant is None else results[-2]
    return NormResult(values, scales, deliver(results[-1], residual_out, "residual_out"), normed)


def _define_norm(norm: Callable[..., NormResult], *, scatters: bool) -> None:
    """The two ops have the same arguments. Only one that scatters may be given `gather`."""

    def fake(x: Tensor, _: Tensor, ctx: str, *arguments: Any) -> list[Tensor]:
        _residual, _eps, _offset, keep_normed, quant, *_rest = arguments
        gather = any(arguments[8:])  # PyTorch leaves out an argument that has its default.
        rows = (own_rows(math.prod(x.shape[:-1]), context(ctx)),) if scatters else x.shape[:-1]
        leading = x.shape[:-1] if gather else rows
        return fake_norm(x, leading, (*rows, x.shape[-1]), keep_normed, quant)

    def op(
        x: Tensor,
        weight: Tensor,
        ctx: str,
        residual: Tensor | None,
        eps: float,
        weight_offset: float,
        keep_normed: bool,
        quant: str | None,
        scale: Tensor | None,
        fixed_scale: float | None,
        algorithm: str | None,
        gather: bool = False,
    ) -> list[Tensor]:
        result = norm(
            x,
            weight,
            context(ctx),
            residual=residual,
            eps=eps,
            quant=decode(quant, scale, fixed_scale),
            weight_offset=weight_offset,
            keep_normed=keep_normed,
            algorithm=algorithm,
            **({"gather": True} if gather else {}),
        )
        return norm_results(result, quant)

    op.__name__ = norm.__name__
    define(fake)(op)


_define_norm(all_reduce_rmsnorm, scatters=False)
_define_norm(reduce_scatter_rmsnorm, scatters=True)


@stands_in_for(all_reduce_rmsnorm)
def _trace_all_reduce_rmsnorm(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    out: OutLike = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    inputs = x.detach(), weight.detach(), ctx.name, detached(residual)
    options = eps, weight_offset, keep_normed, *encode(quant), algorithm
    results = ops.all_reduce_rmsnorm(*inputs, *options)
    return deliver_norm(results, quant, out, residual_out, keep_normed)


@stands_in_for(reduce_scatter_rmsnorm)
def _trace_reduce_scatter_rmsnorm(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    gather: bool = False,
    out: OutLike = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    inputs = x.detach(), weight.detach(), ctx.name, detached(residual)
    options = eps, weight_offset, keep_normed, *encode(quant), algorithm, gather
    results = ops.reduce_scatter_rmsnorm(*inputs, *options)
    return deliver_norm(results, quant, out, residual_out, keep_normed)
