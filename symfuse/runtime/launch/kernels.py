"""Binding a Triton kernel to its arguments. `parameters.py` says which it takes."""

from array import array
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.compiler import CompiledKernel

from symfuse.runtime.arch import Arch
from symfuse.runtime.launch import cuda_launch
from symfuse.runtime.launch.compiler import build, using_the_cache
from symfuse.runtime.launch.parameters import (
    TRITON_TYPES,
    Places,
    Pointer,
    flatten,
    like,
    with_words,
)

_compiled: dict[Hashable, CompiledKernel] = {}


class Bound(NamedTuple):
    queue: Callable[[int], None]
    """Takes a raw stream, and passes the kernel what `words` holds at that time."""
    words: "array[int]"
    places: Places


def bind(
    kernel: Any,
    programs: int,
    args: tuple[Any, ...],
    constants: dict[str, Hashable],
    *,
    device: torch.device,
    arch: Arch,
    threads: int,
) -> Bound:
    """Compile and load `kernel` for the current device. Its constants are its last parameters."""
    values: list[int] = []
    places: Places = []
    key = (kernel.fn, device.index, threads, flatten(args, values, places), *constants.items())
    words = array("q", values)
    if arch.backend == "cpu":
        return Bound(_in_interpreter(kernel, programs, args, constants, words), words, places)
    if (compiled := _compiled.get(key)) is None:
        compiled = _compiled[key] = build(kernel, args, constants, arch, threads)
    with using_the_cache():  # Triton keeps its own loader and launchers there.
        if arch.backend == "cuda" and cuda_launch.serves(compiled):
            return Bound(cuda_launch.bind(compiled, device.index, programs, words), words, places)
        return Bound(_through_triton(compiled, programs, args, constants, words), words, places)


def _through_triton(
    compiled: CompiledKernel,
    programs: int,
    args: tuple[Any, ...],
    constants: dict[str, Hashable],
    words: "array[int]",
) -> Callable[[int], None]:
    run = compiled[programs, 1, 1]
    return lambda stream: run(*with_words(args, iter(words)), *constants.values(), stream=stream)


def _in_interpreter(
    kernel: Any,
    programs: int,
    args: tuple[Any, ...],
    constants: dict[str, Hashable],
    words: "array[int]",
) -> Callable[[int], None]:
    from symfuse.runtime.launch.interpreter import interpret  # A GPU never needs it.

    return lambda _: interpret(
        kernel, programs, lambda: _interpreted(with_words(args, iter(words))), constants
    )


def _interpreted(arg: Any) -> Any:
    if type(arg) in (int, float):
        return tl.full((), arg, tl.int64 if type(arg) is int else tl.float32)
    if isinstance(arg, tuple):
        return like(arg, [_interpreted(field) for field in arg])
    if isinstance(arg, Pointer):
        return _interpreted(arg.address).to(tl.pointer_type(TRITON_TYPES[arg.dtype]))
    return arg
