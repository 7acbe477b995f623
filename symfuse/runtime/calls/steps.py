"""A plan, and the kinds of step that it is made of.

A plan's tensors are numbered by *slot*: the call's own come first, then those that it makes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symfuse.runtime.errors import NoMemoryError
from symfuse.runtime.faults.recorder import Description
from symfuse.runtime.launch.buffers import Buffer
from symfuse.runtime.launch.kernels import Bound

Tensors = list[Any]
Action = Callable[[Tensors, list[int], int], None]
"""It takes the tensors and their addresses by slot, and a raw stream."""
Maker = Callable[[Tensors], Any]

SIGNATURE = -1
"""The last slot has the call's signature for an address, and None for a tensor."""


class Plan(NamedTuple):
    preparation: list[Action]
    """The steps before the first one that meets a peer. An error there only refuses the call."""
    steps: list[Action]
    blanks: Tensors
    """What the slots after the call's own start with."""
    blank_addresses: list[int]
    description: Description
    record: tuple[tuple[str, str], int] | None
    """For the statistics: the operation and its algorithm, and its bytes."""
    borrows_workspace: bool
    written: list[int]
    """The slots of the caller's tensors that change."""
    outputs: Maker
    result: Maker


class Step(NamedTuple):
    action: Action
    slots: frozenset[int] = frozenset()
    """The tensors that it touches."""
    meets_peers: bool = False
    provides: frozenset[int] = frozenset()
    """Those of them that it brings, so that nothing need allocate them."""


def launch(bound: Bound, signature_word: int | None = None) -> Step:
    queue, words, buffers = bound
    places = [(word, buffer.slot, buffer.offset) for word, buffer in buffers]
    if signature_word is not None:
        places.append((signature_word, SIGNATURE, 0))

    def action(_: Tensors, addresses: list[int], stream: int) -> None:
        for word, slot, offset in places:
            words[word] = addresses[slot] + offset
        queue(stream)

    return Step(action, frozenset(buffer.slot for _, buffer in buffers), signature_word is not None)


def allocate(buffer: Buffer) -> Step:
    slot, shape, strides = buffer.slot, buffer.shape, buffer.strides
    dtype, device, needs_memory = buffer.dtype, buffer.device, buffer.numel() > 0

    def action(tensors: Tensors, addresses: list[int], _: int) -> None:
        tensors[slot] = tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        addresses[slot] = address = tensor.data_ptr() if type(tensor) is Tensor else 0
        if needs_memory and not address:
            raise NoMemoryError(
                "symfuse cannot run under FakeTensorMode or a torch.func transform: "
                "call it outside them, on real tensors"
            )

    return Step(action)


def release(slot: int) -> Step:
    def action(tensors: Tensors, *_: object) -> None:
        tensors[slot] = None

    return Step(action)


def with_lifetimes(steps: list[Step], temporaries: dict[int, Buffer], kept: set[int]) -> list[Step]:
    """Allocate each temporary for just the steps that touch it. Results are `kept` throughout."""
    provided = {slot for step in steps for slot in step.provides}
    waiting = temporaries.keys() - provided
    last = {slot: index for index, step in enumerate(steps) for slot in step.slots}
    whole = [allocate(temporaries[slot]) for slot in sorted(waiting & kept)]
    waiting -= kept
    for index, step in enumerate(steps):
        whole += [allocate(temporaries[slot]) for slot in sorted(waiting & step.slots)]
        waiting -= step.slots
        whole.append(step)
        if index + 1 < len(steps):
            done = (step.slots & temporaries.keys()) - kept
            whole += [release(slot) for slot in done if last[slot] == index]
    return whole
