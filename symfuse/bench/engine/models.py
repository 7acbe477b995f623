"""The models that an engine is timed on. Their weights are random, so a configuration is enough."""

import json
from pathlib import Path
from typing import Any, NamedTuple

_QWEN3_4B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
_QWEN3_30B_A3B = _QWEN3_4B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
BUILT_IN = {
    "deep": _QWEN3_4B,
    "shallow": _QWEN3_4B | {"num_hidden_layers": 4},
    "moe": _QWEN3_30B_A3B | {"num_hidden_layers": 8},
}
EXPERT_PARALLEL = ":ep"
"""After a model's name, it has each rank hold some of the experts and run its own requests."""

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class Model(NamedTuple):
    name: str
    folder: Path
    layers: int
    kv_heads: int
    head_size: int
    has_experts: bool
    is_quantised: bool

    @property
    def is_expert_parallel(self) -> bool:
        return self.name.endswith(EXPERT_PARALLEL)

    def kv_bytes(self, ranks: int) -> int:
        """What a token takes of one rank's KV cache, in 16 bits."""
        heads = self.kv_heads if self.is_expert_parallel else max(self.kv_heads // ranks, 1)
        return self.layers * heads * self.head_size * 4


def find_model(name: str, scratch: Path) -> Model:
    """A built-in one, or a folder with a `config.json`."""
    folder = Path(plain := name.removesuffix(EXPERT_PARALLEL)).absolute()
    if plain in BUILT_IN:
        (folder := scratch / plain).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(BUILT_IN[plain]))
    try:
        config: Any = json.loads((folder / "config.json").read_bytes())
        text = config.get("text_config", config)
        heads = text["num_attention_heads"]
        head_size = text.get("head_dim") or text["hidden_size"] // heads
        kv_heads = text.get("num_key_value_heads") or heads
        model = Model(
            *(name, folder, int(text["num_hidden_layers"]), int(kv_heads), int(head_size)),
            has_experts=any(map(text.get, _EXPERT_COUNTS)),
            is_quantised="quantization_config" in config,
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(
            f"--model takes {', '.join(BUILT_IN)} or a folder with a language model's config.json, "
            f"not {name!r}: {type(error).__name__}: {error}"
        ) from None
    if model.is_expert_parallel and not model.has_experts:
        raise ValueError(f"{EXPERT_PARALLEL} is for a model with experts, and {plain} has none")
    return model
