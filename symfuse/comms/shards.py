"""How a tensor is divided among the ranks, from a call's checked `dim` and sizes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from symfuse.comms.schedule import Parts
from symfuse.runtime.calls import Buffer, Group, Out, Request


class AlongDim(Request):
    """A collective that splits or joins `x` along one dimension."""

    x: Buffer
    dim: int = 0
    out: Out = None
    algorithm: str | None = None

    @property
    def axis(self) -> int:
        return self.axis_of("dim", operator.index(self.dim))

    def axis_of(self, name: str, dim: int) -> int:
        """A dimension of `x` as a checked, non-negative index."""
        if not -self.x.dim() <= dim < self.x.dim():
            raise ValueError(f"{name}={dim} is out of range for x of shape {list(self.x.shape)}")
        return dim % self.x.dim()

    @property
    def length(self) -> int:
        return self.x.shape[self.axis]

    def resized(self, length: int) -> tuple[int, ...]:
        """The shape of `x` with another length."""
        return (*self.x.shape[: self.axis], length, *self.x.shape[self.axis + 1 :])

    def parts(self, sizes: Sequence[int], unit: int = 1) -> Parts:
        """Of dense `x` or its like, in elements times `unit`."""
        return Parts.adjacent([math.prod(self.resized(size)) * unit for size in sizes])

    def terms(self) -> dict[str, object]:
        return super().terms() | {"dim": self.axis}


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


def split_sizes(
    name: str, sizes: Sequence[int] | None, total: int, group: Group
) -> tuple[int, ...]:
    """Checked sizes that divide `total` among the ranks: by `shard_range` if there are none."""
    if sizes is None:
        return shard_sizes(total, group.world_size)
    checked = check_sizes(name, sizes, group.world_size)
    if sum(checked) != total:
        raise ValueError(f"{name} add up to {sum(checked)}, but x has {total} along that dimension")
    return checked


def gather_sizes(sizes: Sequence[int] | None, own: int, group: Group) -> tuple[int, ...]:
    """Every rank's checked size in a gather to which this rank brings `own`."""
    rank, world_size = group.rank, group.world_size
    checked = (own,) * world_size if sizes is None else check_sizes("sizes", sizes, world_size)
    if checked[rank] != own:
        raise ValueError(f"sizes[{rank}] is {checked[rank]}, but x has {own} along that dimension")
    return checked


def shard_sizes(total: int, world_size: int) -> tuple[int, ...]:
    """Those of `shard_range`. Like the next two, it takes symbolic sizes, and checks nothing."""
    each = (total + world_size - 1) // world_size
    starts = [torch.sym_min(rank * each, total) for rank in range(world_size + 1)]
    return tuple(map(operator.sub, starts[1:], starts))


def own_size(sizes: Sequence[int] | None, total: int, group: Group) -> int:
    """This rank's share of a scatter."""
    return _count((shard_sizes(total, group.world_size) if sizes is None else sizes)[group.rank])


def gathered_size(sizes: Sequence[int] | None, own: int, group: Group) -> int:
    return own * group.world_size if sizes is None else sum(map(_count, sizes))


def _count(size: Any) -> int:
    return size if isinstance(size, torch.SymInt) else operator.index(size)  # type: ignore[return-value]
