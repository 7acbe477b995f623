"""Start-up: ranks agree on a context's shape, and map each other's memory."""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from symfuse.runtime.arch import DeviceLike, arch_of, resolve_device
from symfuse.runtime.device import layout
from symfuse.runtime.errors import MismatchError, SymfuseError
from symfuse.runtime.faults.presence import Presence
from symfuse.runtime.faults.status import RECORDS_BYTES, StatusPage, status_bytes, to_ns
from symfuse.runtime.faults.watchdog import open_contexts, watching
from symfuse.runtime.launch.parameters import Ints
from symfuse.runtime.memory import provider_for
from symfuse.runtime.memory.cpu import HostRegion, address_of, map_host_region
from symfuse.runtime.memory.heap import Heap, HeapSize
from symfuse.runtime.memory.provider import Provider, Region
from symfuse.runtime.sizes import format_size
from symfuse.runtime.startup import topology, tuning
from symfuse.runtime.startup.communicator import Communicator
from symfuse.runtime.startup.rendezvous import Rendezvous
from symfuse.runtime.startup.topology import Topology
from symfuse.runtime.version import __version__

MIN_HEAP = 1 << 20
MAX_CONTEXTS = 128
_MIN_SLOT = 1 << 10


class Settings(NamedTuple):
    heap_size: int | str | HeapSize
    device: DeviceLike
    timeout: float
    programs: int | None
    algorithms: Collection[str]
    """The names that a tuning table may have."""


@dataclass(frozen=True)
class Span:
    """What ranks agree on instead, if they cannot all share memory."""

    topology: Topology
    heap_size: int
    programs: int
    ranks_per_gpu: int
    hardware: str
    device: torch.device
    nccl: bool
    loopback: bool
    """Whether all ranks are in one network namespace, so that nothing need listen beyond it."""
    isolated: list[int]
    """The ranks of nodes whose GPUs lack peer access. Each counts as a node."""


def connect(meeting: Rendezvous, settings: Settings) -> Communicator | Span:
    """Collective. Work that can fail runs inside `meeting.step`, so that it fails on all ranks."""
    presence = Presence(meeting.rank)
    try:
        return _connect(meeting, presence, settings)
    except BaseException:
        presence.close()  # Peers that still wait for this rank then stop.
        raise


