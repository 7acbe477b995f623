"""What planning sees of a tensor: its layout and its place, but none of its data."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)


@dataclass(frozen=True, repr=False)
class Buffer:
    """A view of one of a plan's tensors, with `torch.Tensor`'s names for what the two share.

    It cannot be read or written. So the only way to touch the tensor is a step of the plan.
    """

    slot: int
    """Which of the plan's tensors it views."""
    base: int
    """That tensor's address in the call being planned. Later calls have only its alignment, its
    place in the heap and its overlaps in common with it."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0
    """In bytes."""
    lazy: bool = False
    """Whether a conjugation or a negation is still to be applied to its memory."""
    requires_grad: bool = False

    @staticmethod
    def unplaced(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Buffer":
        """A shape and a type with no tensor behind them. No step can take it."""
        return Buffer(sys.maxsize, 0, tuple(shape), (0,) * len(shape), dtype, device)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.shape[0]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.numel() * self.itemsize

    @property
    def address(self) -> int:
        """Zero if it is empty."""
        return self.base + self.offset if self.numel() else 0

    @property
    def end(self) -> int:
        return self.address + extent(self.shape, self.strides) * self.itemsize

    def has_strides(self, strides: Sequence[int]) -> bool:
        pairs = zip(self.shape, self.strides, strides, strict=True)
        return not self.numel() or all(size == 1 or own == other for size, own, other in pairs)

    def is_contiguous(self) -> bool:
        return self.has_strides(row_major(self.shape))

    def is_dense(self, strides: Sequence[int] | None = None) -> bool:
        """Whether kernels can take it as it lies: row-major or with `strides`, and aligned."""
        laid_out = self.has_strides(strides or row_major(self.shape))
        return laid_out and self.address % 16 == 0 and not self.lazy

    def overlaps(self, other: "Buffer") -> bool:
        """Whether their extents meet."""
        return max(self.address, other.address) < min(self.end, other.end)

    def coincides(self, other: "Buffer") -> bool:
        return (self.address, self.nbytes, self.dtype) == (other.address, other.nbytes, other.dtype)

    def view(self, *shape: int) -> "Buffer":
        assert self.is_contiguous() and math.prod(shape) == self.numel()
        return replace(self, shape=shape, strides=row_major(shape))

    def as_matrix(self) -> "Buffer":
        """With its leading dimensions flattened to rows."""
        return self if self.dim() == 2 else self.view(math.prod(self.shape[:-1]), self.shape[-1])

    def retyped(self, dtype: torch.dtype) -> "Buffer":
        """Its memory as a flat run of another type."""
        assert self.is_contiguous()
        return replace(self, shape=(self.nbytes // dtype.itemsize,), strides=(1,), dtype=dtype)

    def to_front(self, dim: int) -> "Buffer":
        """`movedim(dim, 0)`."""
        if not dim:
            return self
        shape, strides = ((v[dim], *v[:dim], *v[dim + 1 :]) for v in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def expand(self, *shape: int) -> "Buffer":
        new = len(shape) - self.dim()
        kept = zip(self.shape, shape[new:], self.strides, strict=True)
        strides = (0,) * new + tuple(stride * (old == size) for old, size, stride in kept)
        return replace(self, shape=shape, strides=strides)

    def __getitem__(self, slices: slice | tuple[slice, ...]) -> "Buffer":
        shape, offset = [*self.shape], self.offset
        for dim, part in enumerate(slices if isinstance(slices, tuple) else (slices,)):
            kept = range(shape[dim])[part]
            assert kept.step == 1
            shape[dim] = len(kept)
            offset += kept.start * self.strides[dim] * self.itemsize
        return replace(self, shape=tuple(shape), offset=offset)

    def cut_from(self, tensor: torch.Tensor) -> torch.Tensor:
        """The real view, given the tensor in its slot."""
        if tensor.dtype != self.dtype:
            tensor = tensor.view(self.dtype)
        start = tensor.storage_offset() + self.offset // self.itemsize if self.numel() else 0
        return tensor.as_strided(self.shape, self.strides, start)


Buffers = Sequence[Buffer]
