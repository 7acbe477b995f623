"""From a value with buffers in it to the same with real tensors, in each call."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from symfuse.runtime.calls.steps import SIGNATURE, Maker
from symfuse.runtime.launch.buffers import Buffer


@dataclass(frozen=True)
class Late:
    """In a result, a value that each call computes."""

    compute: Callable[[], object]


class Makers:
    """`slots` has a buffer for all of each tensor: so far the call's own, and later the plan's."""

    def __init__(self, slots: list[Buffer]) -> None:
        self._slots, self._arguments = slots, len(slots)
        self.fixed: dict[int, Tensor] = {}
        """By slot, the tensors that are the same in every call."""

    def of(self, value: Any, used: set[int], detach: bool = False) -> Maker:
        """A function from a call's tensors to `value`. The slots of its buffers join `used`."""
        if isinstance(value, Buffer):
            used.add(value.slot)
            return self._of_buffer(value, detach and value.slot < self._arguments)
        if isinstance(value, Late):
            return lambda _: value.compute()
        (parts, build), own = _taken_apart(value), set[int]()
        makers = [self.of(part, own, detach) for part in parts]
        used |= own
        if not own:
            return lambda _: value
        if len(parts) > 1 and not detach and all(p is None or p in self._slots for p in parts):
            pick = operator.itemgetter(*(SIGNATURE if p is None else p.slot for p in parts))
            return lambda tensors: build(pick(tensors))  # The usual result, in one step.
        return lambda tensors: build([make(tensors) for make in makers])

    def _of_buffer(self, buffer: Buffer, detach: bool) -> Maker:
        slot = buffer.slot
        if slot in self.fixed:
            with torch.inference_mode(False):  # A later call may write to it outside that mode.
                view = buffer.cut_from(self.fixed[slot])
            return lambda _: view
        whole: Maker = (lambda held: held[slot].detach()) if detach else operator.itemgetter(slot)
        if buffer == self._slots[slot]:
            return whole
        return lambda tensors: buffer.cut_from(whole(tensors))


def _taken_apart(value: Any) -> tuple[Sequence[Any], Callable[[Iterable[Any]], Any]]:
    """The parts of a container that may have buffers, and how to build such a one from parts."""
    kind = type(value)
    if kind is list or kind is tuple:
        return value, kind
    if dataclasses.is_dataclass(kind):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        parts = [*value] if hasattr(kind, "_fields") else []
    return parts, lambda new: kind(*new)
