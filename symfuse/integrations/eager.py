"""Keeping Dynamo out of symfuse's host code, at no cost to a call and without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def never_compiled(function: _F) -> _F:
    """After a graph break, Dynamo compiles each function that runs. Not this one or its callees."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function
