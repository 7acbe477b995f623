"""Start-up: ranks agree on a context's shape, and map each other's memory."""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from symfuse.runtime.arch import DeviceLike, arch_of, resolve_device
from symfuse.runtime.device import layout
from symfuse.runtime.errors import MismatchError, SymfuseError, UnsupportedDeviceError
from symfuse.runtime.faults.presence import Presence
from symfuse.runtime.faults.status import RECORDS_BYTES, StatusPage, to_ns
from symfuse.runtime.faults.watchdog import open_contexts, watching
from symfuse.runtime.launch.parameters import Ints
from symfuse.runtime.memory import provider_for
from symfuse.runtime.memory.cpu import address_of
from symfuse.runtime.memory.heap import Heap, HeapSize
from symfuse.runtime.sizes import format_size
from symfuse.runtime.startup import links, topology, tuning
from symfuse.runtime.startup.communicator import Communicator
from symfuse.runtime.startup.rendezvous import Rendezvous
from symfuse.runtime.startup.sharing import Peers, share
from symfuse.runtime.startup.topology import Topology
from symfuse.runtime.version import __version__

HANDOVER = "SYMFUSE_NCCL_HANDOVER"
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
    may_span: bool = True
    """If not, ranks that cannot all share memory get an `UnsupportedDeviceError` that says why."""
    hands_over: bool = False
    """Whether NCCL is to get the calls at which it is faster."""


@dataclass(frozen=True)
class Span:
    """What ranks agree on instead, if they cannot all share memory."""

    topology: Topology
    programs: int
    ranks_per_gpu: int
    hardware: str
    device: torch.device
    nccl: bool
    loopback: bool
    """Whether all ranks are in one network namespace, so that nothing need listen beyond it."""
    isolated: list[int]
    """The ranks of nodes whose GPUs lack peer access. Each counts as a node."""
    obstacle: str
    """Why, if there are any."""


def connect(meeting: Rendezvous, settings: Settings) -> Communicator | Span:
    """Collective. Work that can fail runs inside `meeting.step`, so that it fails on all ranks."""
    presence = Presence(meeting.rank)
    try:
        return _connect(meeting, presence, settings)
    except BaseException:
        presence.close()  # Peers that still wait for this rank then stop.
        raise


