"""The SGLang plugin, which `SYMFUSE_SGLANG=1` turns on.

Each hook wraps a function of SGLang's, keeps its parameters' names, and hands it what the kernels
cannot take. Dynamo traces the hooks.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor
from torch.compiler import is_compiling

from symfuse.api.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from symfuse.api.context import Context
from symfuse.api.norms import all_reduce_rmsnorm
from symfuse.fused.rows import FLOATS, MAX_HIDDEN
from symfuse.integrations.contexts import close_context
from symfuse.integrations.serving import can_move, can_reduce, context_for_server

Original = Callable[..., Any]

_logger = logging.getLogger(__name__)
_hooks: dict[str, Callable[..., Any]] = {}
_GROUP = "distributed.parallel_state.GroupCoordinator"


def _register(package: str) -> None:
    for target, hook in _hooks.items():
        if target.startswith(package):
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


@cache
def register() -> None:
    _register("distributed")


@cache
def _hook_layers() -> None:
    """Only where a model runs: a hook imports its target, and these bring the GPU kernels."""
    _register("layers")
    HookRegistry.apply_hooks()


def _around(target: str) -> Callable[[Original], Original]:
    return lambda hook: _hooks.setdefault(target, hook)


def _context(group: Any) -> Context | None:
    return getattr(group, "symfuse_context", None)


@_around(f"{_GROUP}.__init__")
def _open(original: Original, group: Any, *args: Any, **kwargs: Any) -> None:
    original(group, *args, **kwargs)
    if "mooncake" not in group.cpu_group.name():  # Its ranks come and go.
        group.symfuse_context = context_for_server(
            group.cpu_group, group.device, group.unique_name, _logger
        )
    if _context(group):
        _hook_layers()


@_around(f"{_GROUP}.destroy")
def _close(original: Original, group: Any) -> None:
    ctx, group.symfuse_context = _context(group), None
    try:
        if ctx:
            close_context(ctx)
    finally:
        original(group)


@_around(f"{_GROUP}.all_reduce")
def _all_reduce(original: Original, group: Any, input_: Tensor) -> Tensor:
    if (ctx := _context(group)) is not None and can_reduce(ctx, input_):
        # In place wherever SGLang's own may be: a caller can then ignore the result.
        return all_reduce(input_, ctx, out=None if is_compiling() and input_.is_cuda else input_)
    return original(group, input_)


@_around(f"{_GROUP}.all_gather")
def _all_gather(
    original: Original, group: Any, input_: Tensor, dim: int = -1, output_tensor_list: Any = None
) -> Tensor:
    ctx = _context(group)
    if ctx is not None and can_move(ctx, input_) and output_tensor_list is None:
        return all_gather(input_, ctx, dim=dim)
    return original(group, input_, dim, output_tensor_list)


def _into_output(
    method: str, collective: Callable[..., Tensor], takes: Callable[[Context, Tensor], bool]
) -> None:
    @_around(f"{_GROUP}.{method}")
    def hook(original: Original, group: Any, output: Tensor, input: Tensor) -> None:
        if (ctx := _context(group)) is not None and takes(ctx, input):
            collective(input.reshape(-1), ctx, out=output.view(-1))
        else:
            original(group, output, input)


_into_output("all_gather_into_tensor", all_gather, can_move)
_into_output("reduce_scatter_tensor", reduce_scatter, can_reduce)
_into_output("all_to_all_single", all_to_all, can_move)


@_around(f"{_GROUP}.all_gatherv")
def _all_gatherv(
    original: Original, group: Any, input_: Any, sizes: Any = None, output: Tensor | None = None
) -> Any:
    ctx, inputs = _context(group), [input_] if isinstance(input_, Tensor) else input_
    if ctx is not None and all(can_move(ctx, x) for x in inputs):
        if output is None or isinstance(input_, Tensor):
            return [all_gather(x, ctx, sizes=sizes, out=output) for x in inputs]
    return original(group, input_, sizes, output)


@_around(f"{_GROUP}.reduce_scatterv")
def _reduce_scatterv(
    original: Original, group: Any, input_: Tensor, output: Tensor | None = None, sizes: Any = None
) -> Tensor:
    if (ctx := _context(group)) is not None and can_reduce(ctx, input_):
        sizes = sizes or [input_.shape[0] // ctx.world_size] * ctx.world_size
        return reduce_scatter(input_, ctx, sizes=sizes, out=output)
    return original(group, input_, output, sizes)


def _fused_norm(
    ctx: Context, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor] | None:
    fits = x.dtype in FLOATS and residual.dtype == x.dtype and x.shape[-1] <= MAX_HIDDEN
    if not (fits and can_reduce(ctx, x)):
        return None
    result = all_reduce_rmsnorm(x, weight, ctx, residual=residual, eps=eps)
    return result.values, result.residual


def _fusion_context(use_attn_tp_group: bool) -> Context | None:
    from sglang.srt.layers.flashinfer_comm_fusion import resolve_fusion_group

    return _context(resolve_fusion_group(use_attn_tp_group=use_attn_tp_group)[2])


@_around("layers.flashinfer_comm_fusion.flashinfer_allreduce_residual_rmsnorm")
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
    if (ctx := _fusion_context(use_attn_tp_group)) is not None:
        return _fused_norm(ctx, input_tensor, residual, weight, eps) or (None, None)
    return original(
        input_tensor, residual, weight, eps, use_attn_tp_group=use_attn_tp_group, **hints
    )


@_around(f"{_GROUP}.fused_allreduce_rmsnorm")
def _in_place_of_aiter(
    original: Original,
    group: Any,
    input_: Tensor,
    residual_inp_: Tensor,
    weight_: Tensor,
    eps: float,
) -> Any:
    ctx, arguments = _context(group), (input_, residual_inp_, weight_, eps)
    return (ctx is not None and _fused_norm(ctx, *arguments)) or original(group, *arguments)


@_around("layers.layer_boundary.residual.add_norm.flashinfer_ar_fusion_applies")
def _fusion_applies(original: Original, batch_size: int) -> bool:
    """Layers ask this before they leave their sum to the next norm.

    SGLang's conditions on the layout hold here too. Those on FlashInfer, the GPU and the size of
    the batch do not.
    """
    from sglang.srt.layers import layernorm
    from sglang.srt.layers.dp_attention import is_dp_attention_enabled
    from sglang.srt.layers.flashinfer_comm_fusion import uses_cutedsl_ar_fusion
    from sglang.srt.layers.moe.utils import get_moe_a2a_backend
    from sglang.srt.runtime_context import get_exec

    if (
        layernorm._use_aiter  # Its norms never reach FlashInfer's seam.
        or get_exec().comm.enforce_disable_flashinfer_allreduce_fusion
        or is_dp_attention_enabled()
        or uses_cutedsl_ar_fusion()
        or not get_moe_a2a_backend().is_none()
        or _fusion_context(True) is None
        or _fusion_context(False) is None
    ):
        return original(batch_size)
    return batch_size > 0
