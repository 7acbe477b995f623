"""The plugin's state in this process, and its answer to a release of vLLM that it does not fit."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.logger import init_logger
from vllm.version import __version__

from symfuse.integrations.serving.server import Server
from symfuse.runtime.errors import SymfuseError

PREFIX = "vllm "
"""Before the name of one of vLLM's groups, it names that group's context."""

# vLLM shows only the loggers under its own.
server = Server(f"vLLM {__version__}", init_logger("vllm.symfuse"))


@contextmanager
def essential(hook: str) -> Iterator[None]:
    """For a block that finds a hook which symfuse cannot serve without."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise SymfuseError(
            f"symfuse needs the hook {hook}, which {server.engine} lacks ({error}): use a "
            "release of vLLM that this symfuse supports, or unset SYMFUSE_VLLM"
        ) from error


def require(owner: type, *methods: str) -> None:
    """An override of a method that has moved would never be called, and nobody would know."""
    for method in methods:
        with essential(f"{owner.__name__}.{method}"):
            getattr(owner, method)


def check_parameters(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    theirs, ours = ([*inspect.signature(f).parameters] for f in (original, replacement))
    if theirs != ours:
        raise TypeError(f"its parameters are now {', '.join(theirs)}")
