"""A layer's routed experts as vLLM 0.33 to 0.36 run them: on Triton's kernels, or on DeepGEMM."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers import fused_moe as package
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts, get_config_file_name
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.quantization.utils.fp8_utils import (
    prepare_fp8_moe_layer_for_deepgemm,
)
from vllm.utils.deep_gemm import is_deep_gemm_supported
from vllm.v1.worker import workspace

from symfuse.bench.case import Call, Case
from symfuse.bench.contender import Contender, Setting
from symfuse.bench.layers import MoeLayer
from symfuse.bench.peers.deepgemm import blocked_layer
from symfuse.bench.slots import Slot
from symfuse.bench.team import UnavailableError

_BLOCK = [128, 128]
_WEIGHTS = ("w1", "w2", "w1_scale", "w2_scale")


class Triton(Contender):
    """`fused_experts` is its function, and `TritonExperts` what its engine calls."""

    def __init__(self, arena: torch.Tensor) -> None:
        self.arena = arena

    def settings(self, case: Case) -> dict[str, Setting]:
        if not isinstance(case, MoeLayer):
            raise UnavailableError("it has no such operation")
        if case.shape.as_gpt_oss:
            return {"OAITritonExperts": functools.partial(_gpt_oss, case)}
        if case.quant == "mxfp4":
            raise UnavailableError("its mxfp4 kernels have gpt-oss's activation only")
        settings: dict[str, Setting] = {
            "fused_experts": functools.partial(_function, case),
            "TritonExperts": functools.partial(_triton, case),
        }
        if tiles := _tiles_of_an_h200(case):
            for name, setting in [*settings.items()]:
                settings[f"{name}, H200's tiles"] = functools.partial(_with_tiles, setting, tiles)
        return settings


class DeepGemm(Contender):
    def __init__(self, arena: torch.Tensor) -> None:
        if not is_deep_gemm_supported():
            raise UnavailableError("vLLM cannot use it here: it needs Hopper or later, and nvcc")
        self.arena = arena

    def settings(self, case: Case) -> dict[str, Setting]:
        return {"DeepGemmExperts": functools.partial(_deep_gemm, blocked_layer(case))}


def _quantisation(case: MoeLayer, slot: Slot) -> Any:
    """Tokens and activations get the formats that symfuse gives them."""
    make, scales = config.FusedMoEQuantConfig.make, {name: slot.get(name) for name in _WEIGHTS[2:]}
    if case.quant is None:
        return make()
    if case.quant == "fp8_per_block":
        return make(slot["w1"].dtype, block_shape=_BLOCK, **scales)
    for name in ("w1", "w2"):  # With a scale for each token, it needs one for each channel.
        count, rows, _ = slot[name].shape
        channels = slot[f"{name}_scale"].view(count, -1, 1).expand(count, rows, 1)
        scales[f"{name}_scale"] = channels.contiguous()
    return make(slot["w1"].dtype, per_act_token_quant=True, per_out_ch_quant=True, **scales)


def _function(case: MoeLayer, slot: Slot) -> Call:
    tensors = (slot[name] for name in ("x", "w1", "w2", "weights", "ids"))
    keywords = {"global_num_experts": case.shape.experts, "quant_config": _quantisation(case, slot)}
    return functools.partial(fused_experts, *tensors, **keywords)


def _triton(case: MoeLayer, slot: Slot) -> Call:
    return _layer(case, slot, TritonExperts, _quantisation(case, slot))


def _deep_gemm(case: MoeLayer, slot: Slot) -> Call:
    prepared = prepare_fp8_moe_layer_for_deepgemm(*(slot[name] for name in _WEIGHTS), (*_BLOCK,))
    slot = slot | dict(zip(_WEIGHTS, prepared, strict=True))
    return _layer(case, slot, DeepGemmExperts, _quantisation(case, slot))


def _gpt_oss(case: MoeLayer, slot: Slot) -> Call:
    """`fused_moe` has no mxfp4. These are the kernels that serve this model on Hopper."""
    # They bring in the package triton_kernels, which the other layers can do without.
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as kernels
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    def interleaved(name: str) -> torch.Tensor:
        return torch.stack(slot[name].chunk(2, dim=1), dim=2).flatten(1, 2)

    slot = slot | {name: slot[name].view(torch.uint8) for name in _WEIGHTS}
    tensors = {
        "w13_weight": interleaved("w1"),
        "w2_weight": slot["w2"],
        "w13_weight_scale": interleaved("w1_scale"),
        "w2_weight_scale": slot["w2_scale"],
        "w13_bias": interleaved("w1_bias"),
        "w2_bias": slot["w2_bias"],
    }
    holder = torch.nn.Module()
    for name, tensor in tensors.items():
        holder.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    convert = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format
    w1, w2, *scales_and_biases = convert(mxfp4.Mxfp4MoeBackend.TRITON, holder, **tensors)
    quantisation = config.mxfp4_w4a16_moe_quant_config(*scales_and_biases)
    return _layer(case, slot | {"w1": w1, "w2": w2}, kernels.OAITritonExperts, quantisation)


def _layer(case: MoeLayer, slot: Slot, experts: Any, quantisation: Any) -> Call:
    shape = case.shape
    activation = MoEActivation.SWIGLUOAI if shape.as_gpt_oss else MoEActivation.SILU
    layer = config.FusedMoEConfig(
        num_experts=shape.experts,
        experts_per_token=shape.top_k,
        hidden_dim=shape.hidden,
        intermediate_size=shape.inner,
        num_local_experts=shape.experts,
        num_logical_experts=shape.experts,
        activation=activation,
        device=case.device,
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=case.dtype,
        has_bias=shape.as_gpt_oss,
    )
    # An empty workspace, so that the peak of memory has what this size needs of it.
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(case.device)
    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts(layer, quantisation))
    return functools.partial(
        kernel.apply,
        *(slot[name] for name in ("x", "w1", "w2", "weights", "ids")),
        activation=activation,
        global_num_experts=shape.experts,
        expert_map=None,
        apply_router_weight_on_input=False,
    )


def _tiles_of_an_h200(case: MoeLayer) -> dict[str, int] | None:
    """An H100 has the same SMs, and vLLM has tuned more layers for the H200."""
    eight_bits = case.quant and f"{case.quant.partition('_')[0]}_w8a8"
    block = _BLOCK if case.quant == "fp8_per_block" else None
    own = get_config_file_name(case.shape.experts, case.shape.inner, eight_bits, block)
    path = Path(package.__file__).with_name("configs") / own.replace("H100_80GB_HBM3", "H200")
    if path.name == own or not path.exists():
        return None
    by_tokens = json.loads(path.read_bytes())
    return by_tokens[min(filter(str.isdecimal, by_tokens), key=lambda n: abs(int(n) - case.rows))]


def _with_tiles(setting: Setting, tiles: dict[str, int], slot: Slot) -> Call:
    bound = setting(slot)

    def call() -> object:
        with package.override_config(tiles):
            return bound()

    return call
