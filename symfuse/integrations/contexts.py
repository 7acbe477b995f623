"""Contexts for programs that do not know of symfuse, and what those contexts can take."""

import logging
import os
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist

from symfuse.api.context import Context
from symfuse.comms.reduction import DTYPES
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.device.layout import MAX_RANKS
from symfuse.runtime.errors import SymfuseError, UnsupportedDeviceError
from symfuse.runtime.launch.streams import StreamOrder
from symfuse.runtime.startup.connect import HANDOVER, Settings
from symfuse.runtime.startup.rendezvous import Rendezvous
from symfuse.runtime.startup.topology import node_identity

REDUCIBLE = frozenset(DTYPES)

_logger = logging.getLogger(__name__)
_orders: "weakref.WeakValueDictionary[torch.device, StreamOrder]" = weakref.WeakValueDictionary()


def can_share_memory(group: dist.ProcessGroup, device_type: str, timeout: float) -> bool:
    """Whether the ranks are few enough, on one node, and on one type of device. Collective."""
    if group.size() > MAX_RANKS:
        return False
    with Rendezvous(group, timeout).step("survey") as survey:
        survey.offer = [node_identity(), device_type]
    return all(offer == survey.offer for offer in survey.results)


class _OnOneNode(Context):
    """Where the ranks cannot share memory, the program's usual backend is the better one."""

    def _adjust(self, settings: Settings) -> Settings:
        if (handover := os.environ.get(HANDOVER) or "0") not in ("0", "1"):
            raise ValueError(f"{HANDOVER} must be 0 or 1, got {handover!r}")
        return settings._replace(may_span=False, hands_over=handover == "1")


def _say_why_not(reason: str) -> None:
    _logger.warning(
        "symfuse leaves this group to its usual backend: %s. `symfuse doctor` tells more", reason
    )


def open_context(
    group: dist.ProcessGroup,
    device: torch.device,
    timeout: float,
    default_heap: Any = "256MiB",
    say_why_not: Callable[[str], None] = _say_why_not,
) -> Context | None:
    """A context, or None on every rank if symfuse cannot run on these devices. Collective.

    Rank 0 then says why.
    """
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise SymfuseError("a group's first collective cannot be captured: warm up before capture")
    programs = os.environ.get("SYMFUSE_PROGRAMS")
    if programs and not programs.isdecimal():
        raise ValueError(f"SYMFUSE_PROGRAMS must be a number of programs, got {programs!r}")
    try:
        ctx = _OnOneNode(
            group,
            heap_size=os.environ.get("SYMFUSE_HEAP_SIZE") or default_heap,
            device=device,
            timeout=timeout,
            programs=int(programs) if programs else None,
        )
    except UnsupportedDeviceError as error:
        if group.rank() == 0:
            say_why_not(str(error))
        return None
    executor = cast(NodeExecutor, ctx._executor)
    # Each group may fill the GPU with waiting programs. On different streams, two groups could
    # then starve each other, so all of them keep one order.
    executor.streams = _orders.setdefault(ctx.device, executor.streams)
    return ctx


def close_context(ctx: Context) -> None:
    """Like `ctx.close`, but it soon stops waiting: a peer need not destroy its group at all."""
    status = ctx._executor.comm.status if ctx._executor.is_open() else None
    ctx._close(quietly=True)
    if status and not status.reported:
        status.raise_if_failed()
