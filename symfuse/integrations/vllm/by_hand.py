"""All-reduce + norm for the models that vLLM does not compile, and which call it by hand.

Each function has the name, the parameters and the results of the one in vLLM that it replaces.
"""

from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker import ubatching

from symfuse.api.context import Context
from symfuse.api.norms import all_reduce_rmsnorm
from symfuse.fused.quant.formats import Quant, is_supported
from symfuse.integrations.serving.calls import can_fuse

# A model that asks `_can_use_flashinfer` keeps a residual of zeros with this many rows.
_MOST_ROWS = 256

_FORMATS: dict[str, Any] = {
    "kFp8StaticTensorSym": lambda scale: Quant("fp8_static", scale=scale),
    "kFp8DynamicTokenSym": lambda _: Quant("fp8_per_token"),
    "kFp8Dynamic128Sym": lambda _: Quant("fp8_per_group", layout="column_major"),
    "kInt8DynamicTokenSym": lambda _: Quant("int8_per_token"),
    "kNvfp4Dynamic": lambda scale: Quant("nvfp4", scale=scale, layout="swizzled"),
}
"""By the name of vLLM's `QuantKey`."""


def tp_context() -> Any:
    """None if symfuse does not serve the tensor-parallel group."""
    return getattr(get_tp_group().device_communicator, "ctx", None)


def _context_for(x: Tensor, residual: Tensor | None, weight: Tensor) -> Context | None:
    # A plain all-reduce is where one microbatch hands over to the other, and they overlap.
    ctx = None if ubatching.dbo_enabled() else tp_context()
    return ctx if ctx and can_fuse(ctx, x, residual, weight) else None


def _fused(x: Tensor, residual: Tensor | None, norm: Any, offset: float) -> tuple[Tensor, Tensor]:
    if ctx := _context_for(x, residual, norm.weight):
        result = all_reduce_rmsnorm(
            x, norm.weight, ctx, residual=residual, eps=norm.variance_epsilon, weight_offset=offset
        )
        return result.values, result.residual
    total = get_tp_group().all_reduce(x)
    return (norm(total), total) if residual is None else norm(total, residual)


def fused_allreduce_rms_norm(
    hidden_states: Tensor, residual: Tensor | None, norm: Any
) -> tuple[Tensor, Tensor]:
    return _fused(hidden_states, residual, norm, 0.0)


def fused_allreduce_gemma_rms_norm(
    hidden_states: Tensor, residual: Tensor, norm: Any
) -> tuple[Tensor, Tensor]:
    return _fused(hidden_states, residual, norm, 1.0)


def fused_allreduce_gemma_rms_norm_quant(
    hidden_states: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    scale: Tensor | None,
    key: Any,
) -> tuple[Any, Tensor | None, Tensor] | None:
    """None has the model run its all-reduce and its own norm."""
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

    x, quant = hidden_states, _format_of(key, scale)
    ctx = _context_for(x, residual, weight)
    if not (ctx and quant and is_supported(ctx.device, quant.name)):
        return None
    result = all_reduce_rmsnorm(
        x, weight, ctx, residual=residual, eps=eps, weight_offset=1.0, quant=quant, keep_normed=True
    )
    quantised = QuantizedActivation(
        data=result.values,
        scale=scale if quant.name == "fp8_static" else result.scales,
        orig_dtype=x.dtype,
        orig_shape=x.shape,
        quant_key=key,
    )
    return quantised, result.normed, result.residual


def _format_of(key: Any, scale: Tensor | None) -> Quant | None:
    from vllm.model_executor.layers.quantization.utils import quant_utils

    for name, make in _FORMATS.items():
        if key == getattr(quant_utils, name, None):
            return make(scale)
    return None


def _can_use_flashinfer(hidden_states: Tensor, tp_size: int) -> tuple[bool, int]:
    x = hidden_states
    ctx = _context_for(x, None, x[0]) if x.dim() == 2 and 0 < len(x) <= _MOST_ROWS else None
    return ctx is not None and ctx.world_size == tp_size, _MOST_ROWS


def flashinfer_trtllm_fused_allreduce_norm(
    allreduce_in: Tensor,
    residual: Tensor,
    rms_gamma: Tensor,
    rms_eps: float,
    world_size: int,
    launch_with_pdl: bool,
    fp32_acc: bool,
    max_token_num: int,
    pattern_code: object,
    norm_out: Tensor | None = None,
    weight_bias: float = 0.0,
) -> None:
    """It takes no quantised outputs, so the pattern can only be the plain one."""
    x = allreduce_in
    out, residual_out = (x, residual) if norm_out is None else (norm_out, x)
    all_reduce_rmsnorm(
        *(x, rms_gamma, tp_context()),
        residual=residual,
        eps=rms_eps,
        weight_offset=weight_bias,
        out=out,
        residual_out=residual_out,
    )
