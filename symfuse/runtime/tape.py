"""What an operation does on the device, noted so that `repeat.py` can do it again."""

from array import array
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from symfuse.runtime.recorder import Description


@dataclass(slots=True)
class Launch:
    queue: Callable[[int], None]
    """Takes a raw stream, and passes the kernel what `words` holds at that time."""
    words: "array[int]"
    addresses: list[int]
    """The places of the words that are tensors."""
    description: Description | None = None
    """What the signature stands for, in a kernel that meets its peers."""


@dataclass(slots=True)
class Tape:
    launches: list[Launch] = field(default_factory=list)
    scratch: list[torch.Tensor] = field(default_factory=list)
    record: tuple[str, str, int] | None = None
    """For the statistics: the operation, its path and its bytes."""
    complete: bool = True


TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)


def scratch_like(tensor: torch.Tensor) -> torch.Tensor:
    """An uninitialised tensor that only this operation's kernels touch."""
    scratch = torch.empty_like(tensor)
    if tape := TAPE.get():
        tape.scratch.append(scratch)
    return scratch


def off_tape() -> None:
    """Say that PyTorch, rather than a kernel, writes to an argument or a result."""
    if tape := TAPE.get():
        tape.complete = False
