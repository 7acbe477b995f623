"""One rank of vLLM's MoE layers, first on vLLM's own path and then on symfuse's.

The arguments are a folder, and the tensor-parallel and data-parallel sizes.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig
from vllm.config import (
    CompilationConfig,
    CompilationMode,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.logger import configure_logging

from tests.tensors import assert_same_bits, random

RANK, HIDDEN, EXPERTS, TOP_K = int(os.environ["RANK"]), 64, 8, 3
FOLDER, TP, DP = Path(sys.argv[1]), *map(int, sys.argv[2:])
BF16 = torch.bfloat16


def calls(ctx):
    return {operation: entry["calls"] for operation, entry in ctx.stats().items()}


def engine_config():
    AutoConfig.for_model("qwen3_moe", architectures=["Qwen3MoeForCausalLM"]).save_pretrained(
        folder := FOLDER / f"model-{RANK}"
    )
    config = VllmConfig(
        model_config=ModelConfig(str(folder), skip_tokenizer_init=True, dtype=BF16),
        scheduler_config=SchedulerConfig.default_factory(max_num_batched_tokens=8, max_num_seqs=8),
        parallel_config=ParallelConfig(
            tensor_parallel_size=TP,
            data_parallel_size=DP,
            data_parallel_rank=RANK // TP,
            enable_expert_parallel=DP > 1,
            distributed_executor_backend="mp",
        ),
        compilation_config=CompilationConfig(
            mode=CompilationMode.VLLM_COMPILE, backend="inductor", compile_sizes=[]
        ),
    )
    config.compilation_config.ir_enable_torch_wrap = True
    return config


def moe_layer(name, shared=None, **options):
    """Its router is the same on all ranks, and its experts are not."""
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    layer = FusedMoEFactory(
        *(EXPERTS, TOP_K, HIDDEN, 32),
        params_dtype=BF16,
        prefix=name,
        shared_experts=shared,
        is_sequence_parallel=TP > 1 and DP > 1,
        **options,
    )
    generator = torch.Generator().manual_seed(RANK)
    for parameter in layer.parameters():
        parameter.data = (torch.randn(parameter.shape, generator=generator) / 6).to(BF16)
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    return layer


def scale_the_output():
    from vllm.model_executor.layers.fused_moe import config

    if hasattr(config, "RoutedScaleMode"):
        return {"routed_scale_mode": config.RoutedScaleMode.OUTPUT}
    return {"apply_routed_scale_to_output": True}


def step(config, sizes):
    """`sizes` are the tokens of each data-parallel rank."""
    counts = torch.tensor(sizes, dtype=torch.int32)
    return set_forward_context(None, config, sizes[RANK // TP], num_tokens_across_dp=counts)


def check_expert_parallelism(config):
    from symfuse.integrations.vllm import moe

    layer = moe_layer("layers.0", torch.nn.Linear(HIDDEN, HIDDEN, bias=False))
    group = parallel_state.get_ep_group()
    ctx = group.device_communicator.ctx

    def run(sizes, favourites):
        tokens = sizes[RANK // TP] // TP
        x, logits = random((tokens, HIDDEN), BF16, RANK), random((tokens, EXPERTS), BF16, 9 + RANK)
        logits[:, favourites] += 100
        with step(config, [*sizes]):
            return layer(x, logits)

    # Equal and unequal batches, an idle rank, and every token to the experts of the first ranks.
    cases = [((4, 4), []), ((2, 6), []), ((0, 4), []), ((8, 8), [0, 1, 2])]
    expected = [run(*case) for case in cases]
    assert "dispatch" not in calls(ctx)
    moe.serve(config)()
    others = calls(parallel_state.get_dp_group().device_communicator.ctx), calls(ctx)
    for case, wanted in zip(cases, expected, strict=True):
        assert wanted.isfinite().all()
        assert_same_bits(run(*case), wanted)
    assert calls(ctx) == others[1] | dict.fromkeys(["dispatch", "combine"], len(cases))
    assert calls(parallel_state.get_dp_group().device_communicator.ctx) == others[0]


def check_ending(config):
    from vllm.compilation.decorators import support_torch_compile
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    from symfuse.integrations.vllm import moe

    @support_torch_compile
    class Layers(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            scaled = {"routed_scaling_factor": 2.5, **scale_the_output()}
            shared = torch.nn.Linear(HIDDEN, HIDDEN, bias=False)
            self.plain, self.scaled = moe_layer("layers.0"), moe_layer("layers.1", **scaled)
            self.shared = moe_layer("layers.2", shared, **scaled)
            self.without_norm = moe_layer("layers.3")
            self.norm, self.gemma = RMSNorm(HIDDEN, dtype=BF16), GemmaRMSNorm(HIDDEN)
            self.per_token = QuantFP8(False, GroupShape.PER_TOKEN)
            for seed, norm in enumerate((self.norm, self.gemma)):
                norm.weight.data = random((HIDDEN,), BF16, seed)

        def forward(self, x: torch.Tensor, logits: torch.Tensor, residual: torch.Tensor):
            first = self.norm(self.plain(2 * x, logits))
            second, residual = self.gemma(self.scaled(3 * x, logits), residual)
            third, residual = self.norm(self.shared(x / 2, logits), residual)
            values, scales = self.per_token(third)
            return first, second, residual, self.without_norm(-x, logits), scales, values

    model, ctx = Layers(vllm_config=config), parallel_state.get_tp_group().device_communicator.ctx
    log = moe.serve(config)
    for tokens in (5, 1, 8):  # The last is the engine's largest batch.
        x, residual = (random((tokens, HIDDEN), BF16, seed) for seed in (tokens, 1))
        logits = random((tokens, EXPERTS), BF16, tokens)
        with set_forward_context(None, config):
            expected, before = model.forward(x, logits, residual.clone()), calls(ctx)
        with set_forward_context(None, config):
            results = model(x, logits, residual.clone())
        assert calls(ctx) == {
            "all_reduce": before["all_reduce"] + 1,
            "moe_all_reduce_rmsnorm": before.get("moe_all_reduce_rmsnorm", 0) + 3,
        }, calls(ctx)
        for actual, wanted in zip(results, expected, strict=True):
            # vLLM rounds after the sum, the scale and the shared expert, and symfuse once.
            size = wanted.float().abs().amax(-1, keepdim=True)
            limit = size * (2**-3 if actual.itemsize == 1 else 2**-6)
            assert ((actual.float() - wanted.float()).abs() <= limit).all()
    log()


def check_what_is_not_served(config):
    """Each leaves a line in the log, and vLLM's own hooks."""
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.runner import moe_runner

    from symfuse.integrations.vllm import moe

    layer, communicator = moe_layer("layers.9"), parallel_state.get_ep_group().device_communicator
    hooks = TritonExperts.moe_sum, communicator.dispatch
    with mock.patch.object(layer.expert_map_manager, "num_fused_shared_experts", 1):
        moe.serve(config)()
    with mock.patch.dict(vars(moe_runner)):
        del moe_runner.MoERunner
        moe.serve(config)()
    with mock.patch.dict(os.environ, SYMFUSE_VLLM_MOE="0"):
        moe.serve(config)()
    assert hooks == (TritonExperts.moe_sum, communicator.dispatch)


@torch.no_grad()
def main():
    config = engine_config()
    configure_logging(config.logging_config)
    # vLLM's own start of data-parallel ranks would open a port.
    store = f"file://{FOLDER}/store"
    torch.distributed.init_process_group("gloo", store, rank=RANK, world_size=TP * DP)
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(TP, RANK % TP, store, RANK, "gloo")
        parallel_state.initialize_model_parallel(TP)
        check_what_is_not_served(config)
        (check_expert_parallelism if DP > 1 else check_ending)(config)
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
    print("all checks passed")


if __name__ == "__main__":
    main()
