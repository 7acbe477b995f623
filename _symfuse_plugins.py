"""The entry points that vLLM and SGLang load whenever symfuse is installed.

They lie outside the package so that, until the user turns one on, nothing of symfuse is imported.
"""

import os


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def vllm() -> str | None:
    if not _is_on("SYMFUSE_VLLM"):
        return None
    try:
        from symfuse.integrations.vllm import platform
    except Exception as error:
        from vllm.version import __version__

        # vLLM would only log an ordinary exception, and go on without symfuse.
        raise SystemExit(
            f"SYMFUSE_VLLM is set, but symfuse cannot load into vLLM {__version__}: "
            f"{type(error).__name__}: {error}"
        ) from error
    return f"{platform.__name__}.Platform"


def sglang() -> None:
    if not _is_on("SYMFUSE_SGLANG"):
        return
    try:
        from symfuse.integrations.sglang import register

        register()
    except Exception as error:
        from sglang.version import __version__

        # SGLang would only log an ordinary exception, and go on without symfuse.
        raise SystemExit(
            f"SYMFUSE_SGLANG is set, but symfuse cannot load into SGLang {__version__}: "
            f"{type(error).__name__}: {error}"
        ) from error
