"""Shared experts and expert parallelism."""

from typing import Any

from torch import Tensor

from symfuse.api.context import Context
from symfuse.api.run import run
from symfuse.fused.moe.combine import Combine
from symfuse.fused.moe.dispatch import Dispatch, DispatchResult
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.layer import Moe
from symfuse.fused.moe.routed import RoutedExperts
from symfuse.fused.moe.routing import DispatchHandle
from symfuse.fused.moe.shared import SharedExpert
from symfuse.fused.quant.formats import QuantLike
from symfuse.runtime.torch_private import never_compiled


@never_compiled
def shared_expert(
    x: Tensor,
    experts: Experts,
    ctx: Context,
    *,
    x_scales: Tensor | None = None,
    out: Tensor | None = None,
    gather: bool = False,
) -> Tensor:
    """Run replicated experts on this rank's share of the tokens, and add the result into `out`.

    Every rank calls it with the same `x` and the same experts, and computes the sum of all of them
    on its own `shard_range` of the rows. Without `gather` it adds just those rows, so that the
    all-reduce that ends the layer counts each row once. Nothing is sent then, and ranks that
    disagree are not caught.

    The sum over the experts and the old `out` are added in fp32, and rounded once. With `gather`,
    the sum is rounded before it is sent, and every rank adds the same bits.

    Args:
        x: `[tokens, hidden]` in bf16, fp16 or fp32. It may also be e4m3 or int8, as a fused norm
            leaves it. Such an `x` goes straight into the first GEMM if the weights have its dtype
            and there is no `w1_smooth`. MX, nvfp4 and UE8M0 inputs are refused: `dequantize` them.
        experts: The shared experts.
        ctx: The context.
        x_scales: The fp32 scales of a quantised `x`: `[tokens, 1]`, `[tokens, ceil(hidden / 128)]`
            or `[1]`. Scales that are not dense rows cost a copy.
        out: `[tokens, hidden]`, by default zeros. It has the dtype of a plain `x`, and may be `x`.
            It gains nothing from being on the heap.
        gather: Exchange the rows, so that every rank adds all of them. The call is then collective.

    Returns:
        `out`. For a quantised `x` and no `out`, it has the dtype of plain weights, or else bf16.
    """
    return run(
        SharedExpert,
        ctx,
        x=x,
        experts=experts,
        x_scales=x_scales,
        out=out,
        gather=gather,
        addend=out,
    )


@never_compiled
def routed_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    *,
    first_expert: int = 0,
    x_scales: Tensor | None = None,
    shared_output: Tensor | None = None,
    routed_scale: float = 1.0,
    finalize: bool = True,
) -> Any:
    """Compute this rank's term of a tensor-parallel MoE layer. It meets no peer.

    Every rank has all tokens, and either a slice of each expert's channels or some of the experts.
    The layer is the sum of the ranks' terms. A term is `routed_scale * routed + shared_output`,
    summed in fp32 in the order of each token's choices, and rounded once. The largest temporary has
    `tokens * top_k` rows.

    Args:
        x: `[tokens, hidden]`, as for `shared_expert`.
        topk_ids: `[tokens, top_k]`, int32 or int64, with `top_k` up to 64. An id that is not among
            `experts` adds nothing.
        topk_weights: `[tokens, top_k]` in bf16, fp16 or fp32. They multiply the experts' outputs.
        experts: This rank's experts.
        first_expert: The id of the first of `experts`.
        x_scales: The scales of a quantised `x`, as for `shared_expert`.
        shared_output: `[tokens, hidden]`, this rank's term of the shared expert's result.
        routed_scale: A factor on the weighted sum.
        finalize: If False, stop before the weighted sum, and leave it to `moe_all_reduce_rmsnorm`.
            Give `shared_output` and `routed_scale` to that function then.

    Returns:
        The term, `[tokens, hidden]`. With `finalize=False`, the pair `(y, topk_rows)` that
        `moe_all_reduce_rmsnorm` takes.
    """
    return run(
        RoutedExperts,
        None,
        x=x,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        experts=experts,
        first_expert=first_expert,
        x_scales=x_scales,
        shared_output=shared_output,
        routed_scale=routed_scale,
        finalize=finalize,
    )


