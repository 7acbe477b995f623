"""What an operation does on the device, noted so that `repeat.py` can do it again."""

from array import array
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from symfuse.runtime.faults.recorder import Description


@dataclass(slots=True)
class Launch:
    queue: Callable[[int], None]
    """Takes a raw stream, and passes the kernel what `words` holds at that time."""
    words: "array[int]"
    addresses: list[int]
    """The places of the words that are tensors."""
    description: Description | None = None
    """What the signature stands for, in a kernel that meets its peers."""


class TorchCall(NamedTuple):
    function: Callable[..., object]
    tensors: tuple[torch.Tensor, ...]


@dataclass(slots=True)
class Tape:
    steps: list[Launch | TorchCall] = field(default_factory=list)
    scratch: list[torch.Tensor] = field(default_factory=list)
    unread: list[torch.Tensor] = field(default_factory=list)
    borrowed: range = range(0)
    """The workspace's addresses, if the call has borrowed it."""
    record: tuple[str, str, int] | None = None
    """For the statistics: the operation, its path and its bytes."""
    complete: bool = True


TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)


def scratch(tensor: torch.Tensor) -> torch.Tensor:
    """Say that a new, uninitialised tensor is touched only by what is on the tape."""
    if tape := TAPE.get():
        tape.scratch.append(tensor)
    return tensor


def unread(argument: torch.Tensor) -> None:
    """Say that only this argument's form matters to this rank."""
    if tape := TAPE.get():
        tape.unread.append(argument)


def on_tape(function: Callable[..., object], *tensors: torch.Tensor) -> None:
    """Have PyTorch do a step of the work. `function` must touch these tensors alone."""
    function(*tensors)
    if tape := TAPE.get():
        tape.steps.append(TorchCall(function, tensors))


def off_tape() -> None:
    """Say that the call does something to an argument or a result that the tape does not hold."""
    if tape := TAPE.get():
        tape.complete = False
