"""Which ranks share memory, and which of them stands in for a rank of another node."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


def node_identity() -> str:
    """Equal in processes that can map each other's memory, which they find by process id.

    Names and network namespaces do not count: containers may differ in both and still share.
    """
    return _namespace("pid")


def network_identity() -> str:
    """Equal in processes that can reach each other on loopback."""
    return _namespace("net")


def user_identity() -> str:
    """Equal in processes of a node that may open each other's files through /proc."""
    return _namespace("user") if os.path.exists("/proc/self/ns/user") else ""


def _namespace(kind: str) -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink(f'/proc/self/ns/{kind}')}"


@dataclass(frozen=True)
class Topology:
    nodes: tuple[tuple[int, ...], ...]
    """Each node's ranks, ascending. Nodes are in the order of their lowest ranks."""
    rank: int

    @classmethod
    def of(cls, identities: Sequence[Hashable], rank: int) -> "Topology":
        nodes: dict[Hashable, list[int]] = {}
        for other, identity in enumerate(identities):
            nodes.setdefault(identity, []).append(other)
        return cls(tuple(map(tuple, nodes.values())), rank)

    @cached_property
    def local_ranks(self) -> dict[int, int]:
        return dict(sorted((rank, i) for node in self.nodes for i, rank in enumerate(node)))

    def node_of(self, rank: int) -> tuple[int, ...]:
        return next(node for node in self.nodes if rank in node)

    @cached_property
    def home(self) -> tuple[int, ...]:
        return self.node_of(self.rank)

    def proxy(self, node: tuple[int, ...], rank: int) -> int:
        """The rank of `node` through which its traffic with `rank` passes. At home, that rank."""
        return node[self.local_ranks[rank] % len(node)]

    @cached_property
    def proxies(self) -> list[int]:
        """This rank's, one on each node."""
        return [self.proxy(node, self.rank) for node in self.nodes]

    def clients_on(self, node: tuple[int, ...]) -> list[list[int]]:
        """For each rank of `node`, the ranks whose proxy it is."""
        clients: list[list[int]] = [[] for _ in node]
        for rank, local_rank in self.local_ranks.items():
            clients[local_rank % len(node)].append(rank)
        return clients

    @cached_property
    def home_clients(self) -> list[list[int]]:
        return self.clients_on(self.home)

    @cached_property
    def clients(self) -> list[int]:
        """This rank's, itself among them."""
        return self.home_clients[self.local_ranks[self.rank]]

    @cached_property
    def by_proxy(self) -> list[int]:
        """All ranks, in the order of their proxies on the first node."""
        return [rank for clients in self.clients_on(self.nodes[0]) for rank in clients]

    @cached_property
    def is_even(self) -> bool:
        return len({len(node) for node in self.nodes}) == 1

    @property
    def is_flat(self) -> bool:
        """Whether no two ranks share memory."""
        return len(self.nodes) == len(self.local_ranks)
