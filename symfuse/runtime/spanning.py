"""Handing a call to its form in `symfuse.multinode`, if its context spans nodes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

_forms: dict[str, Callable[..., Any]] = {}


def may_span(operation: Callable[_P, _R]) -> Callable[_P, _R]:
    """For an operation that takes a `ctx`. Under `repeatable`, a repeated call never gets here."""
    position = list(inspect.signature(operation).parameters).index("ctx")

    @functools.wraps(operation)
    def call(*args: _P.args, **options: _P.kwargs) -> _R:
        ctx = args[position] if len(args) > position else options.get("ctx")
        if getattr(ctx, "_spans_nodes", False):
            return _forms[operation.__name__](*args, **options)
        return operation(*args, **options)

    return call


def across_nodes(form: Callable[_P, _R]) -> Callable[_P, _R]:
    """Have `form` serve the operation of its name, whose parameters it must have."""
    _forms[form.__name__] = form
    return form
