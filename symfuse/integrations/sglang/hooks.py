"""Wrapping SGLang's functions, and noticing one that has moved, which SGLang would only log."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from symfuse.runtime.errors import SymfuseError

Original = Callable[..., Any]


class MovedHookError(SymfuseError):
    def __init__(self, hook: str, problem: object) -> None:
        super().__init__(f"the hook {hook} has moved: {problem}")
        self.hook, self.problem = hook, problem


class Hooks:
    """Hooks that go in together or not at all.

    Each takes the function that it wraps, and then that function's parameters under their own
    names. With `*args` or `**kwargs` it needs only those that it names.
    """

    def __init__(self) -> None:
        self._hooks: dict[str, Original] = {}

    def around(self, target: str) -> Callable[[Original], Original]:
        return lambda hook: self._hooks.setdefault(f"sglang.srt.{target}", hook)

    def install(self) -> None:
        """It imports the targets."""
        originals = {target: _find(target, hook) for target, hook in self._hooks.items()}
        for target, hook in self._hooks.items():
            HookRegistry.register(target, hook, HookType.AROUND)
        HookRegistry.apply_hooks()
        for target, original in originals.items():
            if pkgutil.resolve_name(target) is original:
                raise MovedHookError(target, "SGLang did not apply it")


def _find(target: str, hook: Original) -> Original:
    try:
        original = pkgutil.resolve_name(target)
        theirs = [*inspect.signature(original).parameters]
    except Exception as error:
        raise MovedHookError(target, f"{type(error).__name__}: {error}") from error
    _, *parameters = inspect.signature(hook).parameters.values()
    ours = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = theirs if len(ours) == len(parameters) else [name for name in theirs if name in ours]
    if needed != ours:
        raise MovedHookError(target, f"it takes ({', '.join(theirs)}), not ({', '.join(ours)})")
    return original
