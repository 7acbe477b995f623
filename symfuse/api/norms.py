"""The fused norms."""

from torch import Tensor

from symfuse.api.context import Context
from symfuse.api.run import run
from symfuse.fused.moe.ending import MoeAllReduceRmsNorm
from symfuse.fused.norm.all_reduce import AllReduceRmsNorm
from symfuse.fused.norm.reduce_scatter import ReduceScatterRmsNorm
from symfuse.fused.norm.request import NormResult
from symfuse.fused.planes import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.runtime.torch_private import never_compiled


@never_compiled
def reduce_scatter_rmsnorm(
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
    """Sum `x` over the ranks, add `residual`, then normalise and quantise this rank's rows.

    Leading dimensions are flattened into rows, which `shard_range` divides among the ranks.

    Args:
        x: `[..., hidden]`, this rank's term of the sum.
        weight: `[hidden]`. The norm multiplies by `weight + weight_offset`; Gemma's offset is 1.
        residual: `[own rows, hidden]`. Pass it as `residual_out` too, to update it in place.
        gather: return all rows of the values and scales, rather than this rank's.
        out: a tensor, or `(values, scales)` with `quant`. Heap tensors spare the gather a copy.
        keep_normed: also return the rows before quantisation.
    """
    return run(
        ReduceScatterRmsNorm,
        ctx,
        x=x,
        weight=weight,
        residual=residual,
        eps=eps,
        quant=quant,
        gather=gather,
        out=out,
        residual_out=residual_out,
        weight_offset=weight_offset,
        keep_normed=keep_normed,
        algorithm=algorithm,
    )


@never_compiled
def all_reduce_rmsnorm(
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
    """Sum `x` over the ranks, add `residual`, then normalise and quantise every row.

    `residual` has `x`'s shape and is the same on all ranks. The other arguments are those of
    `reduce_scatter_rmsnorm`, and so are the bits of each row.
    """
    return run(
        AllReduceRmsNorm,
        ctx,
        x=x,
        weight=weight,
        residual=residual,
        eps=eps,
        quant=quant,
        out=out,
        residual_out=residual_out,
        weight_offset=weight_offset,
        keep_normed=keep_normed,
        algorithm=algorithm,
    )


@never_compiled
def moe_all_reduce_rmsnorm(
    y: Tensor,
    topk_rows: Tensor,
    topk_weights: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    shared_output: Tensor | None = None,
    routed_scale: float = 1.0,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    out: OutLike = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    """`all_reduce_rmsnorm` of `routed_scale * sum(topk_weights * y[topk_rows]) + shared_output`.

    It ends a tensor-parallel MoE layer, in one kernel at decode sizes.

    Args:
        y: `[rows, hidden]`, the unweighted results of this rank's experts, in any order.
        topk_rows: `[tokens, top_k]`: each choice's row of `y`, or -1 if it has none on this rank.
        shared_output: `[tokens, hidden]`, this rank's term of the shared expert's result.
    """
    return run(
        MoeAllReduceRmsNorm,
        ctx,
        y=y,
        topk_rows=topk_rows,
        topk_weights=topk_weights,
        weight=weight,
        shared_output=shared_output,
        routed_scale=routed_scale,
        residual=residual,
        eps=eps,
        quant=quant,
        out=out,
        residual_out=residual_out,
        weight_offset=weight_offset,
        keep_normed=keep_normed,
        algorithm=algorithm,
    )
