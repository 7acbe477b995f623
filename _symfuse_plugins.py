"""The entry points that vLLM and SGLang load whenever symfuse is installed.

They lie outside the package so that, until the user turns one on, nothing of symfuse is imported.
"""

import os


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def vllm() -> str | None:
    return "symfuse.integrations.vllm.platform.Platform" if _is_on("SYMFUSE_VLLM") else None


def sglang() -> None:
    if _is_on("SYMFUSE_SGLANG"):
        from symfuse.integrations.sglang import register

        register()
