"""LoRA and its kin wrap a layer, whose plain weights then no longer say what it computes."""

from torch import nn


def has_adapter(module: object) -> bool:
    """Anywhere in it. PEFT's wrappers have a `base_layer`, and others name their tensors so."""
    if not isinstance(module, nn.Module):
        return False
    names = (*dict(module.named_modules()), *dict(module.named_parameters()))
    return any(
        part.startswith(("base_layer", "lora_")) for name in names for part in name.split(".")
    )


def refuse_adapters(what: str, module: object) -> None:
    if has_adapter(module):
        raise TypeError(
            f"{what} has a LoRA or another adapter, which symfuse would drop: merge it into the "
            "weights first, as PEFT's merge_and_unload() does"
        )
