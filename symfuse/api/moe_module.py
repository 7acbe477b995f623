"""The expert-parallel layer as an `nn.Module`, and its construction from Transformers' blocks."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from symfuse.api.context import Context
from symfuse.api.experts import moe
from symfuse.api.weights import quantize_experts
from symfuse.fused.moe.experts import Experts
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import FLOATS
from symfuse.runtime.calls import check_tensor

Router = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

# Each block, and the name of its router. Others look alike, yet gate their shared expert or have
# biases, so one that is not listed is refused rather than guessed at.
_BLOCKS = {
    "DeepseekV3MoE": "gate",
    "GraniteMoeMoE": "router",
    "MixtralSparseMoeBlock": "gate",
    "Qwen3MoeSparseMoeBlock": "gate",
}
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
}


class MoE(nn.Module):
    """`moe` behind a router, for inference. Calling it is collective.

    `router(x [tokens, hidden])` returns `(topk_ids, topk_weights)`. The other arguments are
    `moe`'s. The experts are not parameters: `to` and `state_dict` leave them out.
    """

    def __init__(
        self,
        router: Router,
        experts: Experts,
        ctx: Context,
        *,
        max_tokens: int,
        shared: Experts | None = None,
        routed_scale: float = 1.0,
        quant: QuantLike | None = None,
    ) -> None:
        super().__init__()
        self.router, self.experts, self.shared, self.ctx = router, experts, shared, ctx
        self.max_tokens, self.routed_scale, self.quant = max_tokens, routed_scale, quant

    @classmethod
    def from_transformers(
        cls,
        block: nn.Module,
        ctx: Context,
        *,
        max_tokens: int,
        quant: QuantLike | None = None,
        weight_quant: str | None = None,
    ) -> "MoE":
        """A replacement for `block`, with copies of its router and of this rank's experts.

        `weight_quant` is a format of `quantize_experts`, for the routed and the shared experts.
        """
        if (name := type(block).__name__) not in _BLOCKS:
            raise TypeError(f"block must be Transformers' {' or '.join(_BLOCKS)}, got {name}")
        routed: Any = getattr(block, "experts", None)
        if not hasattr(routed, "gate_up_proj") or hasattr(block, "route_tokens_to_experts"):
            raise TypeError(f"this {name} is from an older Transformers: install 5.17 or later")
        each, left = divmod(len(routed.down_proj), ctx.world_size)
        if left:
            raise ValueError(
                f"{ctx.world_size} ranks cannot share {len(routed.down_proj)} experts equally"
            )
        own = slice(ctx.rank * each, (ctx.rank + 1) * each)
        w1, w2 = routed.gate_up_proj[own], routed.down_proj[own]
        experts, shared = _copy_experts(w1, w2, routed.act_fn, ctx.device, weight_quant), None
        mlp: Any = getattr(block, "shared_experts", None)
        if mlp is not None and mlp.down_proj.weight.numel():
            w1, w2 = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight
            shared = _copy_experts(w1[None], w2[None], mlp.act_fn, ctx.device, weight_quant)
        router = _TransformersRouter(copy.deepcopy(getattr(block, _BLOCKS[name])).to(ctx.device))
        return cls(router, experts, ctx, max_tokens=max_tokens, shared=shared, quant=quant)

    @torch.no_grad()
    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """`[..., hidden]`: this rank's tokens, which may be none."""
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        topk_ids, topk_weights = self.router(x)
        return moe(
            *(x, topk_ids, topk_weights, self.experts, self.ctx),
            max_tokens=self.max_tokens,
            shared=self.shared,
            routed_scale=self.routed_scale,
            quant=self.quant,
        ).view(hidden_states.shape)

    def extra_repr(self) -> str:
        return f"experts={self.experts}, shared={self.shared}, max_tokens={self.max_tokens}"


class _TransformersRouter(nn.Module):
    """Its weights already include the model's routed scale."""

    def __init__(self, gate: nn.Module) -> None:
        super().__init__()
        self.gate = gate

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        first, weights, last = self.gate(x)
        # Releases differ in which end has the logits.
        return last if first.is_floating_point() else first, weights


def _copy_experts(
    w1: torch.Tensor, w2: torch.Tensor, act_fn: object, device: torch.device, quant: str | None
) -> Experts:
    if (activation := _ACTIVATIONS.get(type(act_fn).__name__)) is None:
        raise ValueError(f"the block's activation is {act_fn}, which is neither SiLU nor GELU")
    check_tensor("the block's weight", w1, None, dtypes=FLOATS)
    # A view would keep every rank's experts alive.
    w1, w2 = (weight.detach().to(device, copy=True) for weight in (w1, w2))
    if quant is None:
        return Experts(w1, w2, activation=activation)
    (w1, w1_scale), (w2, w2_scale) = quantize_experts(w1, quant), quantize_experts(w2, quant)
    return Experts(w1, w2, w1_scale=w1_scale, w2_scale=w2_scale, activation=activation)
