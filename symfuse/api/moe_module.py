"""The expert-parallel layer as an `nn.Module`, and its construction from Transformers' blocks."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from symfuse.api.adapters import has_adapter, refuse_adapters
from symfuse.api.collectives import all_reduce
from symfuse.api.context import Context
from symfuse.api.experts import moe
from symfuse.fused.moe.experts import Experts
from symfuse.fused.quant.formats import QuantLike
from symfuse.runtime.errors import SymfuseError
from symfuse.runtime.sizes import next_power_of_2
from symfuse.runtime.torch_private import has_forward_hooks

Router = Callable[[Tensor], tuple[Tensor, Tensor]]

_WHOLE = {
    "DeepseekV3MoE": "gate",
    "GraniteMoeMoE": "router",
    "MixtralSparseMoeBlock": "gate",
    "Qwen3MoeSparseMoeBlock": "gate",
}
"""Blocks that are just a router, experts and a shared MLP, with the name of the router."""


class MoE(nn.Module):
    """A router and `moe` as an `nn.Module`, for inference. Calling it is collective.

    The experts are not parameters, so `to` and `state_dict` leave them out. The arguments that are
    not described here are those of `moe`.

    Args:
        router: A function from `x [tokens, hidden]` to `(topk_ids, topk_weights)`.
        max_tokens: As for `moe`. Without it, the ranks agree on the longest batch in each call.
            That costs an all-reduce and a wait for the device, and a graph cannot capture it.
    """

    def __init__(
        self,
        router: Router,
        experts: Experts,
        ctx: Context,
        *,
        max_tokens: int | None = None,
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
        max_tokens: int | None = None,
        quant: QuantLike | None = None,
        weight_quant: str | None = None,
    ) -> "MoE":
        """Make an expert-parallel replacement for a sparse MoE block of Transformers.

        It copies this rank's experts and all else in the block to `ctx.device`, and keeps no
        reference to the block. The result takes and returns what the block does.

        - `DeepseekV3MoE`, `GraniteMoeMoE`, `MixtralSparseMoeBlock` and `Qwen3MoeSparseMoeBlock`
          become one `moe` behind their router. Their shared expert runs while the tokens travel,
          and `weight_quant` covers it.
        - Any other block keeps its own code, with `moe` in the place of its experts. Its router,
          shared experts, gates and norms stay as they are, in the attribute `block`.
        - If a layer holds its experts itself, as Gemma 4's do, pass `layer.experts` and put the
          result in its place.
        - In Llama 4, which weights an expert's input, and in Ergo and Muse Spark, which normalise
          its output, a token travels once for each of its experts.

        Args:
            block: A block of Transformers 5.17 or later, with plain weights, on any device.
            ctx: The context.
            max_tokens: As for the constructor.
            quant: As for `moe`.
            weight_quant: A format of `quantize_experts`, for the copied weights.

        Raises:
            TypeError: The experts are no stack of MLPs that drops no token, as in Doge, JetMoE,
                NLLB-MoE, Switch Transformers and ViTPose. Or they have a forward hook or a LoRA
                adapter, which must be merged first. One on a router or a shared expert is applied.
            ValueError: The ranks cannot share the experts equally, or none of symfuse's activations
                gives the values of the block's own.
        """
        from symfuse.api.transformers_experts import is_stack, read_mlp, read_stack

        name = type(block).__name__
        routed: Any = block if is_stack(block) else getattr(block, "experts", None)
        refuse_adapters("the block's module of experts", routed)
        if not is_stack(routed):
            raise TypeError(
                "block must be a sparse MoE block of Transformers 5.17 or later whose experts are "
                f"one stack of weights, such as DeepseekV3MoE, got {name}"
            )
        stack = read_stack(routed)
        each, left = divmod(len(stack.down), ctx.world_size)
        if left:
            raise ValueError(
                f"{ctx.world_size} ranks cannot share {len(stack.down)} experts equally: "
                "use a number of ranks that divides them"
            )
        experts = stack.copy(
            slice(ctx.rank * each, (ctx.rank + 1) * each), ctx.device, weight_quant
        )
        options: dict[str, Any] = {"max_tokens": max_tokens, "quant": quant}

        mlp = getattr(block, "shared_experts", None)
        is_whole = name in _WHOLE and not has_adapter(block) and not has_forward_hooks(block)
        if is_whole and (mlp is None or (plain := read_mlp(mlp))):
            if mlp is not None and plain and plain.down.numel():
                options["shared"] = plain.copy(slice(None), ctx.device, weight_quant)
            router = copy.deepcopy(getattr(block, _WHOLE[name])).to(ctx.device)
            return cls(_TransformersRouter(router), experts, ctx, **options)
        if cls is not MoE:
            raise TypeError(
                f"this {name} needs its own code around the experts, which would pass by "
                f"{cls.__name__}'s: call MoE.from_transformers, and wrap the result"
            )
        return _Block(block, routed, experts, ctx, **options)

    @torch.no_grad()
    def forward(self, hidden_states: Tensor) -> Tensor:
        """Run the layer on this rank's tokens `[..., hidden]`, which may be none."""
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        return self._run(x, *self.router(x)).view(hidden_states.shape)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, rows_per_token: int = 1) -> Tensor:
        return moe(
            *(x, ids, weights, self.experts, self.ctx),
            max_tokens=self._most(len(x))
            if self.max_tokens is None
            else rows_per_token * self.max_tokens,
            shared=self.shared,
            routed_scale=self.routed_scale,
            quant=self.quant,
        )

    def _most(self, rows: int) -> int:
        """Of any rank, rounded up so that few plans serve all batches."""
        if self.ctx.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise SymfuseError("a graph cannot capture a MoE without max_tokens: give it one")
        own = torch.tensor([rows], device=self.ctx.device)
        most = int(all_reduce(own, self.ctx, op="max"))
        self.ctx.raise_if_failed()  # An integer cannot be NaN.
        return next_power_of_2(max(most, 1))

    def extra_repr(self) -> str:
        return f"experts={self.experts}, shared={self.shared}, max_tokens={self.max_tokens}"


