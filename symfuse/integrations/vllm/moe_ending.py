"""A tensor-parallel MoE layer and the all-reduce and norm after it, as one op.

The op runs vLLM's layer without its last kernel, which sums each token's rows, and gives the rows
to `moe_all_reduce_rmsnorm`. They lie in vLLM's workspace, so no compiled graph may see them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from symfuse.fused.moe.ending import MoeAllReduceRmsNorm
from symfuse.integrations.inductor.rewrite import FUSED_OP, WITHOUT_TERM, with_term
from symfuse.integrations.ops import context
from symfuse.runtime import torch_private

LAYER_ARGUMENTS = (
    *("hidden_states", "router_logits", "shared_experts_input", "input_ids", "layer_name"),
    "hidden_dim_unpadded",
)
"""Of vLLM's ops `moe_forward` and `moe_forward_shared`."""

_library = torch.library.Library("symfuse_vllm", "FRAGMENT")


class Ending:
    """It defines the op `symfuse_vllm.moe_rmsnorm`, so a process has at most one.

    The op takes the layer's arguments, whether it has a shared expert, the routed scale, and then
    the arguments of `all_reduce_rmsnorm` without its `x`.
    """

    def __init__(self, experts: Any, most_rows: int, device: torch.device) -> None:
        """`experts` is the class whose `moe_sum` it takes over."""
        self.layers: set[int] = set()
        """The `id` of each layer's experts that it has ended."""
        self._usual = _in_order(most_rows, device)
        self._held: list[Tensor] | None = None
        _library.define(_schema())
        _library.impl("moe_rmsnorm", self._run, "CompositeExplicitAutograd")
        torch.library.register_fake("symfuse_vllm::moe_rmsnorm", _fake, lib=_library)
        experts.moe_sum = self._holding(experts.moe_sum)

    def _holding(self, moe_sum: Callable[..., None]) -> Callable[..., None]:
        def hold(experts: Any, rows: Tensor, *rest: Any, **named: Any) -> None:
            if self._held is None:
                moe_sum(experts, rows, *rest, **named)
            else:
                self._held.append(rows)
                self.layers.add(id(experts))

        return hold

    def _run(self, *arguments: Any) -> list[Tensor]:
        layer, (has_shared, scale, ctx, *norm) = _split(arguments)
        held: list[Tensor] = []
        self._held = held
        try:
            if has_shared:
                shared, routed = torch.ops.vllm.moe_forward_shared(*layer)
            else:
                shared, routed = None, torch.ops.vllm.moe_forward(*layer)
        finally:
            self._held = None
        options = FUSED_OP.decode(with_term(norm, routed))
        del options["x"]
        [y] = held or [routed.unsqueeze(1)]  # If vLLM has summed them, a token has one row.
        choices, y = y.shape[:2], y.flatten(0, 1)
        flat = self._usual if len(y) <= len(self._usual[0]) else _in_order(len(y), y.device)
        rows, weights = (it[: len(y)].view(choices) for it in flat)
        options |= {"y": y, "topk_rows": rows, "topk_weights": weights}
        options |= {"shared_output": shared, "routed_scale": scale}
        return context(ctx)._executor.run(MoeAllReduceRmsNorm, options, flat=True)


def _in_order(rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each choice's row and weight. vLLM's second GEMM has applied the router's."""
    like: Any = {"dtype": torch.float32, "device": device}
    return torch.arange(rows, dtype=torch.int32, device=device), torch.ones(rows, **like)


def _split(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    return arguments[: len(LAYER_ARGUMENTS)], arguments[len(LAYER_ARGUMENTS) :]


def _fake(*arguments: Any) -> list[Tensor]:
    (hidden_states, *_), (_, _, ctx, *norm) = _split(arguments)
    return torch.ops.symfuse.all_reduce_rmsnorm(ctx, *with_term(norm, hidden_states))


def _schema() -> str:
    from vllm.utils.torch_utils import LayerName

    layer = torch_private.schema(torch.ops.vllm.moe_forward_shared.default)
    if (names := tuple(argument.name for argument in layer.arguments)) != LAYER_ARGUMENTS:
        raise TypeError(f"its arguments are now {', '.join(names)}")
    theirs = str(layer).partition("(")[2].partition(")")[0]
    theirs = theirs.replace("PyObject", f"{LayerName.__module__}.LayerName")  # As it was declared.
    return f"moe_rmsnorm({theirs}, bool has_shared, float routed_scale, {WITHOUT_TERM}"
