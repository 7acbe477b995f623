"""The whole expert-parallel layer: dispatch beside the shared experts, the routed ones, combine."""

from functools import partial

import torch

from symfuse.fused.moe.combine import check_scale, launch_combine
from symfuse.fused.moe.dispatch import Dispatch
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.mlp import check_experts, run_routed, run_shared
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.spanning import may_span


def check_fit(name: str, experts: Experts, x: torch.Tensor) -> None:
    check_experts(name, experts, x.device, x.dtype)
    if experts.hidden != x.shape[-1]:
        raise ValueError(f"{name} takes rows of {experts.hidden}, but x has shape {list(x.shape)}")


@may_span
def moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    experts: Experts,
    ctx: Context,
    *,
    max_tokens: int,
    shared: Experts | None = None,
    routed_scale: float = 1.0,
    quant: QuantLike | None = None,
) -> torch.Tensor:
    """`routed_scale * routed + shared` for this rank's tokens `x [0..max_tokens, hidden]`.

    Args:
        topk_ids, topk_weights: `[tokens, top_k]`. -1 is no expert, and an id may repeat.
        experts: this rank's `E`, which have the ids from `rank * E` on.
        shared: the same on all ranks. Every token passes through all of them.
        quant: "fp8_per_token" or "fp8_per_group", for the tokens on their way to `experts`.
    """
    with start_call(ctx, "moe") as call:
        check_rows("x", x, ctx.device)
        check_fit("experts", experts, x)
        if shared is not None:
            check_fit("shared", shared, x)
        scale, total = check_scale("routed_scale", routed_scale), ctx.world_size * experts.count
        sending = Dispatch(call, ctx, x, topk_ids, topk_weights, total, max_tokens, quant)
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)

        meanwhile = (
            None if shared is None else partial(run_shared, x, shared, out, accumulate=False)
        )
        tokens, scales, counts, handle = sending.launch(meanwhile=meanwhile, poison=False)
        y = run_routed(tokens, counts, experts, token_scales=scales, dtype=x.dtype)
        launch_combine(call, y, handle, scale, None if shared is None else out, out)
        return out
