"""A kernel's arguments, as the kinds that pick its variant and the 64-bit words that it is passed.

Triton's own dispatcher costs more than a small collective, and recompiles when an integer turns
out to be 1 or a multiple of 16. Here an argument's kind alone picks the variant:

| argument | in the kernel |
|---|---|
| tensor, `Pointer` | pointer, known to be 16-byte aligned if it is |
| int, `Address`, float | int64, int64, float32 |
| `TensorDescriptor`, in no tuple and no repeated call | tensor descriptor |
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


class Address(int):
    """Where a tensor starts, for a kernel that wants it as an integer."""

    __slots__ = ()


class Ints(tuple[int, ...]):
    """A tuple of plain ints, whose kind is known without looking at each."""

    __slots__ = ()


def extent(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def flatten(arg: Any, words: list[int], addresses: list[int]) -> object:
    """Return `arg`'s kind. Append its words, and the places of those that are tensors."""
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
        return kind, *[flatten(field, words, addresses) for field in arg]
    if kind is Address:
        addresses.append(len(words))
        words.append(arg)
        return int
    if isinstance(arg, torch.Tensor | Pointer):
        addresses.append(len(words))
        words.append(arg.data_ptr())
        return arg.dtype, words[-1] % 16 == 0
    return (arg.base.dtype, *arg.block_shape) if kind is TensorDescriptor else arg


def with_words(arg: Any, words: Iterator[int]) -> Any:
    """Undo `flatten`, with the integers and addresses that `words` has now."""
    if type(arg) is float:
        next(words)
    elif type(arg) in (int, Address):
        return next(words)
    elif isinstance(arg, tuple):
        return like(arg, [with_words(field, words) for field in arg])
    elif isinstance(arg, torch.Tensor | Pointer):
        return Pointer(next(words), arg.dtype)
    return arg


def like(template: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    return type(template)(*fields) if hasattr(template, "_fields") else tuple(fields)