class _TransformersRouter(nn.Module):
    """Its weights already include the model's routed scale."""

    def __init__(self, gate: nn.Module) -> None:
        super().__init__()
        self.gate = gate

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, weights, last = self.gate(x)
        # Releases differ in which end has the logits.
        return last if first.is_floating_point() else first, weights


class _Block(MoE):
    """A copy of a block, whose own code runs around experts that are spread over the ranks."""

    def __init__(
        self, block: Any, routed: Any, experts: Experts, ctx: Context, **options: Any
    ) -> None:
        super().__init__(_routed_by_the_block, experts, ctx, **options)
        spread = _Spread(self._run, routed, experts.count * ctx.world_size)
        self.block = copy.deepcopy(block, {id(routed): spread}).to(ctx.device).eval()
        self._is_llama4 = type(block).__name__ == "Llama4TextMoe"

    @torch.no_grad()
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """As the block's own, which may take more and return more."""
        if self._is_llama4:
            return self._llama4(hidden_states.reshape(-1, hidden_states.shape[-1]))
        if hidden_states.dim() != 2 or args or kwargs:
            return self.block(hidden_states, *args, **kwargs)
        result = self.block(hidden_states[None])  # Most insist on a batch.
        return result.view(hidden_states.shape) if isinstance(result, Tensor) else result

    def _llama4(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its own code sends every token to every expert, scaled by a weight that is mostly 0."""
        scores, logits = self.block.router(x)
        ids = logits.topk(self.block.top_k, dim=1).indices
        rows = self.block.experts.each_choice(x[:, None] * scores.gather(1, ids)[..., None], ids)
        return self.block.shared_expert(x) + rows.sum(1), logits


def _routed_by_the_block(x: Tensor) -> NoReturn:
    raise TypeError("this block calls its router itself: it is among the modules of `block`")


class _Spread(nn.Module):
    """It stands in for a block's module of experts."""

    def __init__(self, run: Callable[..., Tensor], routed: Any, count: int) -> None:
        super().__init__()
        self._run, self.num_experts = run, count
        self.post_expert_norm = copy.deepcopy(getattr(routed, "post_expert_norm", None))
        self._normalise = getattr(type(routed), "_apply_post_expert_norm", None)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        ids = top_k_index.masked_fill(top_k_index == self.num_experts, -1)  # Its "no expert".
        if self.post_expert_norm is None or self._normalise is None:
            return self._run(x, ids, top_k_weights).view(hidden_states.shape)
        rows = self.each_choice(x[:, None].expand(*ids.shape, x.shape[1]), ids)
        normed = self._normalise(self, rows.flatten(0, 1), ids.flatten()).view(rows.shape)
        return (normed * top_k_weights[..., None]).sum(1).to(x.dtype).view(hidden_states.shape)

    def each_choice(self, rows: Tensor, ids: Tensor) -> Tensor:
        """`[tokens, top_k, hidden]`: each row through its one expert, unweighted."""
        flat = ids.reshape(-1, 1)
        ones = torch.ones_like(flat, dtype=torch.float32)
        return self._run(rows.flatten(0, 1), flat, ones, ids.shape[1]).view(rows.shape)
