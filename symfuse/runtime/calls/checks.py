"""Checks of tensor arguments."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from symfuse.runtime.calls.key import buffer_of
from symfuse.runtime.launch.buffers import Buffer, extent


def check_tensor(
    name: str,
    tensor: object,
    device: torch.device | None,
    *,
    dtypes: Sequence[torch.dtype] = (),
    shape: Sequence[int] | None = None,
) -> None:
    if isinstance(tensor, Tensor):
        tensor = buffer_of(name, tensor)
    if not isinstance(tensor, Buffer):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")
    if dtypes and tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
    if shape is not None and tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {list(shape)}")


def check_writable(name: str, buffer: Buffer) -> None:
    if buffer.numel() and _overlaps_itself(buffer):
        raise ValueError(
            f"{name} is an expanded or overlapping view, so its elements share memory: "
            "pass a tensor of its own, such as its clone()"
        )


def _overlaps_itself(buffer: Buffer) -> bool:
    if buffer.numel() > extent(buffer.shape, buffer.strides):
        return True
    steps = sorted(zip(buffer.strides, buffer.shape, strict=True))
    # A stride that clears all smaller dimensions repeats them at other addresses.
    while steps and (steps[-1][1] == 1 or steps[-1][0] > sum(s * (n - 1) for s, n in steps[:-1])):
        steps.pop()
    places = np.zeros(1, np.int64)
    for stride, size in steps:  # The rest interleave, which only `as_strided` can bring about.
        places = np.add.outer(places, stride * np.arange(size)).ravel()
    return len(np.unique(places)) < len(places)
