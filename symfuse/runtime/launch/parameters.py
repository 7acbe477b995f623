"""A kernel's arguments, as the kinds that pick its variant and the 64-bit words that it is passed.

Triton's own dispatcher costs more than a small collective, and recompiles when an integer turns
out to be 1 or a multiple of 16. Here an argument's kind alone picks the variant:

| argument | in the kernel |
|---|---|
| `Buffer`, `Pointer` | pointer, known to be 16-byte aligned if it is |
| int, `Address`, float | int64, int64, float32 |
| `Tma`, in no tuple | TMA tensor descriptor |
| tuple, named tuple | the same, field by field |
| anything else, and every keyword | compile-time constant |
"""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from symfuse.runtime.launch.buffers import Buffer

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
    """A fixed address with an element type."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@dataclass(frozen=True)
class Address:
    """Where a buffer starts, for a kernel that wants it as an integer."""

    of: Buffer


@dataclass(frozen=True)
class Tma:
    """A row-major matrix that Hopper's copy engine loads a block at a time."""

    matrix: Buffer
    block: tuple[int, int]

    def descriptor(self, address: int) -> TensorDescriptor:
        shape, base = self.matrix.shape, Pointer(address, self.matrix.dtype)
        return TensorDescriptor(base, list(shape), [shape[1], 1], list(self.block))


class Ints(tuple[int, ...]):
    """A tuple of plain ints, whose kind is known without looking at each."""

    __slots__ = ()


Places = list[tuple[int, Buffer]]
"""Each word that holds a buffer's address, with that buffer."""


def flatten(arg: Any, words: list[int], places: Places) -> object:
    """Return `arg`'s kind. Append its words, and the places of its buffers."""
    kind = type(arg)
    if kind is int:
        words.append(arg)
        return int
    if kind is Ints:
        words += arg
        return kind, len(arg)
    if kind is float:
        words.append(ctypes.c_uint32.from_buffer(ctypes.c_float(arg)).value)
        return float
    if isinstance(arg, tuple):
        return kind, *[flatten(field, words, places) for field in arg]
    if kind is Address:
        flatten(arg.of, words, places)
        return int
    if kind is Tma:
        return flatten(arg.matrix, words, places), arg.block
    if kind is Buffer and arg.address:
        places.append((len(words), arg))
    if kind is Buffer or kind is Pointer:
        words.append(arg.address)
        return arg.dtype, arg.address % 16 == 0
    return (arg.base.dtype, *arg.block_shape) if kind is TensorDescriptor else arg


def with_words(arg: Any, words: Iterator[int]) -> Any:
    """Undo `flatten`, with the integers and addresses that `words` has now."""
    if type(arg) is float:
        next(words)
    elif type(arg) in (int, Address):
        return next(words)
    elif isinstance(arg, tuple):
        return like(arg, [with_words(field, words) for field in arg])
    elif isinstance(arg, Buffer | Pointer):
        return Pointer(next(words), arg.dtype)
    elif isinstance(arg, Tma):
        return arg.descriptor(next(words))
    return arg


def like(template: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    return type(template)(*fields) if hasattr(template, "_fields") else tuple(fields)
