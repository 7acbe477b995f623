import pytest
import torch

from engine_tests.sglang import stand_ins


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Two layers of seeded weights, large enough for every layer to decide the tokens."""
    stand_ins.install()
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=512,
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    weights = Qwen3ForCausalLM(config)
    for name, weight in weights.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    folder = tmp_path_factory.mktemp("model")
    weights.bfloat16().save_pretrained(folder)
    return folder