@never_compiled
def dispatch(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    ctx: Context,
    *,
    num_experts: int,
    max_tokens: int,
    quant: QuantLike | None = None,
    layout: str = "padded",
    x_scales: Tensor | None = None,
) -> DispatchResult:
    """Send this rank's tokens to their experts, and receive those of this rank's experts.

    Collective. It is the first half of `moe`, for experts that you run yourself, and `combine` is
    the second. Counts and routes stay on the device. The result comes from PyTorch's allocator and
    is sized for the worst routing, but only the rows in use are touched.

    Args:
        x: `[tokens, hidden]` in bf16, fp16 or fp32, or in e4m3 with `x_scales`. Ranks may differ in
            `tokens`, and a rank with none still makes the call.
        topk_ids: `[tokens, top_k]`, as for `moe`.
        topk_weights: `[tokens, top_k]`, which `combine` applies.
        ctx: The context.
        num_experts: The experts of all ranks together, up to 65536. Each rank holds an equal,
            contiguous range of them.
        max_tokens: The most tokens that a rank may bring, the same on all ranks.
        quant: `"fp8_per_token"` or `"fp8_per_group"`, to send and return the tokens in that format.
            For DeepGEMM on Blackwell, pass `Quant("fp8_per_group", ue8m0=True)` with the packed
            layout. It also describes `x_scales`, if those are given.
        layout: `"padded"` gives each expert room for every token. `"packed"` is DeepGEMM's
            contiguous layout, which it takes without a copy.
        x_scales: The scales of an e4m3 `x`: fp32 `[tokens, 1]` or `[tokens, ceil(hidden / 128)]`.
            Both travel as they are.

    Returns:
        This rank's tokens by expert, with their scales and counts, and the handle for `combine`.

    Raises:
        ValueError: `x` has more than `max_tokens` tokens, or the ranks cannot share `num_experts`
            equally.
        HeapExhaustedError: The workspace cannot hold one token from every rank. See
            `moe_heap_size`.
        SymfuseError: An id is below -1, or is `num_experts` or more. The kernel finds it, and the
            context fails on all ranks.
    """
    return run(
        Dispatch,
        ctx,
        x=x,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        num_experts=num_experts,
        max_tokens=max_tokens,
        quant=quant,
        layout=layout,
        x_scales=x_scales,
    )


@never_compiled
def combine(
    y: Tensor,
    handle: DispatchHandle,
    ctx: Context,
    *,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Send the experts' results back, and take each token's weighted sum. Collective.

    A rank sums its own experts' rows before it sends them. So a sum rounds twice to `y.dtype`, with
    fp32 in between:

    ```text
    part[r] = round(sum of weight * row, over the token's choices on rank r, in their order)
    result  = round(scale * (sum of part[r], in rank order) + residual)
    ```

    For the same rows, a token's bits depend on which experts share a rank, but neither on timing
    nor on the other tokens.

    Args:
        y: The experts' results in bf16, fp16 or fp32, with a row in the place of each row of the
            dispatched tokens. Their `width` need not be that of the tokens. Only the counted rows
            are read.
        handle: The handle that `dispatch` returned. All ranks must pass that of the same dispatch.
        ctx: The context of that dispatch.
        scale: A factor on the weighted sum.
        residual: `[tokens, width]`, which is added to it.
        out: A tensor for the result. `out=residual` works in place.

    Returns:
        `[tokens, width]`, for this rank's own tokens.
    """
    return run(Combine, ctx, y=y, handle=handle, scale=scale, residual=residual, out=out)


@never_compiled
def moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    ctx: Context,
    *,
    max_tokens: int,
    shared: Experts | None = None,
    routed_scale: float = 1.0,
    quant: QuantLike | None = None,
) -> Tensor:
    """Run a whole expert-parallel MoE layer on this rank's tokens. Collective.

    It sends the tokens to their experts, runs those, and brings the results back. Sums round as in
    `combine`, except that a single rank leaves out the first rounding.

    Counts and routes stay on the device, so a CUDA graph replays with whatever is in `topk_ids`
    then. To replay with fewer tokens than were captured, give the spare ones the id -1.

    Temporaries come from PyTorch's allocator, and are sized for the worst routing. The largest has
    `world_size * max_tokens * min(top_k, experts.count)` rows, or on one rank `tokens * top_k`.

    Args:
        x: `[tokens, hidden]` in bf16, fp16 or fp32. Ranks may differ in `tokens`, and a rank with
            none still makes the call.
        topk_ids: `[tokens, top_k]`, int32 or int64, with `top_k` up to 64. -1 is no expert. An id
            may repeat: the expert runs once, and each of its weights counts.
        topk_weights: `[tokens, top_k]` in bf16, fp16 or fp32. They multiply the experts' outputs.
        experts: This rank's `E` experts, which have the ids from `rank * E` on. Their number,
            activation and dtype are the same on all ranks.
        ctx: The context.
        max_tokens: The most tokens that a rank may bring, the same on all ranks. No token within it
            is dropped. It sets the temporaries and the GEMMs' tiles, so give decode steps a smaller
            one than prefills.
        shared: Experts that every token passes through, the same on all ranks. They run on a second
            stream while the tokens travel.
        routed_scale: A factor on the routed experts' sum.
        quant: `"fp8_per_token"` or `"fp8_per_group"`: tokens go to the routed experts in that
            format. Results come back in `x.dtype`.

    Returns:
        `routed_scale * routed + shared`, in the shape and dtype of `x`.

    Raises:
        ValueError: `x` has more than `max_tokens` tokens.
        HeapExhaustedError: The workspace cannot hold one token from every rank. See
            `moe_heap_size`.
        SymfuseError: An id is neither -1 nor an expert's. The kernel finds it, and the context
            fails on all ranks.
    """
    return run(
        Moe,
        ctx,
        x=x,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        experts=experts,
        max_tokens=max_tokens,
        shared=shared,
        routed_scale=routed_scale,
        quant=quant,
    )
