"""`sglang serve` with no collectives. Each process that it spawns imports this again."""

from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_GROUP = "sglang.srt.distributed.parallel_state.GroupCoordinator"


def _all_reduce(original: object, group: Any, input_: torch.Tensor) -> torch.Tensor:
    return input_


def _all_gather(original: object, group: Any, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return torch.cat([input_] * group.world_size, dim)


HookRegistry.register(f"{_GROUP}.all_reduce", _all_reduce, HookType.AROUND)
HookRegistry.register(f"{_GROUP}.all_gather", _all_gather, HookType.AROUND)

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
