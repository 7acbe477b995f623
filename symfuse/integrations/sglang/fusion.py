"""An all-reduce with the norm that follows it. Dynamo traces the hooks.

A scheduler imports this once it has its settings.
"""

from typing import Any

from sglang.srt.layers import layernorm
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.layers.flashinfer_comm_fusion import resolve_fusion_group, uses_cutedsl_ar_fusion
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from symfuse.api.context import Context
from symfuse.api.norms import all_reduce_rmsnorm
from symfuse.integrations.serving.calls import can_fuse
from symfuse.integrations.sglang.groups import GROUP
from symfuse.integrations.sglang.hooks import Hooks, Original
from symfuse.integrations.sglang.server import context_of

hooks, push_plane_hooks = Hooks(), Hooks()

_PUSH_PLANE = "layers.layer_boundary.fusions.custom_all_reduce_fusion.CustomAllReduceFusion"
_LEFT_TO_SGLANG = (
    layernorm._use_aiter  # Its norms never reach FlashInfer's seam.
    or get_exec().comm.enforce_disable_flashinfer_allreduce_fusion
    or get_exec().deterministic.enable_deterministic_inference
    or uses_cutedsl_ar_fusion()
)


def _fused_norm(
    ctx: Context, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor] | None:
    if not can_fuse(ctx, x, residual, weight):
        return None
    result = all_reduce_rmsnorm(x, weight, ctx, residual=residual, eps=eps)
    return result.values, result.residual


def _context(use_attn_tp_group: bool) -> Context | None:
    return context_of(resolve_fusion_group(use_attn_tp_group=use_attn_tp_group)[2])


def _fuses() -> bool:
    """SGLang's conditions on the layout hold. Those on FlashInfer, the GPU and the batch do not."""
    return (
        not (_LEFT_TO_SGLANG or is_dp_attention_enabled())
        and get_moe_a2a_backend().is_none()
        and _context(True) is not None
        and _context(False) is not None
    )


@hooks.around("layers.layer_boundary.residual.add_norm.flashinfer_ar_fusion_applies")
def _fusion_applies(original: Original, batch_size: int) -> bool:
    """Layers ask this before they leave their sum to the next norm."""
    return batch_size > 0 if _fuses() else original(batch_size)


@hooks.around("layers.flashinfer_comm_fusion.flashinfer_allreduce_residual_rmsnorm")
def _in_place_of_flashinfer(
    original: Original,
    input_tensor: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    use_attn_tp_group: bool = True,
    **hints: Any,
) -> Any:
    if (ctx := _context(use_attn_tp_group)) is not None:
        return _fused_norm(ctx, input_tensor, residual, weight, eps) or (None, None)
    return original(
        input_tensor, residual, weight, eps, use_attn_tp_group=use_attn_tp_group, **hints
    )


@hooks.around(f"{GROUP}.fused_allreduce_rmsnorm")
def _in_place_of_aiter(
    original: Original,
    self: Any,
    input_: Tensor,
    residual_inp_: Tensor,
    weight_: Tensor,
    eps: float,
) -> Any:
    ctx, arguments = context_of(self), (input_, residual_inp_, weight_, eps)
    return (ctx is not None and _fused_norm(ctx, *arguments)) or original(self, *arguments)


@push_plane_hooks.around(f"{_PUSH_PLANE}._all_reduce_add_norm")
@push_plane_hooks.around(f"{_PUSH_PLANE}._ffn_input_add_norm")
def _decline(original: Original, *args: Any, **kwargs: Any) -> Any:
    """MiniMax-M3 tries these kernels of SGLang's first, and the seams above if they decline."""
    return None if _fuses() else original(*args, **kwargs)
