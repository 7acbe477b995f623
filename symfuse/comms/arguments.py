"""Checking arguments, and bringing tensors into the one form that kernels take.

That form is dense and 16-byte aligned, with the dimension of the collective in front.
"""

import operator
from collections.abc import Sequence

import torch

from symfuse.runtime.call import Call
from symfuse.runtime.launch.parameters import extent
from symfuse.runtime.sizes import shard_range


def check_tensor(
    name: str,
    tensor: object,
    device: torch.device | None,
    *,
    dtypes: Sequence[torch.dtype] = (),
    shape: Sequence[int] | None = None,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a strided tensor, got {tensor.layout}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")
    if dtypes and tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
    if shape is not None and tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {list(shape)}")


def check_dim(x: torch.Tensor, dim: int) -> int:
    """`dim` as a non-negative index."""
    if not -x.dim() <= operator.index(dim) < x.dim():
        raise ValueError(f"dim={dim} is out of range for x of shape {list(x.shape)}")
    return dim % x.dim()


def check_sizes(name: str, sizes: Sequence[int], world_size: int) -> tuple[int, ...]:
    if isinstance(sizes, torch.Tensor) and not sizes.is_cpu:
        raise TypeError(f"{name} must be host integers, got a tensor on {sizes.device}")
    try:
        checked = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, got {sizes!r}") from None
    if len(checked) != world_size or min(checked) < 0:
        raise ValueError(
            f"{name} must have a non-negative size for each of {world_size} ranks, got {sizes}"
        )
    return checked


def split_sizes(name: str, sizes: Sequence[int], total: int, world_size: int) -> tuple[int, ...]:
    """Checked sizes that divide `total` among the ranks."""
    checked = check_sizes(name, sizes, world_size)
    if sum(checked) != total:
        raise ValueError(f"{name} add up to {sum(checked)}, but x has {total} along that dimension")
    return checked


def gather_sizes(call: Call, sizes: Sequence[int] | None, own: int) -> tuple[int, ...]:
    """Every rank's size in a gather to which this rank brings `own`."""
    rank, world_size = call.comm.rank, call.comm.world_size
    checked = (own,) * world_size if sizes is None else check_sizes("sizes", sizes, world_size)
    if checked[rank] != own:
        raise ValueError(f"sizes[{rank}] is {checked[rank]}, but x has {own} along that dimension")
    return checked


def shard_sizes(total: int, world_size: int) -> tuple[int, ...]:
    ranges = (shard_range(total, world_size, rank) for rank in range(world_size))
    return tuple(stop - start for start, stop in ranges)


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _addressable(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and not (tensor.is_conj() or tensor.is_neg())


def dense(x: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """`x` in the kernels' form. It is copied only if need be."""
    if dim:
        x = x.movedim(dim, 0)
    if x.is_contiguous() and _addressable(x):
        return x
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def heap_offset(call: Call, tensor: torch.Tensor) -> int | None:
    """Where peers find their counterpart of `tensor`, or None if it is not on the heap."""
    return call.comm.heap.offset_of(tensor) if tensor.numel() else 0


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors' extents meet."""
    start = max(a.data_ptr(), b.data_ptr())
    return start < min(a.data_ptr() + extent(a), b.data_ptr() + extent(b))


def coincide(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.nbytes == b.nbytes and a.dtype == b.dtype


class Output:
    """A result. Kernels write `buffer`, which is the caller's tensor wherever that is safe.

    `reads` are the kernel's inputs: it may overwrite one exactly, but not in part. `strides`
    are for a buffer that is not row-major.
    """

    __slots__ = ("_dim", "_target", "buffer")

    def __init__(
        self,
        name: str,
        given: torch.Tensor | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        *,
        dim: int = 0,
        reads: Sequence[torch.Tensor | None] = (),
        strides: Sequence[int] | None = None,
    ) -> None:
        self._dim, self._target = dim, given
        if given is not None:
            check_tensor(name, given, device, dtypes=(dtype,), shape=shape)
            self.buffer = given.movedim(dim, 0) if dim else given
            if _writable(self.buffer, strides, reads):
                self._target = given if dim else None
                return
            if any(n > 1 and step == 0 for n, step in zip(shape, given.stride(), strict=True)):
                raise ValueError(f"{name} is an expanded view, so its elements share memory")
        if strides is not None:
            self.buffer = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        else:
            shape = (shape[dim], *shape[:dim], *shape[dim + 1 :]) if dim else shape
            self.buffer = torch.empty(shape, dtype=dtype, device=device)

    def deliver(self) -> torch.Tensor:
        """After the launch: the tensor that the caller gets."""
        result = self.buffer.movedim(0, self._dim) if self._dim else self.buffer
        if self._target is None:
            return result.contiguous() if self._dim else result
        self._target.detach().copy_(result)  # A copy onto itself launches nothing.
        return self._target


def _writable(
    tensor: torch.Tensor, strides: Sequence[int] | None, reads: Sequence[torch.Tensor | None]
) -> bool:
    laid_out = tensor.is_contiguous() if strides is None else tensor.stride() == tuple(strides)
    clash = any(x is not None and overlap(tensor, x) and not coincide(tensor, x) for x in reads)
    return laid_out and _addressable(tensor) and not clash