def _connect(meeting: Rendezvous, presence: Presence, settings: Settings) -> Communicator | Span:
    heap_size, device_like, timeout, programs, algorithms = settings
    rank, world_size = meeting.rank, meeting.world_size

    with meeting.step("introduce") as introductions:
        size, workspace = sizes = HeapSize.of(heap_size)
        _check_request(size, programs)
        device = resolve_device(device_like)
        arch = arch_of(device)
        provider = provider_for(device, arch)
        if size > provider.capacity:
            raise ValueError(
                f"heap_size must be at most {device}'s {format_size(provider.capacity)} of memory, "
                f"got {format_size(size)}"
            )
        introductions.offer = {
            "version": __version__,
            "heap_size": size,
            "workspace": workspace,
            "architecture": arch.name,
            "programs": programs,
            "node": topology.node_identity(),
            "network": topology.network_identity(),
            "nccl": dist.is_nccl_available(),
            "nccl shares": os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1",
            "name": provider.name,
            "gpu": provider.identity,
            "sm_count": provider.sm_count,
            "presence": presence.handle,
        }
    peers = introductions.results
    _check_agreement(peers)
    ranks_per_gpu = max(Counter(peer["gpu"] for peer in peers).values()) * bool(provider.identity)
    sharing = f", {ranks_per_gpu} ranks per GPU" if ranks_per_gpu > 1 else ""
    hardware = peers[0]["name"] + sharing
    programs = _budget(peers, ranks_per_gpu, programs)

    nodes, isolated = _survey(meeting, peers, provider)
    if len(nodes.nodes) > 1:
        presence.close()
        nccl = ranks_per_gpu > 0 and all(
            peer["nccl"] and (ranks_per_gpu == 1 or peer["nccl shares"]) for peer in peers
        )
        loopback = len({peer["network"] for peer in peers}) == 1
        return Span(
            nodes, size, programs, ranks_per_gpu, hardware, device, nccl, loopback, isolated
        )
    buffers = workspace // (2 * world_size)
    programs = min(programs, buffers // _MIN_SLOT)

    with meeting.step("greet"):
        presence.greet([peer["presence"] for peer in peers])
        meeting.is_gone = presence.is_gone

    with meeting.step("allocate") as allocations:
        heap = provider.allocate(size)
        signals = provider.allocate(layout.signal_bytes(world_size), signals=True)
        secrets = {"heap": heap.handle, "signals": signals.handle}
        status_region = HostRegion(status_bytes(world_size)) if rank == 0 else None
        if status_region:
            secrets["status"] = status_region.handle
            allocations.offer = tuning.load(hardware, world_size, algorithms)
        # Any user may be able to read the store, and a GPU's handle is all it takes to map memory.
        presence.confide(secrets)
    # All memory was zeroed before its handle was confided.
    handles = [presence.secrets_of(other) for other in range(world_size)]

    with ExitStack() as mappings:

        def attach(own: Region, field: str) -> Ints:
            return Ints(
                own.address if other == rank else mappings.enter_context(provider.attach(h[field]))
                for other, h in enumerate(handles)
            )

        with meeting.step("attach"):
            heaps, all_signals = attach(heap, "heap"), attach(signals, "signals")
            memory = map_host_region(handles[0]["status"])
            records = mappings.enter_context(provider.expose(address_of(memory), RECORDS_BYTES))
            status = StatusPage(memory, rank, world_size, timeout, presence)
            mappings.enter_context(watching(status))

        return Communicator(
            world_size=world_size,
            arch=arch,
            programs=programs,
            slot_bytes=buffers // programs // 256 * 256,
            ranks_per_gpu=ranks_per_gpu,
            hardware=hardware,
            choices=allocations.results[0],
            rank=rank,
            device=device,
            timeout_ns=to_ns(timeout),
            provider=provider,
            heap=Heap(heap, sizes),
            signal_region=signals,
            status=status,
            heaps=heaps,
            signals=all_signals,
            status_address=records,
            mappings=mappings.pop_all(),
            status_region=status_region,
        )


def _survey(
    meeting: Rendezvous, peers: list[dict[str, Any]], provider: Provider
) -> tuple[Topology, list[int]]:
    """Which ranks can share memory, and those that are on one node and yet cannot."""
    nodes = [peer["node"] for peer in peers]
    if (most := max(Counter(nodes).values())) > layout.MAX_RANKS:
        raise ValueError(f"a context has at most {layout.MAX_RANKS} ranks on a node, got {most}")
    with meeting.step("reach") as reach:
        near = (peer["gpu"] for peer in peers if peer["node"] == nodes[meeting.rank])
        reach.offer = all(map(provider.can_reach, near))
    divided = {node for node, whole in zip(nodes, reach.results, strict=True) if not whole}
    isolated = [rank for rank, node in enumerate(nodes) if node in divided]
    identities = [rank if node in divided else node for rank, node in enumerate(nodes)]
    return Topology.of(identities, meeting.rank), isolated


def _check_request(heap_size: int, programs: int | None) -> None:
    if open_contexts() >= MAX_CONTEXTS:
        raise SymfuseError(f"a process has at most {MAX_CONTEXTS} open contexts: close some")
    if heap_size < MIN_HEAP:
        raise ValueError(f"heap_size must be at least 1MiB, got {heap_size} bytes")
    if programs is not None and not (type(programs) is int and 0 < programs <= layout.MAX_PROGRAMS):
        raise ValueError(f"programs must be from 1 to {layout.MAX_PROGRAMS}, got {programs!r}")


def _check_agreement(peers: list[dict[str, Any]]) -> None:
    first = peers[0]
    for rank, peer in enumerate(peers):
        for field in ("version", "heap_size", "workspace", "architecture", "programs"):
            if peer[field] != first[field]:
                raise MismatchError(
                    f"ranks disagree on {field}: rank 0 has {first[field]}, "
                    f"rank {rank} has {peer[field]}"
                )


def _budget(peers: list[dict[str, Any]], ranks_per_gpu: int, requested: int | None) -> int:
    """Programs wait for their peer programs, so all of them must be resident at once."""
    resident: int = min(peer["sm_count"] for peer in peers) // max(ranks_per_gpu, 1)
    if requested and ranks_per_gpu and requested > resident:
        raise ValueError(
            f"programs={requested} could deadlock: only {resident} per rank are sure to be resident"
        )
    return requested or min(resident, layout.MAX_PROGRAMS)
