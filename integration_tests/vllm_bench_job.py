"""The benchmark's vLLM peers on the CPU: vLLM's Python, and its Triton GEMM in the interpreter.

PyTorch stands in for its CUDA kernels, for DeepGEMM, and for gpt-oss's kernels.
"""

import functools
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
import triton.language as tl
from vllm import _custom_ops as ops
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import utils
from vllm.model_executor.layers.fused_moe.experts import deep_gemm_moe, triton_moe
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as gpt_oss
from vllm.utils import deep_gemm

from multigpu_tests.bench.test_layers import DeepGemm
from symfuse.bench.formats import decode
from symfuse.bench.layers import SHAPES, MoeLayer
from symfuse.bench.options import MOE_LAYER, Options
from symfuse.bench.peers import vllm as peers
from symfuse.bench.slots import Slots, slot_bytes

TEAM = SimpleNamespace(rank=0, world_size=1, device=torch.device("cpu"), on_gpu=False)


def align(ids, experts, block, sorted_ids, owners, total, *_, **__):
    sorted_ids.fill_(ids.numel())
    start = 0
    for expert in ids.unique().tolist():
        [rows] = (ids.flatten() == expert).nonzero(as_tuple=True)
        blocks = -(-len(rows) // block)
        sorted_ids[start * block :][: len(rows)] = rows
        owners[start : start + blocks] = expert
        start += blocks
    total.fill_(start * block)


def activate(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def quantise(x, group):
    groups = x.float().unflatten(1, (-1, group))
    scales = groups.abs().amax(2).clamp(min=1e-10) / 448
    return (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def activate_and_quantise(input, group_size, **_):
    values, scales = quantise(activate(input), group_size)
    return values, scales.T.contiguous().T


def deep_gemm_library():
    library, real = mock.Mock(), DeepGemm()
    library.get_mk_alignment_for_contiguous_layout.return_value = 128
    library.get_theoretical_mk_alignment_for_contiguous_layout.return_value = 128
    library.transform_sf_into_required_layout = lambda sf, **_: sf

    def gemm(a, b, out, groups, **_):
        real.m_grouped_fp8_gemm_nt_contiguous((a[0], a[1].T.contiguous().T), b, out, groups)

    library.m_grouped_fp8_gemm_nt_contiguous = gemm
    return library


def gpt_oss_experts(out, x, w1, w2, ids, weights, _, *, quant_config, **__):
    """Its matrices are `[E, K, N]`, with the gate in the even columns."""

    def linear(x, matrix, precision, bias, expert):
        scales = precision.weight_scale.storage.data[expert].T.view(torch.float8_e8m0fnu)
        return decode(matrix.storage.data[expert].T, scales, "mxfp4") @ x + bias[expert]

    out.zero_()
    for token, choice in torch.ones_like(ids).nonzero():
        expert, config = ids[token, choice], quant_config
        h = linear(x[token].float(), w1, config.w1_precision, config.w1_bias, expert)
        gate, up = h[::2].clamp(max=7), h[1::2].clamp(-7, 7)
        h = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        y = linear(h, w2, config.w2_precision, config.w2_bias, expert)
        out[token] += weights[token, choice] * y


def index_scalars_as_triton_3_6():
    """vLLM 0.34 takes `scale[None, :]` of a scalar, which Triton 3.9 refuses."""
    index = tl.tensor.__getitem__

    @functools.wraps(index)
    def lenient(self, slices, **keywords):
        return index(self, slices, **keywords) if self.shape else self

    tl.tensor.__getitem__ = lenient


def stand_in():
    index_scalars_as_triton_3_6()
    sys.modules["deep_gemm"] = deep_gemm_library()
    deep_gemm.has_deep_gemm = peers.is_deep_gemm_supported = lambda: True
    deep_gemm_moe.silu_mul_per_token_group_quant_fp8_colmajor = activate_and_quantise
    gpt_oss.make_routing_data = lambda *routing: routing
    gpt_oss.triton_kernel_fused_experts = gpt_oss_experts
    utils.per_token_group_quant_fp8 = lambda x, group, **_: quantise(x, group)
    ops.moe_align_block_size = align
    ops.moe_sum = lambda rows, out: torch.sum(rows, 1, out=out)
    ops.scaled_fp8_quant = lambda x, *_, **__: quantise(x, x.shape[1])
    ops.silu_and_mul_per_block_quant = lambda x, group_size, **_: quantise(activate(x), group_size)
    torch.ops._C.silu_and_mul = lambda out, x: out.copy_(activate(x))
    kernels = importlib.import_module(f"{fused_moe.__name__}.fused_moe")
    kernels.get_device_name_as_file_name = lambda: "NVIDIA_H100_80GB_HBM3"
    # The engine tests' support has put PyTorch in the place of these.
    for name in ("invoke_fused_moe_triton_kernel", "_prepare_expert_assignment"):
        setattr(triton_moe, name, getattr(kernels, name))


def check(case, peer):
    settings = peer.settings(case)
    arena = torch.empty(slot_bytes(case.specs), dtype=torch.uint8)
    slots, trial = Slots(arena, case.specs, 1), case.trial()
    for name, setting in settings.items():
        slots.reset(trial.inputs)
        assert trial.count_wrong(setting(slots.all[0])()) == 0, (case.quant, name)
    return [*settings]


def layer(**options):
    return MoeLayer(MOE_LAYER, Options(operations=[], routing="skewed", **options), TEAM, 5)


def main():
    stand_in()
    triton, sizes = (
        peers.Triton(None),
        {"experts": 4, "top_k": 2, "hidden": 256, "intermediate": 128},
    )
    for weights in (None, "fp8_per_block", "fp8_per_channel", "fp8_per_tensor"):
        case = layer(weights=weights, dtype="float16", **sizes)  # The interpreter has no bf16.
        assert check(case, triton) == ["fused_experts", "TritonExperts"]
    assert check(layer(layers=["gpt-oss-20b"]), triton) == ["OAITritonExperts"]
    assert check(layer(layers=["deepseek-v3"]), peers.DeepGemm(None)) == ["DeepGemmExperts"]

    for name in ("qwen3-30b", "deepseek-v3"):
        real = SimpleNamespace(shape=SHAPES[name], quant=SHAPES[name].quant, rows=512)
        tiles = peers._tiles_of_an_h200(real)
        assert tiles["BLOCK_SIZE_M"] >= 16
    with mock.patch.object(peers, "_tiles_of_an_h200", return_value=tiles):
        assert len(check(case, triton)) == 4
    print("all checks passed")


if __name__ == "__main__":
    main()
