"""Compiling and launching Triton kernels. `parameters.py` says which arguments they take."""

import hashlib
from array import array
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import triton_key
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from symfuse.runtime.arch import Arch
from symfuse.runtime.faults.watchdog import compiling
from symfuse.runtime.launch import cuda_launch
from symfuse.runtime.launch.interpreter import interpret
from symfuse.runtime.launch.parameters import (
    TRITON_TYPES,
    Address,
    Pointer,
    flatten,
    like,
    with_words,
)
from symfuse.runtime.launch.streams import raw_stream
from symfuse.runtime.tape import TAPE, Launch

THREADS = 256
"""Threads per program, unless a launch says otherwise."""


class _Source(ASTSource):  # type: ignore[misc]
    def hash(self) -> str:
        # Triton's key misses constants that kernels reach as attributes, such as `layout.STATE`.
        return f"{super().hash()}-{_package_digest()}"


@cache
def _package_digest() -> str:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_compiled: dict[Hashable, CompiledKernel] = {}


def launch(
    kernel: Any,
    programs: int,
    args: tuple[Any, ...],
    constants: dict[str, Hashable],
    *,
    device: torch.device,
    arch: Arch,
    threads: int = THREADS,
) -> None:
    """Queue `kernel` on the device's current stream. Its constants are its last parameters."""
    if arch.backend != "cpu" and torch.cuda.current_device() != device.index:
        with torch.cuda.device(device):
            launch(kernel, programs, args, constants, device=device, arch=arch, threads=threads)
        return
    values: list[int] = []
    addresses: list[int] = []
    key = (kernel.fn, device.index, threads, flatten(args, values, addresses), *constants.items())
    words = array("q", values)
    if arch.backend == "cpu":
        queue = _in_interpreter(kernel, programs, args, constants, words)
    else:
        if (compiled := _compiled.get(key)) is None:
            compiled = _compiled[key] = build(kernel, args, constants, arch, threads)
        if arch.backend == "cuda" and cuda_launch.serves(compiled):
            queue = cuda_launch.bind(compiled, device.index, programs, words)
        else:
            queue = _through_triton(compiled, programs, args, constants, words)
    queue(raw_stream(device))
    if tape := TAPE.get():
        tape.steps.append(Launch(queue, words, addresses))
        tape.complete &= TensorDescriptor not in map(type, args)  # Its address is in no word.


def _through_triton(
    compiled: CompiledKernel,
    programs: int,
    args: tuple[Any, ...],
    constants: dict[str, Hashable],
    words: "array[int]",
) -> Callable[[int], None]:
    template, run = with_words(args, iter(words)), compiled[programs, 1, 1]  # It holds no tensor.
    return lambda stream: run(
        *with_words(template, iter(words)), *constants.values(), stream=stream
    )


def _in_interpreter(
    kernel: Any,
    programs: int,
    args: tuple[Any, ...],
    constants: dict[str, Hashable],
    words: "array[int]",
) -> Callable[[int], None]:
    template = with_words(args, iter(words))
    return lambda _: interpret(
        kernel, programs, lambda: _interpreted(with_words(template, iter(words))), constants
    )


def _interpreted(arg: Any) -> Any:
    if type(arg) in (int, float):
        return tl.full((), arg, tl.int64 if type(arg) is int else tl.float32)
    if isinstance(arg, tuple):
        return like(arg, [_interpreted(field) for field in arg])
    if isinstance(arg, Pointer):
        return _interpreted(arg.address).to(tl.pointer_type(TRITON_TYPES[arg.dtype]))
    return arg


def build(
    kernel: Any, args: tuple[Any, ...], constants: dict[str, Hashable], arch: Arch, threads: int
) -> CompiledKernel:
    """Compile the variant of `kernel` that these arguments pick. This needs no GPU."""
    if set(constants) != set(kernel.arg_names[len(args) :]):
        raise TypeError(
            f"{kernel.__name__} takes {kernel.arg_names}, "
            f"got {len(args)} arguments and the constants {list(constants)}"
        )
    values = {(kernel.arg_names.index(name),): value for name, value in constants.items()}
    hints: dict[tuple[int, ...], list[list[object]]] = {}

    def type_of(arg: Any, path: Any) -> Any:
        if type(arg) in (int, Address, float):
            return "fp32" if type(arg) is float else "i64"
        if isinstance(arg, tuple):
            return like(arg, [type_of(field, (*path, i)) for i, field in enumerate(arg)])
        if isinstance(arg, torch.Tensor | Pointer):
            if arg.data_ptr() % 16 == 0:
                hints[path] = [["tt.divisibility", 16]]
            return "*" + TRITON_TYPES[arg.dtype].name.replace("uint", "u").replace("int", "i")
        if isinstance(arg, TensorDescriptor):
            return mangle_type(arg)
        values[path] = arg
        return "constexpr"

    types = [*type_of(args, ()), *["constexpr"] * len(constants)]
    source = _Source(kernel, dict(zip(kernel.arg_names, types, strict=True)), values, hints)
    chip = int(arch.name.removeprefix("sm_")) if arch.backend == "cuda" else arch.name
    options = {
        "num_warps": threads // arch.warp_size,
        "num_stages": 1,  # Pipelining would move loads across the waits that guard them.
        "enable_fp_fusion": False,  # So that results have the same bits on every target.
    }
    if arch.backend == "cuda":
        # Left to itself, ptxas spills to make room for more programs than a grid ever has.
        options |= {"maxnreg": min((64 << 10) // threads, 255), "launch_pdl": arch.pdl}
    with compiling():
        triton_key()  # The first takes most of a second, which ranks must not spend in turn.
        with _compile_lock(f"{source.hash()}{options}"):
            return triton.compile(source, GPUTarget(arch.backend, chip, arch.warp_size), options)


@contextmanager
def _compile_lock(key: str) -> Iterator[None]:
    """Let one rank compile a variant while the others wait for it to reach Triton's cache."""
    folder = Path(triton.knobs.cache.dir, "symfuse-locks")
    with ExitStack() as held:
        with suppress(OSError, filelock.Timeout):  # Without the lock, work is only repeated.
            name = hashlib.sha256(key.encode()).hexdigest()
            held.enter_context(filelock.FileLock(folder / name, timeout=60))
        yield
