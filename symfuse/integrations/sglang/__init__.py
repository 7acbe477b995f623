"""The SGLang plugin, which `SYMFUSE_SGLANG=1` turns on."""

from symfuse.integrations.sglang.loading import register

__all__ = ["register"]
