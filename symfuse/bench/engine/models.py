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
BUILT_IN = {"deep": _QWEN3_4B, "shallow": _QWEN3_4B | {"num_hidden_layers": 4}}


class Model(NamedTuple):
    name: str
    folder: Path
    layers: int
    kv_heads: int
    head_size: int

    def kv_bytes(self, ranks: int) -> int:
        """What a token takes of one rank's KV cache, in 16 bits."""
        return self.layers * max(self.kv_heads // ranks, 1) * self.head_size * 4


def find_model(name: str, scratch: Path) -> Model:
    """A built-in one, or a folder with a `config.json`."""
    folder = Path(name).absolute()
    if name in BUILT_IN:
        (folder := scratch / name).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(BUILT_IN[name]))
    try:
        config: Any = json.loads((folder / "config.json").read_bytes())
        text = config.get("text_config", config)
        heads = text["num_attention_heads"]
        head_size = text.get("head_dim") or text["hidden_size"] // heads
        kv_heads = text.get("num_key_value_heads") or heads
        return Model(name, folder, int(text["num_hidden_layers"]), int(kv_heads), int(head_size))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(
            f"--model takes {', '.join(BUILT_IN)} or a folder with a language model's config.json, "
            f"not {name!r}: {type(error).__name__}: {error}"
        ) from None
