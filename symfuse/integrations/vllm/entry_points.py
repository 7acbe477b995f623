"""Putting the functions of `by_hand.py` in the place of vLLM's own."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from symfuse.integrations.vllm import by_hand
from symfuse.integrations.vllm.server import check_parameters, server

_LAYERS = "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm"
_OPS = "vllm.models.common.ops.fused_allreduce_rms_norm"
_QWEN = "vllm.models.qwen3_5.nvidia.model"
_ABSENT = object()


@contextmanager
def serving_entry_points(config: Any) -> Iterator[None]:
    """For the block that builds the model, whose layers decide then whether to fuse."""
    if not by_hand.tp_context():
        yield
        return
    _replace(_LAYERS, by_hand.fused_allreduce_gemma_rms_norm)
    _replace(_LAYERS, by_hand._can_use_flashinfer, by_hand.flashinfer_trtllm_fused_allreduce_norm)
    _replace(_OPS, by_hand.fused_allreduce_rms_norm)
    with _asking_for_fusion(config.compilation_config):
        yield
    if _QWEN in sys.modules:  # Other models need not wait for its import.
        _replace(_QWEN, by_hand.fused_allreduce_gemma_rms_norm_quant)


@contextmanager
def _asking_for_fusion(compilation: Any) -> Iterator[None]:
    """Some models go by the switch of vLLM's own pass, which the plugin has turned off."""
    passes = compilation.pass_config
    if compilation.mode or getattr(passes, "fuse_allreduce_rms", True):
        yield
        return
    passes.fuse_allreduce_rms = True
    try:
        yield
    finally:
        passes.fuse_allreduce_rms = False


def _replace(module: str, *functions: Callable[..., Any]) -> None:
    """All of them or none. Models import them by name, so each such name is bound anew."""
    originals = {}
    for function in functions:
        try:
            originals[function] = _find(module, function)
        except (ImportError, AttributeError, TypeError) as error:
            server.warn_of_moved(f"{module}.{function.__name__}", error)
            return
    for name, user in sys.modules.copy().items():
        if not name.startswith("vllm.compilation"):  # Its own passes need FlashInfer's.
            for function, original in originals.items():
                if getattr(user, "__dict__", {}).get(function.__name__, _ABSENT) is original:
                    setattr(user, function.__name__, function)


def _find(module: str, function: Callable[..., Any]) -> object:
    original = getattr(importlib.import_module(module), function.__name__)
    if inspect.isfunction(original):  # FlashInfer's is an op, or None.
        check_parameters(original, function)
    return original
