"""The steps in which the ranks of one node allocate memory, map each other's, and try it."""

import mmap
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from symfuse.runtime.faults.presence import Presence
from symfuse.runtime.faults.status import status_bytes
from symfuse.runtime.memory.cpu import HostRegion, map_host_region
from symfuse.runtime.memory.provider import Provider
from symfuse.runtime.startup.descriptors import passed
from symfuse.runtime.startup.probe import MISSED, Probe
from symfuse.runtime.startup.rendezvous import Rendezvous

Peers = list[dict[str, Any]]
"""Every rank's introduction."""


class Shared(NamedTuple):
    probe: Probe
    status: mmap.mmap
    status_region: HostRegion | None
    """Rank 0 has it."""


def share(
    meeting: Rendezvous,
    presence: Presence,
    peers: Peers,
    provider: Provider,
    device: torch.device,
    heap_size: int,
    mappings: ExitStack,
) -> Shared | str:
    """Collective. Closing `mappings` unmaps the peers. If any pair fails, all ranks get why."""
    rank, ranks = meeting.rank, range(meeting.world_size)
    with meeting.step("reach") as reach:
        reach.offer = _known_obstacle(peers, rank, provider)
    if any(reach.results):
        return _summarise(reach.results)

    strangers = [other for other in ranks if peers[other]["user"] != peers[rank]["user"]] or None
    with passed(meeting, "presence", [presence.handle], strangers) as local, meeting.step("greet"):
        presence.greet([peer["presence"] for peer in peers], local)
        meeting.is_gone = presence.is_gone

    with meeting.step("allocate"):
        probe = Probe(provider, device, rank, len(ranks), heap_size)
        mappings.callback(probe.unmap)
        status_region = HostRegion(status_bytes(len(ranks))) if rank == 0 else None
        own = [region.handle for region in (probe.heap, probe.signals, status_region) if region]
        # Any user may be able to read the store, and a GPU's handle is all it takes to map memory.
        presence.confide(own)

    # All memory was zeroed before its handle was confided.
    with passed(meeting, "memory", own, strangers) as local, meeting.step("write"):
        handles = [[*map(local, presence.secrets_of(other))] for other in ranks]
        status = map_host_region(handles[0].pop())
        probe.write(handles)

    with meeting.step("read") as verdicts:
        probe.read()
        verdicts.offer = probe.failure
    if not any(verdicts.results):
        return Shared(probe, status, status_region)

    with meeting.step("unmap"):  # No memory is freed while a peer has it mapped.
        probe.check_device(meeting.timeout / 2)
        mappings.close()
    return _summarise(verdicts.results)


def _known_obstacle(peers: Peers, rank: int, provider: Provider) -> str | None:
    own = peers[rank]
    for other, peer in enumerate(peers):
        if other != rank and not provider.can_reach(peer["gpu"]):
            return f"has no peer access to the GPU of rank {other}, says the driver"
        if peer["user"] != own["user"] and peer["network"] != own["network"]:
            return f"shares neither a user namespace nor a network namespace with rank {other}"
    return None


def _summarise(failures: list[str | None]) -> str:
    """A rank that could not write explains what others then missed, so it comes first."""
    told = [f"rank {rank} {failure}" for rank, failure in enumerate(failures) if failure]
    told.sort(key=lambda text: MISSED in text)
    return "; ".join(told[:2] + [f"and {len(told) - 2} more"] * (len(told) > 2))
