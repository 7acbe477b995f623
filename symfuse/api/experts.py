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
    """Add the sum of all `experts` on this rank's `shard_range` of `x` into those rows of `out`.

    `x [M, D]` is the same on all ranks, and `out [M, D]` is zeros if absent. A sum of `out` over
    the ranks then counts each row once. With `gather`, every rank adds all rows instead.
    `x_scales` are for an `x` that is already e4m3 or int8, as the fused norm leaves it.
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
    """This rank's term of `routed_scale * routed + shared_output`, to be summed over the ranks.

    It meets no peer. Every rank has all tokens, and either a slice of each expert or some of them.

    Args:
        x: `[tokens, hidden]`. `x_scales` are for one that is already e4m3 or int8.
        topk_ids, topk_weights: `[tokens, top_k]`. An id that is not among `experts` adds nothing.
        first_expert: the id of the first of `experts`.
        finalize: if False, stop before the weighted sum, and return the `(y, topk_rows)` that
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
    """Send this rank's tokens to their experts, and receive the tokens of this rank's experts.

    Args:
        x: `[tokens, hidden]`, with 0 to `max_tokens` tokens. Ranks may differ in that number.
        topk_ids: `[tokens, top_k]`. -1 is no expert, and an id may repeat.
        topk_weights: `[tokens, top_k]`, which `combine` applies.
        num_experts: over all ranks. Each holds an equal, contiguous range.
        quant: "fp8_per_token" or "fp8_per_group", to send and return the tokens in that format.
        layout: "padded" gives each expert room for every token. "packed" is DeepGEMM's
            contiguous layout, whose `m_indices` are the result's `expert_ids`.
        x_scales: for an `x` that is in such a format already.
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
    """For each of this rank's tokens, `scale * sum(weight * its row of y) + residual`.

    `y` has a row in the place of each row of the dispatched tokens, of any length.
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
    """`routed_scale * routed + shared` for this rank's tokens `x [0..max_tokens, hidden]`.

    Args:
        topk_ids, topk_weights: `[tokens, top_k]`. -1 is no expert, and an id may repeat.
        experts: this rank's `E`, which have the ids from `rank * E` on.
        shared: the same on all ranks. Every token passes through all of them.
        quant: "fp8_per_token" or "fp8_per_group", for the tokens on their way to `experts`.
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
