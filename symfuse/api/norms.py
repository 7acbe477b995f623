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

    Collective. Leading dimensions are flattened into rows, which `shard_range` divides among the
    ranks. It rounds where unfused code does, to nearest even in `x.dtype`, with fp32 in between:

    ```text
    s = round(sum over ranks of x)
    h = round(s + residual)                                             # .residual
    y = round(h * rsqrt(mean(h * h) + eps) * (weight + weight_offset))  # .normed
    values, scales = quantize(y, quant)                                 # y itself without quant
    ```

    Args:
        x: `[..., hidden]`, this rank's term of the sum, in bf16, fp16 or fp32. `hidden` is at most
            32768.
        weight: `[hidden]`, in any of those dtypes.
        ctx: The context.
        residual: `[own rows, hidden]`, in the dtype of `x` or in fp32. With fp32, `h` stays in fp32
            too.
        eps: It is added to the mean square.
        quant: Any format of `quantize`. By default the result is not quantised.
        gather: Give every rank all rows of the values and the scales, as an all-gather would.
        out: A tensor for the values, or with `quant` a pair `(values, scales)`. If all of it is on
            the heap, a gather writes straight into the peers' `out`.
        residual_out: A tensor for the new residual. `residual_out=residual` works in place.
        weight_offset: It is added to the weight. Gemma's norm has 1.
        keep_normed: Also return the rows before quantisation.
        algorithm: `"packets"`, `"direct"` or `"streamed"`. By default symfuse chooses.

    Returns:
        The result, whose `residual` is `[own rows, hidden]`. Its other fields have this rank's rows
        too, or with `gather` all rows, in the shape of `x`.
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
    """Sum `x` over the ranks, add `residual`, then normalise and quantise every row. Collective.

    Each row gets the bits that `reduce_scatter_rmsnorm` gives it. The formula is there.

    Args:
        x: `[..., hidden]`, this rank's term of the sum, in bf16, fp16 or fp32. `hidden` is at most
            32768.
        weight: `[hidden]`, in any of those dtypes.
        ctx: The context.
        residual: The same on all ranks, in the shape of `x`, and in its dtype or in fp32.
        eps: It is added to the mean square.
        quant: Any format of `quantize`. By default the result is not quantised.
        out: A tensor for the values, or with `quant` a pair `(values, scales)`.
        residual_out: A tensor for the new residual. `residual_out=residual` works in place.
        weight_offset: It is added to the weight. Gemma's norm has 1.
        keep_normed: Also return the rows before quantisation.
        algorithm: `"packets"`, `"relayed"`, `"one_shot"`, `"direct"` or `"streamed"`. By default
            symfuse chooses.

    Returns:
        The result, with all rows on every rank, in the shape of `x`.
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
    """End a tensor-parallel MoE layer: its weighted sum, and then `all_reduce_rmsnorm`.

    Collective. This rank's term is summed in fp32, in the order of each token's choices:

    ```text
    x = round(routed_scale * sum(topk_weights * y[topk_rows]) + shared_output)
    ```

    From there on the bits are those of `all_reduce_rmsnorm`, whose arguments from `residual` to
    `keep_normed` it has. At decode sizes all of it is one kernel. Where the rows do not fit that
    kernel, the weighted sum has a launch of its own.

    Args:
        y: `[rows, hidden]`, the unweighted results of this rank's experts, in any order. They come
            from `routed_experts(finalize=False)` or from your own GEMMs. Ranks may differ in
            `rows`.
        topk_rows: `[tokens, top_k]`, int32 or int64: each choice's row of `y`, or -1 if it has none
            on this rank.
        topk_weights: `[tokens, top_k]`, the router's weights.
        weight: `[hidden]`, the norm's weight.
        ctx: The context.
        shared_output: `[tokens, hidden]`, this rank's term of the shared expert's result. If that
            expert is replicated, give it on one rank only.
        routed_scale: A factor on the weighted sum.
        algorithm: `"packets"`, `"relayed"`, `"one_shot"` or `"streamed"`. By default symfuse
            chooses.

    Returns:
        The result, with `[tokens, hidden]` on every rank.

    Raises:
        SymfuseError: `topk_rows` has a value that is neither -1 nor a row of `y`. The kernel finds
            it, and the context fails on all ranks.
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
