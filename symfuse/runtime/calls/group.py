"""What a request knows of its ranks."""

from dataclasses import dataclass

import torch

from symfuse.runtime.arch import Arch
from symfuse.runtime.startup.topology import Topology


@dataclass(frozen=True)
class Group:
    name: str
    """Its context's."""
    rank: int
    world_size: int
    device: torch.device
    arch: Arch
    topology: Topology

    @staticmethod
    def on_one_node(
        name: str, rank: int, world_size: int, device: torch.device, arch: Arch
    ) -> "Group":
        return Group(name, rank, world_size, device, arch, Topology.of([0] * world_size, rank))
