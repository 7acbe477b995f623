"""What a user can ask of a group of the "symfuse" backend."""

from typing import Any

import torch.distributed as dist

from symfuse.api.context import Context
from symfuse.integrations.backend.group import NAME, Group
from symfuse.runtime.arch import resolve_device
from symfuse.runtime.errors import UnsupportedDeviceError
from symfuse.runtime.torch_private import never_compiled


def _ours(group: dist.ProcessGroup | None) -> Group:
    if group is None and (group := dist.group.WORLD) is None:
        raise ValueError(f"there is no default process group: call init_process_group({NAME!r})")
    if not isinstance(group, Group):
        raise TypeError(
            f"group must be a process group of the {NAME!r} backend that has this rank, got "
            f"{group!r}. symfuse.Context(group) makes a context on any other"
        )
    return group


@never_compiled
def group_context(group: dist.ProcessGroup | None = None) -> Context:
    """The context of a group of the "symfuse" backend, by default of the default group.

    Collective if the group has not run a kernel yet. Destroying the group closes the context.
    """
    ours = _ours(group)
    ctx = ours.ctx or ours.context(resolve_device(None))
    if ctx is None:
        raise UnsupportedDeviceError(
            "this group runs on NCCL or Gloo alone: a context needs up to 16 ranks on one node, "
            "with supported devices that can access each other"
        )
    return ctx


def group_stats(group: dist.ProcessGroup | None = None) -> dict[str, dict[str, Any]]:
    """Like `Context.stats`, with the further paths "nccl" and "gloo". Not collective."""
    ours = _ours(group)
    stats = ours.ctx.stats() if ours.ctx else {}
    for (operation, path), count in ours.fallback.paths.copy().items():
        entry = stats.setdefault(operation, {"calls": 0, "bytes": 0, "paths": {}})
        entry["calls"] += count
        entry["bytes"] += ours.fallback.nbytes[operation, path]
        entry["paths"][path] = entry["paths"].get(path, 0) + count  # Some are handed over.
    return stats
