"""What a rank knows once it is connected to the other ranks of its node."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch

from symfuse.runtime.arch import Arch
from symfuse.runtime.faults.status import StatusPage
from symfuse.runtime.launch.parameters import Ints
from symfuse.runtime.memory.heap import Heap
from symfuse.runtime.memory.provider import Provider, Region
from symfuse.runtime.startup import tuning
from symfuse.runtime.startup.links import Links


@dataclass(frozen=True)
class Communicator:
    """Grids and algorithms follow from the agreed fields only."""

    # Agreed:
    world_size: int
    arch: Arch
    programs: int
    slot_bytes: int
    """The size of a staging buffer: what a program can stream to one peer between two barriers."""
    ranks_per_gpu: int
    hardware: str
    choices: tuning.Choices

    # This rank's own:
    rank: int
    device: torch.device
    timeout_ns: int
    provider: Provider
    heap: Heap
    signal_region: Region
    status: StatusPage
    heaps: Ints
    """Every rank's heap, at the address that this rank's kernels use. Likewise the next two."""
    signals: Ints
    status_address: int
    mappings: ExitStack
    """Closing it unmaps all that this rank does not own, and stops the watchdog."""
    status_region: Region | None = None
    """Rank 0 has it, so that processes outside the context can still map the status page."""

    # Agreed too:
    links: Links | None = None
    """None if the ranks are on one device, or the driver does not tell."""
    nccl: bool = False
    """Whether NCCL could serve these ranks."""
    loopback: bool = False
    """Whether they are in one network namespace."""

    @property
    def link_gbps(self) -> float:
        return self.links.gbps if self.links else self.arch.link_gbps
