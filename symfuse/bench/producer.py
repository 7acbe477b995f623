"""The GEMM that a collective follows in a model."""

import functools

import torch

from symfuse.bench.case import Call
from symfuse.bench.slots import Slot

_DEPTH = 256


class Producer:
    """Writes a slot's `x`. Its left side picks rows of its right side, so the result is exact."""

    def __init__(self, x: torch.Tensor, rows: int) -> None:
        x, depth = x.view(rows, -1), max(_DEPTH, rows)
        self._left = torch.eye(rows, depth, dtype=x.dtype, device=x.device)
        # In the layout of a linear layer's weight.
        self._right = x[torch.arange(depth, device=x.device) % rows].T.contiguous().T

    def bind(self, slot: Slot) -> Call:
        out = slot["x"].view(len(self._left), -1)
        return functools.partial(torch.mm, self._left, self._right, out=out)
