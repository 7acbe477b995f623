"""A worker of vLLM that imports this has no collectives. Its tokens are wrong, but on time."""

from typing import Any

import torch
from vllm.distributed.parallel_state import GroupCoordinator


class WithoutCollectives:
    """For `--worker-extension-cls`, which is how a worker comes to import this."""


def _all_reduce(group: Any, input_: torch.Tensor) -> torch.Tensor:
    return input_


def _all_gather(group: Any, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return torch.cat([input_] * group.world_size, dim)


GroupCoordinator.all_reduce = _all_reduce
GroupCoordinator.all_gather = _all_gather
