"""A worker that imports this has a Qwen3 which fuses by hand, as DeepSeek-V3.2 and others do."""

from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer
from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

from engine_tests.vllm.probe import Probe


class ByHand(Probe):
    pass


def forward(layer, positions, hidden_states, residual):
    if residual is None:
        x, residual = layer.input_layernorm(hidden_states), hidden_states
    else:
        x, residual = layer.input_layernorm(hidden_states, residual)
    layer.self_attn.o_proj.reduce_results = False
    x = layer.self_attn(positions=positions, hidden_states=x)
    x, residual = fused_allreduce_rms_norm(x, residual, layer.post_attention_layernorm)
    return layer.mlp(x), residual


Qwen3DecoderLayer.forward = forward
