"""What the vLLM and SGLang plugins share."""

import logging

import torch
import torch.distributed as dist

from symfuse.api.context import Context
from symfuse.integrations.contexts import REDUCIBLE, can_share_memory, open_context
from symfuse.runtime.version import __version__

_TIMEOUT = 600.0  # Seconds, as for NCCL. A peer may be loading weights or compiling.

# Groups that carry no collectives of a forward pass, and so are not worth a heap.
_IDLE_GROUPS = ("world", "inner_dp_world", "pp", "self_pp", "eplb")


def context_for_server(
    group: dist.ProcessGroup, device: torch.device, name: str, logger: logging.Logger
) -> Context | None:
    """The context of a server's group, such as "tp:0", or None on all its ranks. Collective.

    It is made with the group, so that the server counts the heap when it sizes its KV cache.
    """
    if group.size() == 1 or name.split(":")[0] in _IDLE_GROUPS:
        return None
    shareable = can_share_memory(group, device.type, _TIMEOUT)
    ctx = open_context(group, device, _TIMEOUT) if shareable else None
    if group.rank() == 0:
        if ctx:
            logger.info("symfuse %s serves group %s of %d ranks", __version__, name, group.size())
        else:
            logger.warning(
                "symfuse does not serve group %s: it needs up to 16 ranks on one node, "
                "with supported devices that can access each other",
                name,
            )
    return ctx


def can_move(ctx: Context, x: torch.Tensor) -> bool:
    return x.device == ctx.device


def can_reduce(ctx: Context, x: torch.Tensor) -> bool:
    return x.device == ctx.device and x.dtype in REDUCIBLE
