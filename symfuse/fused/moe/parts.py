"""Joining a checkpoint's tensors into stacks, in the type that they came in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from symfuse.runtime.calls import check_tensor

Part = Tensor | Sequence[Tensor]
"""A stack with the expert first, or a tensor for each expert."""


def join(device: torch.device | None, **parts: Part | None) -> Tensor | None:
    """`[E, rows of all parts, ...]`, or None if all are. A lone number counts as one row."""
    given = {name: _each(name, part) for name, part in parts.items() if part is not None}
    if not given:
        return None
    if missing := parts.keys() - given.keys():
        raise ValueError(f"{min(given)} is given, so {min(missing)} must be too")
    (leader, firsts), *_ = given.items()
    first, count = firsts[0], len(firsts)
    for name, tensors in given.items():
        if len(tensors) != count:
            raise ValueError(f"{leader} has {count} experts, but {name} has {len(tensors)}")
        for index, tensor in enumerate(tensors):
            check_tensor(f"{name}[{index}]", tensor, None, dtypes=[first.dtype], shape=first.shape)
    shape = first.shape or (1,)
    whole = first.new_empty((count, len(given), *shape), device=device)
    for place, tensors in enumerate(given.values()):
        for index, tensor in enumerate(tensors):
            whole[index, place].copy_(tensor.detach())
    return whole.flatten(1, 2)


def _each(name: str, part: Part) -> list[Tensor]:
    if not (isinstance(part, Sequence) or (isinstance(part, Tensor) and part.dim())):
        raise TypeError(f"{name} must be a stack or a list of tensors, got {type(part).__name__}")
    if not len(part):
        raise ValueError(f"{name} has no experts")
    check_tensor(f"{name}[0]", part[0], None)
    return [*part]
