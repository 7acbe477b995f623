"""Dividing a GPU's SMs among groups that run at the same time.

A program keeps its SM while it waits for its peers. If one group filled the GPU on one rank and
another group on the next, neither could go on. So all groups' programs must fit at once, with an
SM to spare for the work that comes before a call.
"""

import dataclasses
import logging
import os
import threading
from collections import Counter

import torch

from symfuse.api.context import Context
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.launch.streams import StreamOrder
from symfuse.runtime.startup.rendezvous import Rendezvous

_USUAL = 32
"""With fewer SMs, a large all-reduce of ordinary tensors is slower than NCCL's on as many."""

_logger = logging.getLogger(__name__)
_lock = threading.Lock()
_taken: Counter[torch.device] = Counter()


def take_share(ctx: Context, timeout: float) -> bool:
    """Confine a context that has made no call to SMs of its own, until it closes. Collective.

    It is False on every rank if some rank has too few left.
    """
    executor = ctx._executor
    assert isinstance(executor, NodeExecutor)
    comm, device, share = executor.comm, ctx.device, 0

    def keep(sms: int) -> None:
        nonlocal share
        with _lock:
            _taken[device] -= share - sms
            share = sms

    ctx._on_close.callback(keep, 0)
    with _lock:  # Another thread may be opening another group.
        free = comm.provider.sm_count // max(comm.ranks_per_gpu, 1) - _taken[device]
        share = _wanted(free, comm.programs)
        _taken[device] += share
    with Rendezvous(ctx.group, timeout).step("SMs") as step:
        step.offer = share
    keep(min(step.results))
    if not share:
        _logger.warning(
            "symfuse leaves this group to its usual backend: too few SMs are left for it. "
            "Destroy groups that are no longer in use, or lower SYMFUSE_PROGRAMS"
        )
        return False
    slot_bytes = comm.slot_bytes * comm.programs // share // 256 * 256
    executor._comm = dataclasses.replace(comm, programs=share, slot_bytes=slot_bytes)
    executor.streams = StreamOrder(device)  # It need not keep in order with other groups.
    return True


def _wanted(free: int, programs: int) -> int:
    """A third of what is left, so that there is some for many more groups."""
    chosen = os.environ.get("SYMFUSE_PROGRAMS")
    share = programs if chosen else min(programs, _USUAL, max(free // 3, 1))
    return share if share < free else 0
