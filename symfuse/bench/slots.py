"""Copies of one call's tensors, cut from a contender's memory at the same places on every rank."""

import math
from typing import NamedTuple

import torch

from symfuse.runtime.sizes import round_up

Slot = dict[str, torch.Tensor]

_ALIGNMENT = 512  # as PyTorch's allocator


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def slot_bytes(specs: dict[str, Spec]) -> int:
    return sum(round_up(spec.nbytes, _ALIGNMENT) for spec in specs.values())


class Slots:
    def __init__(self, arena: torch.Tensor, specs: dict[str, Spec], copies: int) -> None:
        stride = slot_bytes(specs)
        table = arena[: copies * stride].view(copies, stride)
        self.all: list[Slot] = [{} for _ in range(copies)]
        self._bytes = {}
        offset = 0
        for name, spec in specs.items():
            self._bytes[name] = table[:, offset : offset + spec.nbytes]
            tensors = self._bytes[name].view(spec.dtype).unflatten(1, spec.shape)
            for slot, tensor in zip(self.all, tensors, strict=True):
                slot[name] = tensor
            offset += round_up(spec.nbytes, _ALIGNMENT)

    def reset(self, inputs: Slot) -> None:
        """Give every slot these inputs, and outputs that no right result looks like."""
        for name, copies in self._bytes.items():
            if name in inputs:
                copies.copy_(inputs[name].reshape(-1).view(torch.uint8))
            else:
                copies.fill_(0xFF)  # NaN in most float types
