"""Running `@triton.jit` kernels on the CPU, in Triton's interpreter.

Triton's own switch, `TRITON_INTERPRET`, covers a whole process and must be set before Triton is
imported. Interpreting for the length of one launch leaves the rest of the program alone, and is
several times faster, since the language is patched once rather than on every helper call.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.language import core  # noqa: F401  (the interpreter patches the modules that it sees)
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)
from triton.runtime.jit import JITFunction

from symfuse.runtime.errors import SymfuseError

_lock = threading.RLock()  # The interpreter's state is global.
_tritons_atomic = InterpreterBuilder.create_atomic_rmw


@contextmanager
def _patched(owner: type, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return InterpretedFunction(function).rewrite()


def _call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(kernel.fn)(*args, **kwargs)


def _splat(_: InterpreterBuilder, block_type: Any, scalar: TensorHandle) -> TensorHandle:
    """Triton's own turns the result of a scalar comparison into the type of its operands."""
    shape = tuple(block_type.shape)  # If numpy iterates it, Ctrl-C there becomes a TypeError.
    return TensorHandle(np.full(shape, scalar.data.reshape(())), scalar.dtype.scalar)


def _atomic(builder: InterpreterBuilder, *args: Any) -> TensorHandle:
    """Triton 3.6's own ignores strides, so it misreads a block that `tl.split` has made."""
    dense = [
        TensorHandle(np.asarray(arg.data, order="C"), arg.dtype)
        if isinstance(arg, TensorHandle)
        else arg
        for arg in args
    ]
    return _tritons_atomic(builder, *dense)


def _is_interrupting() -> bool:
    """Whether this thread is in `interpret` twice. Unlike a flag, Ctrl-C cannot leave it stale."""
    frames = traceback.walk_stack(sys._getframe())
    return sum(frame.f_code is interpret.__code__ for frame, _ in frames) > 1


def interpret(
    kernel: Any,
    programs: int,
    make_args: Callable[[], tuple[Any, ...]],
    constants: dict[str, Hashable],
) -> None:
    """Run the programs in order. `make_args` may use `triton.language`."""

    def program() -> None:
        # Triton 3.6's own conversion fails from numpy 2.4 on, and with it `range(scalar)`.
        with _patched(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item())):
            _call(kernel, *make_args(), **constants)

    with _lock:
        if _is_interrupting():
            raise SymfuseError(
                "a signal handler cannot run a CPU kernel in the middle of another: "
                "let it set a flag, and make the call afterwards"
            )
        with (
            _patched(JITFunction, "__call__", _call),
            _patched(InterpreterBuilder, "create_splat", _splat),
            _patched(InterpreterBuilder, "create_atomic_rmw", _atomic),
            np.errstate(all="ignore"),
        ):
            GridExecutor(program, [], (programs,))()
