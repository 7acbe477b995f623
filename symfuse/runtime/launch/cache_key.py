"""What a compiled kernel depends on beyond Triton's own cache key.

That key has the source of each `@triton.jit` function, but not what those reach as attributes: a
module's constants such as `layout.STATE`, a constant argument's properties, or the order of a named
tuple's fields. This adds their values, so an edit elsewhere in a file recompiles nothing.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Iterator
from functools import cache, cached_property
from types import CodeType, ModuleType
from typing import Any

from triton.runtime.jit import JITCallable


def hidden_inputs(kernel: Any, arguments: tuple[Any, ...]) -> str:
    """`arguments` are the kernel's types and the values of its constants."""
    facts = _reached_from(kernel.fn), _spelled_out(arguments)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def hash_callees_first(kernel: Any) -> None:
    """Triton 3.6 hashes a function differently if one that it calls was hashed before.

    The key would then depend on which kernels the process had used, and miss the cache.
    """
    seen = set()

    def visit(function: Any) -> None:
        seen.add(function.fn)
        for name in _names_in(function.fn.__code__):
            callee = function.fn.__globals__.get(name)
            if isinstance(callee, JITCallable) and callee.fn not in seen:
                visit(callee)
        hash(function)

    if kernel.hash is None:
        visit(kernel)


@cache
def _reached_from(kernel: Any) -> list[str]:
    facts, seen, pending = set(), {kernel}, [kernel]
    while pending:
        function = pending.pop()
        names = set(_names_in(function.__code__))
        for name in names & function.__globals__.keys():
            value = function.__globals__[name]
            if isinstance(value, JITCallable) and value.fn not in seen:
                seen.add(value.fn)
                pending.append(value.fn)
            elif isinstance(value, ModuleType):
                members = ((member, vars(value).get(member)) for member in names)
                facts |= {f"{name}.{member}={n}" for member, n in members if isinstance(n, int)}
            elif isinstance(value, type) and issubclass(value, tuple):
                facts.add(f"{name}{getattr(value, '_fields', ())}")
    return sorted(facts)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # A comprehension.
            yield from _names_in(constant)


def _spelled_out(value: Any) -> object:
    if isinstance(value, tuple):
        return getattr(value, "_fields", ()), [*map(_spelled_out, value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(name, _spelled_out(getattr(value, name))) for name in _attributes(type(value))]
    return value if isinstance(value, int | float | str | None) else str(value)


@cache
def _attributes(kind: type) -> list[str]:
    """Its fields, class variables and properties."""
    properties = inspect.getmembers(kind, lambda m: isinstance(m, property | cached_property))
    own = [name for name, _ in properties if name != "type"]  # That one is Triton's.
    return [*vars(kind).get("__dataclass_fields__", ()), *own]
