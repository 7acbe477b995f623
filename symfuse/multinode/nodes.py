"""What the steps of a call across nodes work with: this rank's node, and the network."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from symfuse.multinode.guard import Guard
from symfuse.runtime.calls import Planner, Request
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.errors import MismatchError
from symfuse.runtime.faults.recorder import Description
from symfuse.runtime.startup.topology import Topology

Payloads = dict[int, list[torch.Tensor]]
"""Contiguous tensors by peer."""

_logger = logging.getLogger("symfuse.hosts")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Nodes:
    def __init__(self, topology: Topology, local: NodeExecutor, guard: Guard, backend: str) -> None:
        self.topology, self.local, self.guard, self.backend = topology, local, guard, backend
        self.rank, self.world_size = topology.rank, len(topology.local_ranks)
        home = topology.home
        places = [home.index(rank) if rank in home else -1 for rank in range(self.world_size)]
        self.ranks_at_home = torch.tensor(places, device=local.group.device)
        """For each rank, its place on this node or -1."""
        self.call = ""
        """The latest call that has come to its roll call."""
        self._stamp = 0
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        if self.rank == 0 and message not in self._said:
            self._said.add(message)
            _logger.warning("symfuse: %s", message)

    def at_home(self, kind: type[Request], **arguments: Any) -> Any:
        """Make a call among the ranks of this node."""
        return self.local.run(kind, arguments)

    def agree(
        self, number: int, description: Description, pairs: Sequence[Sequence[int]] | None = None
    ) -> None:
        """Wait until every rank's host has come with this call.

        `pairs` are the sizes that this rank sends to each rank, and those that it expects.
        """
        self.call = f"call {number}, {description.call}"
        self._stamp = self.guard.stamp(number, description)
        announced = self.guard.call_roll(self.call, pairs[0] if pairs else 0)
        if pairs:
            for peer, (sent, expected) in enumerate(zip(announced, pairs[1], strict=True)):
                if sent != expected:
                    raise MismatchError(
                        f"in {self.call}, rank {peer} sends {sent}, "
                        f"but rank {self.rank} expects {expected} from it"
                    )
            self.guard.call_roll(self.call)  # Only the receiver can tell, so wait for its verdict.

    def exchange(self, sends: Payloads, receives: Payloads) -> None:
        """One trip over the network. All ranks of a node must make it, with peers or without."""
        sends, receives = (
            {peer: [as_bytes(tensor) for tensor in payload] for peer, payload in side.items()}
            for side in (sends, receives)
        )
        for source, target in zip(
            sends.pop(self.rank, ()), receives.pop(self.rank, ()), strict=True
        ):
            target.copy_(source)
        self.guard.transfer(self._stamp, sends, receives)

    def record(self, plan: Planner, nbytes: int) -> None:
        plan.record(self.backend if self.topology.is_flat else "two-level", nbytes)
