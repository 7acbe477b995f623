"""`init`: from a freshly started process to a context."""

import contextlib
import math
import multiprocessing
import os
import socket
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from symfuse.api.context import Context
from symfuse.launchers.discovery import Placement, discover, marked_placement
from symfuse.launchers.rendezvous import excuse, meeting, roll_call
from symfuse.runtime import advice
from symfuse.runtime.errors import UnsupportedDeviceError
from symfuse.runtime.startup.rendezvous import Rendezvous


def init(
    heap_size: int | str = "256MiB",
    device: torch.device | str | int | None = None,
    timeout: float = 300.0,
    *,
    programs: int | None = None,
) -> Context:
    """Join all ranks of this job in a context. Collective.

    It works under `symfuse run`, torchrun, mpirun and srun, and as a single rank under plain
    `python`. It may be called again, before or after that context is closed.

    It uses the default process group if there is one. Otherwise it makes one, which lives until the
    last context that `init` returned on it closes.

    Args:
        heap_size: As for `Context`.
        device: By default, or with `"cuda"`, local rank `r` takes GPU `r` modulo the number of
            visible GPUs. `"cuda:2"` or `2` names one GPU. The GPU becomes the current device. With
            `"cpu"`, or by default if there is no GPU, the kernels run in Triton's interpreter.
        timeout: As for `Context`. It also bounds the wait for the other ranks to start.
        programs: As for `Context`.

    Returns:
        The context. Use it in a `with` block, or call its `close`.

    Raises:
        ValueError: The launcher's environment variables are incomplete, or contradict each other.
        SymfuseError: Any of the errors of `Context`.
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    with contextlib.ExitStack() as cleanup:
        if dist.is_initialized() and dist.group.WORLD not in _shared:
            store, device = None, select_device(device, _local_rank_in(dist.group.WORLD, timeout))
        else:
            shared = _shared.get(dist.group.WORLD) if dist.is_initialized() else None
            placement = shared.placement if shared else discover()
            device = select_device(device, placement.local_rank)
            store = cleanup.enter_context(_using_default_group(placement, device, timeout))
        ctx = Context(heap_size=heap_size, device=device, timeout=timeout, programs=programs)
        if store is not None:
            cleanup.callback(_excuse_the_dead, store, weakref.ref(ctx))
        ctx._on_close.enter_context(cleanup.pop_all())
    return ctx


def _local_rank_in(group: Any, timeout: float) -> int:
    """The launcher's, unless this node's ranks have inherited the same one, as from `mp.spawn`."""
    if (marked := marked_placement()) is None:
        return group.rank()
    if marked.world_size == group.size() and multiprocessing.parent_process() is None:
        return marked.local_rank  # With no exchange, since a peer may call `Context` instead.
    host = socket.gethostname()
    with Rendezvous(group, timeout).step("local ranks") as step:
        step.offer = [host, marked.local_rank]
    here = {rank: local for rank, (where, local) in enumerate(step.results) if where == host}
    distinct = len(set(here.values())) == len(here)
    return here[group.rank()] if distinct else list(here).index(group.rank())


@dataclass
class _Shared:
    """A default group that `init` made."""

    placement: Placement
    store: dist.Store
    end: contextlib.ExitStack
    users: int = 0


_shared: "weakref.WeakKeyDictionary[Any, _Shared]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _using_default_group(
    placement: Placement, device: torch.device, timeout: float
) -> Iterator[dist.Store]:
    """The store of the one that `init` makes, or has made."""
    if not dist.is_initialized():
        end = contextlib.ExitStack()
        store = end.enter_context(_default_group(placement, device, timeout))
        _shared[dist.group.WORLD] = _Shared(placement, store, end)
    shared = _shared[dist.group.WORLD]
    shared.users += 1
    with contextlib.ExitStack() as last:
        try:
            yield shared.store
        finally:
            shared.users -= 1
            if not shared.users:
                last.enter_context(shared.end)


def _excuse_the_dead(store: dist.Store, context: "weakref.ref[Context]") -> None:
    if ctx := context():  # A strong reference would keep a dropped context's memory.
        excuse(store, set(range(ctx.world_size)).difference(ctx.survivors()))


def select_device(wanted: torch.device | str | int | None, local_rank: int) -> torch.device:
    """Resolve `init`'s device argument, and make a GPU current."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted is None:
        wanted = "cuda" if gpus else "cpu"
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except RuntimeError as error:
        raise ValueError(
            f"{wanted!r} is not a device: use 'cpu', 'cuda' or a GPU's number"
        ) from error
    if device.type != "cuda":
        return device
    if (device.index or 0) >= gpus:
        raise UnsupportedDeviceError(
            f"cannot use {device}: this process sees {gpus} GPUs. {advice.NO_GPU}"
        )
    index = local_rank % gpus if device.index is None else device.index
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_backend(gpus: list[str]) -> str:
    """The default group's backend, given the identity of each rank's GPU ("" on the CPU)."""
    # NCCL refuses ranks that share a GPU. Gloo takes GPU tensors too, through host memory.
    if all(gpus) and len(set(gpus)) == len(gpus) and dist.is_nccl_available():
        return "cpu:gloo,cuda:nccl"
    return "gloo"


@contextlib.contextmanager
def _default_group(
    placement: Placement, device: torch.device, timeout: float
) -> Iterator[dist.Store]:
    # An index is no identity: a launcher may show each rank only its own GPU, as number 0.
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    with meeting(placement, timeout) as store, contextlib.ExitStack() as environment:
        ranks = roll_call(store, placement, {"host": socket.gethostname(), "gpu": gpu})
        if len({rank["host"] for rank in ranks}) == 1:
            for variable in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
                os.environ[variable] = "lo"
                environment.callback(os.environ.pop, variable, None)
        # Without a device_id, NCCL costs nothing until the user's first call to it.
        dist.init_process_group(
            choose_backend([rank["gpu"] for rank in ranks]),
            store=store,
            rank=placement.rank,
            world_size=placement.world_size,
        )
        group = dist.group.WORLD
        try:
            yield store
        finally:
            if dist.group.WORLD is group:  # the user may have destroyed or replaced it
                dist.destroy_process_group()
