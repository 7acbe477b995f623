"""Compiling, while an engine starts, every kernel that its later batches will need.

An engine warms up with a few batch sizes. Each call that it makes then stands for the same call
with any number of rows, whose kernels the ranks compile between them in the background.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import torch

from symfuse.api.context import Context
from symfuse.api.warm_up import row_counts
from symfuse.comms.all_to_all import AllToAll
from symfuse.comms.reduce_scatter import ReduceScatter
from symfuse.fused.moe.to_ranks import DispatchToRanks
from symfuse.runtime.calls import Buffer, Request
from symfuse.runtime.calls.key import Found, buffer_of, walk
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.calls.planning import make_request
from symfuse.runtime.calls.survey import Variant
from symfuse.runtime.launch.background import Background
from symfuse.runtime.launch.buffers import row_major

_HAVE_ROWS = ("x", "residual", "y", "topk_rows", "topk_weights", "shared_output")
_IMMATERIAL = ("out", "residual_out", "sizes")
"""Kernels are the same wherever they write, and unequal shards take those of equal ones."""
_VECTOR_BYTES = 16
_FLAT_LENGTH = 1 << 26


class Rehearsal:
    def __init__(self, ctx: Context, max_rows: int) -> None:
        self._executor, self._max_rows = cast(NodeExecutor, ctx._executor), max_rows
        self._seen: set[Hashable] = set()
        self._weights: set[int] = set()
        self._variants: dict[Hashable, Variant] = {}
        self._background = Background()
        self._executor.observer = self._observe

    @property
    def fused_sites(self) -> int:
        """Each norm has a weight of its own, also in a graph that came from a cache."""
        return len(self._weights)

    def finish(self) -> None:
        """Load all those kernels."""
        try:
            for variant in self._variants.values():
                variant.load()
        finally:
            self.stop()

    def stop(self) -> None:
        self._executor.observer = None
        self._background.stop()

    def _observe(self, kind: type[Request], arguments: dict[str, Any]) -> None:
        with suppress(TypeError, ValueError, RuntimeError):  # The call itself will say why.
            weight = arguments.get("norm_weight", arguments.get("weight"))
            if isinstance(weight, torch.Tensor):
                self._weights.add(weight.data_ptr())
            if kind is DispatchToRanks:  # Like `combine`, it has the same kernels for any batch.
                return
            x = arguments.get("x", arguments.get("topk_rows"))
            if not isinstance(x, torch.Tensor) or self._executor.group.arch.backend == "cpu":
                return
            arguments = {name: it for name, it in arguments.items() if name not in _IMMATERIAL}
            likeness: list[Any] = [kind, *arguments]
            tensors: Found = {}
            walk(arguments.values(), likeness, tensors, 0)
            likeness += [(tensor.shape[1:], tensor.dtype) for tensor in tensors.values()]
            if tuple(likeness) not in self._seen and x.dim():
                self._seen.add(tuple(likeness))
                self._rehearse(kind, arguments, tensors)

    def _rehearse(self, kind: type[Request], arguments: dict[str, Any], tensors: Found) -> None:
        group = self._executor.group
        buffers = {
            identity: _apart(buffer_of("a tensor", tensor), slot)
            for slot, (identity, tensor) in enumerate(tensors.items())
        }
        request: Any = make_request(kind, group, arguments, buffers, 0)
        for rows in self._row_counts(request.x if "x" in arguments else request.term):
            other = _with_rows(request, rows)
            for key, variant in self._executor.variants_of(other, [*buffers.values()]).items():
                if key not in self._variants:
                    if len(self._variants) % group.world_size == group.rank:
                        self._background.start(variant.compile)
                    self._variants[key] = variant

    def _row_counts(self, x: Buffer) -> Iterator[int]:
        """Kernels differ by the size of the message, and by the power of two that divides it."""
        row_bytes = math.prod(x.shape[1:]) * x.itemsize
        whole = _VECTOR_BYTES // math.gcd(row_bytes, _VECTOR_BYTES)
        if x.dim() == 1 and x.dtype.is_floating_point:  # Rows of some width, flattened.
            yield from (n * whole for n in row_counts(max(len(x), _FLAT_LENGTH) // whole))
            return
        for rows in row_counts(max(self._max_rows, len(x))):
            yield from {rows // whole * whole + (whole >> k) for k in range(whole.bit_length())}
            yield rows


def _apart(buffer: Buffer, slot: int) -> Buffer:
    """It can then grow without meeting another."""
    return replace(buffer, slot=slot, base=1 << 61 | slot << 48 | buffer.base % 16)


def _with_rows(request: Any, rows: int) -> Request:
    """Where the rows are divided among the ranks, `rows` is each rank's share."""
    changes: dict[str, Any] = {}
    if isinstance(request, ReduceScatter | AllToAll) and request.axis == 0:
        rows *= request.group.world_size
    for name in _HAVE_ROWS:
        if buffer := getattr(request, name, None):
            shape = (rows, *buffer.shape[1:])
            changes[name] = replace(buffer, shape=shape, strides=row_major(shape))
    return replace(request, **changes)
