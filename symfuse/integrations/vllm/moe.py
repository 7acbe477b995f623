"""Whether and how symfuse serves an engine's MoE layers. `SYMFUSE_VLLM_MOE=0` leaves them alone.

It serves all of them or none. The choice rests on the configuration, so all ranks make the same.
"""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, dtype
from vllm.config import CompilationMode
from vllm.distributed import get_dp_group, get_ep_group, get_tp_group
from vllm.forward_context import get_forward_context

from symfuse.api.experts import combine
from symfuse.api.run import run
from symfuse.fused.moe.routing import DispatchHandle
from symfuse.fused.moe.to_ranks import DispatchToRanks
from symfuse.integrations.vllm.moe_ending import Ending
from symfuse.integrations.vllm.server import check_parameters, server

_SETTING = "SYMFUSE_VLLM_MOE"
_PACKAGE = "vllm.model_executor.layers.fused_moe"

ending: Ending | None = None
"""Once it is there, the fusion pass uses it."""


class _NotServedError(Exception):
    """It says why."""


def is_on() -> bool:
    if (setting := os.environ.get(_SETTING) or "1") not in ("0", "1"):
        raise ValueError(f"{_SETTING} must be 0 or 1, got {setting!r}")
    return setting == "1"


def serve(config: Any) -> Callable[[], None]:
    """Once the model is loaded. After warm-up, the function that it returns logs what is served."""
    try:
        layers = _layers_of(config.compilation_config) if is_on() else []
        return partial(_log, _serve(layers, config)) if layers else lambda: None
    except _NotServedError as reason:
        line = f"symfuse leaves the MoE layers to vLLM: {reason}"
        return partial(_log, lambda: line)
    except (ImportError, AttributeError, TypeError) as error:
        server.warn_of_moved(_PACKAGE, error)
        return lambda: None


def _log(line: Callable[[], str]) -> None:
    """Once for each pipeline stage."""
    if get_tp_group().rank_in_group == get_dp_group().rank_in_group == 0:
        server.logger.info(line())


def _layers_of(compilation: Any) -> list[Any]:
    return [compilation.static_forward_context[it] for it in compilation.static_all_moe_layers]


def _serve(layers: list[Any], config: Any) -> Callable[[], str]:
    _refuse(
        {
            "the model runs them in its own way": not all(map(_is_plain, layers)),
            "microbatches overlap": config.parallel_config.use_ubatching,
            "LoRA is on": config.lora_config is not None,
        }
    )
    for layer in layers:
        _refuse(
            {
                "a prefill is context-parallel": layer.moe_config.pcp_size > 1,
                "their kernel does its own routing": _kernel(layer) is None or layer.is_monolithic,
                "the shared expert is among the routed ones": (
                    layer.expert_map_manager.num_fused_shared_experts
                ),
            }
        )
    return _exchange(layers) if layers[0].moe_config.dp_size > 1 else _end(layers, config)


def _is_plain(layer: Any) -> bool:
    usual = _find("routed_experts.RoutedExperts").forward_modular
    is_runner = type(layer) is _find("runner.moe_runner.MoERunner")
    return is_runner and type(layer.routed_experts).forward_modular is usual


def _exchange(layers: list[Any]) -> Callable[[], str]:
    communicator, experts = get_ep_group().device_communicator, layers[0].moe_config.num_experts
    gathering = _find("prepare_finalize.naive_dp_ep.MoEPrepareAndFinalizeNaiveDPEPModular")
    for layer in layers:
        moe, kernel = layer.moe_config, _kernel(layer)
        _refuse(
            {
                "data parallelism is on without --enable-expert-parallel": not moe.use_ep,
                "it does not serve their group": not getattr(communicator, "ctx", None),
                "another --all2all-backend is set": type(kernel.prepare_finalize) is not gathering,
                "tensor-parallel ranks have the same tokens": (
                    moe.ep_size != moe.dp_size and not moe.is_sequence_parallel
                ),
                "the ranks do not hold equal, contiguous ranges of the same experts": (
                    moe.num_experts != experts
                    or experts % moe.ep_size
                    or layer.expert_placement_strategy != "linear"
                ),
                "their tokens are not 16-bit, or 8-bit with scales of their own": (
                    not _scales_each_token(kernel.fused_experts.quant_config)
                ),
            }
        )
    ctx = communicator.ctx
    handles: list[DispatchHandle] = []

    def dispatch(
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        is_sequence_parallel: bool = False,
        extra_tensors: list[Tensor] | None = None,
    ) -> tuple[Any, ...]:
        # These are on the host, and the same on all ranks. In a graph they are its own size.
        longest = max(get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank())
        tokens = {"x": hidden_states, "topk_ids": topk_ids, "topk_weights": topk_weights}
        sizes = {"num_experts": experts, "max_tokens": longest}
        sent, handle = run(DispatchToRanks, ctx, **tokens, scales=extra_tensors or [], **sizes)
        handles[:] = [handle]
        return (*sent,) if extra_tensors is None else (*sent[:3], sent[3:])

    def combine_into_output(
        hidden_states: Tensor, output: Tensor, is_sequence_parallel: bool = False
    ) -> Tensor:
        return combine(hidden_states.unsqueeze(0), handles.pop(), ctx, out=output)

    check_parameters(communicator.dispatch, dispatch)
    check_parameters(communicator.combine_into_output, combine_into_output)
    communicator.dispatch, communicator.combine_into_output = dispatch, combine_into_output
    return lambda: f"symfuse runs {len(layers)} MoE layers on dispatch and combine"


def _scales_each_token(quant: Any) -> bool:
    """Or has no scales. vLLM names the formats that PyTorch lacks with strings."""
    by_token = quant.per_act_token_quant or quant.block_shape is not None
    return quant.quant_dtype is None or (isinstance(quant.quant_dtype, dtype) and by_token)


def _end(layers: list[Any], config: Any) -> Callable[[], str]:
    global ending
    ctx: Any = getattr(get_tp_group().device_communicator, "ctx", None)
    triton_experts = _find("experts.triton_moe.TritonExperts")
    for layer in layers:
        kind = type(_kernel(layer).fused_experts)
        _refuse(
            {
                "it does not serve their group": ctx is None,
                "expert parallelism is on without data parallelism": layer.moe_config.use_ep,
                "the model is not compiled": (
                    config.compilation_config.mode != CompilationMode.VLLM_COMPILE
                ),
                f"they run on {kind.__name__}, not on --moe-backend triton": (
                    kind is not triton_experts
                ),
            }
        )
    top_k = max(layer.moe_config.experts_per_token for layer in layers)
    most_rows = config.scheduler_config.max_num_batched_tokens * top_k
    ending = made = ending or Ending(triton_experts, most_rows, ctx.device)
    return lambda: (
        f"symfuse ends {len(made.layers)} of {len(layers)} MoE layers with moe_all_reduce_rmsnorm"
    )


def _kernel(layer: Any) -> Any:
    return layer.routed_experts.quant_method.moe_kernel


def _find(name: str) -> Any:
    module, _, member = name.rpartition(".")
    return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), member)


def _refuse(reasons: dict[str, object]) -> None:
    for reason, applies in reasons.items():
        if applies:
            raise _NotServedError(reason)