def _connect(meeting: Rendezvous, presence: Presence, settings: Settings) -> Communicator | Span:
    rank, world_size, timeout = meeting.rank, meeting.world_size, settings.timeout

    with meeting.step("introduce") as introductions:
        sizes = HeapSize.of(settings.heap_size)
        _check_request(sizes.total, settings.programs)
        device = resolve_device(settings.device)
        arch = arch_of(device)
        provider = provider_for(device, arch)
        if sizes.total > provider.capacity:
            raise ValueError(
                f"heap_size must be at most {device}'s {format_size(provider.capacity)} of memory, "
                f"got {format_size(sizes.total)}"
            )
        introductions.offer = {
            "version": __version__,
            "heap_size": sizes.total,
            "workspace": sizes.workspace,
            "architecture": arch.name,
            "programs": settings.programs,
            HANDOVER: settings.hands_over,
            "node": topology.node_identity(),
            "network": topology.network_identity(),
            "user": topology.user_identity(),
            "nccl": dist.is_nccl_available(),
            "nccl shares": os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1",
            "name": provider.name,
            "gpu": provider.identity,
            "sm_count": provider.sm_count,
            "presence": presence.handle,
        }
    peers = introductions.results
    _check_agreement(peers)
    gpus = Counter(peer["gpu"] for peer in peers)
    ranks_per_gpu = max(gpus.values()) * bool(provider.identity)
    sharing = f", {ranks_per_gpu} ranks per GPU" if ranks_per_gpu > 1 else ""
    hardware = peers[0]["name"] + sharing
    programs = _budget(peers, ranks_per_gpu, settings.programs)
    sizes = sizes.for_programs(programs)
    nccl = ranks_per_gpu > 0 and all(
        peer["nccl"] and (ranks_per_gpu == 1 or peer["nccl shares"]) for peer in peers
    )
    loopback = len({peer["network"] for peer in peers}) == 1

    def span(nodes: Topology, isolated: list[int], obstacle: str) -> Span:
        presence.close()
        if not settings.may_span:
            raise UnsupportedDeviceError(obstacle or "the ranks are on several nodes")
        agreed = programs, ranks_per_gpu, hardware, device, nccl, loopback
        return Span(nodes, *agreed, isolated, obstacle)

    nodes = Topology.of([peer["node"] for peer in peers], rank)
    if (most := max(map(len, nodes.nodes))) > layout.MAX_RANKS:
        raise ValueError(
            f"a context has at most {layout.MAX_RANKS} ranks on a node, got {most}: "
            "make contexts on smaller process groups"
        )
    if len(nodes.nodes) > 1:
        return span(*_try_each_node(meeting, nodes, settings._replace(device=device)))

    ports = links.ask(device) if len(gpus) > 1 else None
    with ExitStack() as mappings:
        shared = share(meeting, presence, peers, provider, device, sizes.total, mappings)
        if isinstance(shared, str):
            return span(Topology.of(range(world_size), rank), [*range(world_size)], shared)

        with meeting.step("watch") as findings:
            exposed = provider.expose(address_of(shared.status), RECORDS_BYTES)
            records = mappings.enter_context(exposed)
            status = StatusPage(shared.status, rank, world_size, timeout, presence)
            mappings.enter_context(watching(status))
            findings.offer = {
                "ports": ports and links.answer(ports),
                "choices": rank == 0 and tuning.load(hardware, world_size, settings.algorithms),
            }

        buffers = sizes.workspace // (2 * world_size)
        programs = min(programs, buffers // _MIN_SLOT)
        addresses = [shared.probe.addresses[other] for other in range(world_size)]
        return Communicator(
            world_size=world_size,
            arch=arch,
            programs=programs,
            slot_bytes=buffers // programs // 256 * 256,
            ranks_per_gpu=ranks_per_gpu,
            hardware=hardware,
            choices=findings.results[0]["choices"],
            rank=rank,
            device=device,
            timeout_ns=to_ns(timeout),
            provider=provider,
            heap=Heap(shared.probe.heap, sizes),
            signal_region=shared.probe.signals,
            status=status,
            heaps=Ints(heap for heap, _ in addresses),
            signals=Ints(signals for _, signals in addresses),
            status_address=records,
            mappings=mappings.pop_all(),
            status_region=shared.status_region,
            links=links.links_among([finding["ports"] for finding in findings.results]),
            nccl=nccl,
            loopback=loopback,
        )


def _try_each_node(
    meeting: Rendezvous, nodes: Topology, settings: Settings
) -> tuple[Topology, list[int], str]:
    """Connect each with a small heap. The ranks of one that fails become nodes of their own."""
    with meeting.step("trial") as trials:
        if len(nodes.home) > 1:
            small = settings._replace(heap_size=MIN_HEAP, programs=1)
            trial = connect(meeting.among("trial", nodes.home), small)
            if isinstance(trial, Span):
                trials.offer = trial.obstacle
            else:
                trial.mappings.close()
                trial.status.leave(settings.timeout)
    failed = [node for node in nodes.nodes if trials.results[node[0]]]
    isolated = sorted(rank for node in failed for rank in node)
    firsts = {rank: node[0] for node in nodes.nodes if node not in failed for rank in node}
    identities = [firsts.get(rank, rank) for rank in range(meeting.world_size)]
    whys = (f"among ranks {[*it]}, counted from 0 here, {trials.results[it[0]]}" for it in failed)
    return Topology.of(identities, meeting.rank), isolated, next(whys, "")


def _check_request(heap_size: int, programs: int | None) -> None:
    if open_contexts() >= MAX_CONTEXTS:
        raise SymfuseError(f"a process has at most {MAX_CONTEXTS} open contexts: close some")
    if heap_size < MIN_HEAP:
        raise ValueError(f"heap_size must be at least 1MiB, got {heap_size} bytes")
    if programs is not None and not (type(programs) is int and 0 < programs <= layout.MAX_PROGRAMS):
        raise ValueError(f"programs must be from 1 to {layout.MAX_PROGRAMS}, got {programs!r}")


def _check_agreement(peers: Peers) -> None:
    first = peers[0]
    for rank, peer in enumerate(peers):
        for field in ("version", "heap_size", "workspace", "architecture", "programs", HANDOVER):
            if peer[field] != first[field]:
                raise MismatchError(
                    f"ranks disagree on {field}: rank 0 has {first[field]}, "
                    f"rank {rank} has {peer[field]}. All ranks need one release of symfuse, "
                    "one kind of GPU and the same options"
                )


def _budget(peers: Peers, ranks_per_gpu: int, requested: int | None) -> int:
    """Programs wait for their peer programs, so all of them must be resident at once."""
    resident: int = min(peer["sm_count"] for peer in peers) // max(ranks_per_gpu, 1)
    if requested and ranks_per_gpu and requested > resident:
        raise ValueError(
            f"programs={requested} could deadlock: only {resident} per rank are sure to be "
            f"resident. Use at most {resident}, or leave programs unset"
        )
    return requested or min(resident, layout.MAX_PROGRAMS)
