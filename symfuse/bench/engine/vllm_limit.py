"""A worker of vLLM that imports this has no collectives. Its tokens are wrong, but on time."""

from typing import Any

import torch
from vllm.distributed.parallel_state import GroupCoordinator

from symfuse.runtime.sizes import ceil_div


class WithoutCollectives:
    """For `--worker-extension-cls`, which is how a worker comes to import this."""


def _all_reduce(group: Any, input_: torch.Tensor) -> torch.Tensor:
    return input_


def _all_gather(group: Any, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return torch.cat([input_] * group.world_size, dim)


def _all_gatherv(group: Any, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
    """This rank's rows over and over, so that the experts have as much to do."""
    if not isinstance(input_, torch.Tensor):
        return [_all_gatherv(group, x, dim, sizes) for x in input_]
    rows = sum(sizes) if sizes else len(input_) * group.world_size
    return input_.repeat(ceil_div(rows, len(input_)), *[1] * (input_.dim() - 1))[:rows]


def _reduce_scatterv(
    group: Any, input_: torch.Tensor, dim: int = 0, sizes: list[int] | None = None
) -> torch.Tensor:
    return input_[: sizes[group.rank_in_group] if sizes else len(input_) // group.world_size]


def _reduce_scatterv_into_output(
    group: Any, input_: torch.Tensor, output: torch.Tensor, **_: object
) -> torch.Tensor:
    return output.copy_(input_[: len(output)])


GroupCoordinator.all_reduce = _all_reduce
GroupCoordinator.all_gather = _all_gather
GroupCoordinator.all_gatherv = _all_gatherv
GroupCoordinator.reduce_scatterv = _reduce_scatterv
GroupCoordinator.reduce_scatterv_into_output = _reduce_scatterv_into_output
