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
        weight: `[N, K]` in `x`'s dtype. Ranks may differ in `N`.
        bias: This rank's, `[N]`.
        sizes: Each rank's rows. By default they are equal.
        x_scales: The fp32 scales of an fp8 `x`: one in all, for each row, or for each 128 elements.
        weight_scale: Those of an fp8 `weight`: one in all, for each row, or for each 128 x 128.
        out_dtype: For fp8, the dtype of the result and the bias. By default it is bf16.
        out: Where the result goes. It must not overlap an input.
        return_gathered: Return `(result, gathered x)`. For fp8 the latter is `(values, scales)`.
        algorithm: "overlapped" or "sequential".

    Returns:
        `[all rows, ..., N]`. It has a gradient, except with `out` or fp8.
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
        x: `[all rows, ..., K]`. Ranks may differ in `K`.
        weight: `[N, K]` in `x`'s dtype.
        bias: `[N]`, the same on all ranks. It counts once.
        sizes: Each rank's rows. By default they are those of `shard_range`.
        x_scales: For fp8. It, `weight_scale`, `out_dtype` and `out` are as in `all_gather_matmul`.
        norm_weight: Go on to add `residual` to this rank's rows, normalise and quantise them.
            The arguments after it are `reduce_scatter_rmsnorm`'s.
        algorithm: "overlapped" or "sequential".

    Returns:
        `[own rows, ..., N]`, or with `norm_weight` a `NormResult`. The former has a gradient,
        except with `out` or fp8.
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
        algorithm: "sequential", or "overlapped", which is meant for a decode batch. By default it
            is the faster one, by a tuning table or by a rule.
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
