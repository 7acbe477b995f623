"""Compiling and launching Triton kernels.

Triton's own dispatcher costs more than a small collective, and recompiles when an integer turns
out to be 1 or a multiple of 16. Here an argument's kind alone picks the variant:

| argument | in the kernel |
|---|---|
| tensor, `Pointer` | pointer, known to be 16-byte aligned if it is |
| int, float | int64, float32 |
| `TensorDescriptor`, outside any tuple | tensor descriptor |
| tuple, named tuple | the same, field by field |
| anything else, and every keyword | compile-time constant |
"""

import hashlib
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from symfuse.runtime.arch import Arch
from symfuse.runtime.interpreter import interpret

THREADS = 256
"""Threads per program, unless a launch says otherwise."""

TRITON_TYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.int64: tl.int64,
    torch.int32: tl.int32,
    torch.int16: tl.int16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    # Triton cannot name these on every architecture, so kernels see their bytes.
    torch.bool: tl.uint8,
    torch.float8_e4m3fn: tl.uint8,
    torch.float8_e4m3fnuz: tl.uint8,
    torch.float8_e8m0fnu: tl.uint8,
}


@dataclass(slots=True)
class Pointer:
    """An address with an element type: a reinterpreted tensor, without the cost of a view."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class Ints(tuple[int, ...]):
    """A tuple of plain ints, whose kind is known without looking at each."""

    __slots__ = ()


class _Source(ASTSource):  # type: ignore[misc]
    def hash(self) -> str:
        # Triton's key misses constants that kernels reach as attributes, such as `layout.STATE`.
        return f"{super().hash()}-{_package_digest()}"


@cache
def _package_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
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
    if arch.backend == "cpu":
        interpret(kernel, programs, lambda: _interpreted(args), constants)
    elif torch.cuda.current_device() != device.index:
        with torch.cuda.device(device):
            launch(kernel, programs, args, constants, device=device, arch=arch, threads=threads)
    else:
        key = (kernel.fn, device.index, threads, _kind(args), *constants.items())
        if (compiled := _compiled.get(key)) is None:
            compiled = _compiled[key] = build(kernel, args, constants, arch, threads)
        compiled[programs, 1, 1](*args, *constants.values())


def _kind(arg: Any) -> object:
    kind = type(arg)
    if kind is int or kind is float:
        return kind
    if kind is Ints:
        return kind, len(arg)
    if isinstance(arg, tuple):
        return kind, *map(_kind, arg)
    if isinstance(arg, torch.Tensor | Pointer):
        return arg.dtype, arg.data_ptr() % 16 == 0
    return (arg.base.dtype, *arg.block_shape) if kind is TensorDescriptor else arg


def _like(template: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    return type(template)(*fields) if hasattr(template, "_fields") else tuple(fields)


def _interpreted(arg: Any) -> Any:
    if type(arg) in (int, float):
        return tl.full((), arg, tl.int64 if type(arg) is int else tl.float32)
    if isinstance(arg, tuple):
        return _like(arg, [_interpreted(field) for field in arg])
    if isinstance(arg, torch.Tensor | Pointer):
        return _interpreted(arg.data_ptr()).to(tl.pointer_type(TRITON_TYPES[arg.dtype]))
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
        if type(arg) in (int, float):
            return "i64" if type(arg) is int else "fp32"
        if isinstance(arg, tuple):
            return _like(arg, [type_of(field, (*path, i)) for i, field in enumerate(arg)])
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
        options |= {"maxnreg": min((64 << 10) // threads, 255), "launch_pdl": arch.dependent_launch}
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
