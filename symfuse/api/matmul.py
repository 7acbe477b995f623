"""The GEMMs around a sequence-parallel block, and at the end of a tensor-parallel one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse.api.context import Context
from symfuse.api.run import run
from symfuse.fused.matmul.all_reduce import MatmulAllReduce
from symfuse.fused.matmul.gather import AllGatherMatmul
from symfuse.fused.matmul.scatter import MatmulReduceScatter
from symfuse.fused.planes import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.runtime.torch_private import never_compiled


@never_compiled
def all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    bias: Tensor | None = None,
    sizes: Sequence[int] | None = None,
    x_scales: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    return_gathered: bool = False,
    algorithm: str | None = None,
) -> Any:
    """`all_gather(x, ctx, sizes=sizes) @ weight.T + bias`: a column-parallel linear layer.

    Args:
        x: `[own rows, ..., K]`.
        weight: `[N, K]` in `x`'s dtype, with `bias` `[N]`. Ranks may differ in `N`.
        x_scales, weight_scale: for fp8, whose result is bf16 unless `out_dtype` names another.
        return_gathered: return `(result, gathered x)`. For fp8 the latter is `(values, scales)`.
        algorithm: "overlapped" or "sequential".
    """
    return run(
        AllGatherMatmul,
        ctx,
        x=x,
        weight=weight,
        bias=bias,
        sizes=sizes,
        x_scales=x_scales,
        weight_scale=weight_scale,
        out_dtype=out_dtype,
        out=out,
        return_gathered=return_gathered,
        algorithm=algorithm,
    )


@never_compiled
def matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    bias: Tensor | None = None,
    sizes: Sequence[int] | None = None,
    x_scales: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: OutLike = None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> Any:
    """`reduce_scatter(x @ weight.T, ctx, sizes=sizes) + bias`: a row-parallel linear layer.

    Args:
        x: `[rows, ..., K]`. Ranks may differ in `K`.
        weight: `[N, K]` in `x`'s dtype. `bias` is `[N]`, the same on all ranks, and counts once.
        x_scales, weight_scale: for fp8, whose result is bf16 unless `out_dtype` names another.
        norm_weight: go on to add `residual` to this rank's rows, normalise and quantise them, and
            return a `NormResult`. The arguments after it are `reduce_scatter_rmsnorm`'s.
        algorithm: "overlapped" or "sequential".
    """
    return run(
        MatmulReduceScatter,
        ctx,
        x=x,
        weight=weight,
        bias=bias,
        sizes=sizes,
        x_scales=x_scales,
        weight_scale=weight_scale,
        out_dtype=out_dtype,
        out=out,
        norm_weight=norm_weight,
        residual=residual,
        eps=eps,
        quant=quant,
        residual_out=residual_out,
        weight_offset=weight_offset,
        keep_normed=keep_normed,
        algorithm=algorithm,
    )


@never_compiled
def matmul_all_reduce(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    bias: Tensor | None = None,
    x_scales: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: OutLike = None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> Any:
    """`all_reduce(x @ weight.T, ctx) + bias`: a row-parallel layer that gives every rank all rows.

    The arguments are `matmul_reduce_scatter`'s, and `residual` has all rows too.

    Args:
        algorithm: "sequential", the default, or "overlapped", which is meant for a decode batch.
    """
    return run(
        MatmulAllReduce,
        ctx,
        x=x,
        weight=weight,
        bias=bias,
        x_scales=x_scales,
        weight_scale=weight_scale,
        out_dtype=out_dtype,
        out=out,
        norm_weight=norm_weight,
        residual=residual,
        eps=eps,
        quant=quant,
        residual_out=residual_out,
        weight_offset=weight_offset,
        keep_normed=keep_normed,
        algorithm=algorithm,
    )
