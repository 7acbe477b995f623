"""The cost model that picks an algorithm. It sees only agreed values, so all ranks pick alike."""

from typing import NamedTuple

from symfuse.comms.plan import Route, packet_programs, packet_tile_bytes
from symfuse.runtime import tuning
from symfuse.runtime.call import Call
from symfuse.runtime.fabric import Fabric
from symfuse.runtime.sizes import ceil_div

_TRIP_US = 1.0
_FENCE_US = 1.2
_MEMORY_GBPS = 1500.0  # Of a copy, counting each byte once.


class Cost(NamedTuple):
    """What an algorithm spends on one rank."""

    trips: int
    """One-way trips, one after another. A barrier is one; a remote read is two."""
    fences: int
    link_bytes: float
    """Sent to peers."""
    staged_bytes: float = 0
    """Copied out of the workspace."""

    def microseconds(self, fabric: Fabric) -> float:
        memory = _MEMORY_GBPS / max(fabric.ranks_per_gpu, 1)
        link = memory if fabric.ranks_per_gpu == fabric.world_size else fabric.arch.link_gbps
        latency = self.trips * _TRIP_US + self.fences * _FENCE_US
        return latency + (self.link_bytes / link + self.staged_bytes / memory) / 1e3


def packets_cost(fabric: Fabric, longest_bytes: int, sent_bytes: float) -> Cost:
    """Tags double the bytes, and each round is a trip."""
    rounds = ceil_div(longest_bytes, packet_programs(fabric) * packet_tile_bytes(fabric))
    return Cost(max(rounds, 1), 0, 2 * sent_bytes, 2 * sent_bytes)


def scatter_cost(route: Route, scattered_bytes: float) -> Cost:
    """Pulling takes an entry barrier, a round trip and an exit barrier. Mail takes a copy."""
    return Cost(4, 2, scattered_bytes) if route.pull else Cost(1, 1, *[scattered_bytes] * 2)


def two_shot_cost(route: Route, scattered_bytes: float, gathered_bytes: float) -> Cost:
    """Two barriers. Pulling adds a round trip; a mailbox adds a copy."""
    staged = scattered_bytes * (not route.pull) + gathered_bytes * (not route.push)
    return Cost(2 + 2 * route.pull, 2, scattered_bytes + gathered_bytes, staged)


def off_heap(name: str) -> str:
    """Why the direct algorithm cannot serve."""
    return f"{name} must be a heap tensor, contiguous and 16-byte aligned"


def choose(call: Call, forced: str | None, nbytes: int, costs: dict[str, Cost | str]) -> str:
    """The forced, tuned or cheapest algorithm. A string in `costs` says why one cannot serve."""
    fabric = call.fabric
    able = {name: cost for name, cost in costs.items() if isinstance(cost, Cost)}
    if forced is not None:
        if forced not in able:
            reason = costs.get(forced, f"it has {', '.join(map(repr, costs))}")
            raise ValueError(f"{call.operation} cannot use algorithm={forced!r}: {reason}")
        choice = forced
    else:
        key = f"{call.operation}/{'heap' if 'direct' in able else 'ordinary'}"
        choice = tuning.lookup(fabric.choices, key, nbytes) or ""
        if choice not in able:
            choice = min(able, key=lambda name: able[name].microseconds(fabric))
    call.record(choice, nbytes)
    return choice
