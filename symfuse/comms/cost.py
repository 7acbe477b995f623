"""The cost model: from what an algorithm spends to an estimate of its time."""

import math
from typing import NamedTuple

from symfuse.comms.rounds import round_bytes
from symfuse.comms.schedule import Route
from symfuse.runtime.calls import Communicator
from symfuse.runtime.sizes import ceil_div

# Fitted to 2, 4 and 8 ranks on one H100. These four grow with the ranks that share the GPU.
_LAUNCH_US = 0.5
_TRIP_US = 0.04
_FENCE_US = 0.22
_COPY_US = 0.1
_FLUSH_US = 1.8  # A fence costs this too.
_LINK_US = 1.0  # And a trip or a fence over a link this: an estimate.
_MEMORY_GBPS = 1300.0  # Of a copy that is partly in the L2, counting each byte once.
_PROGRAM_GBPS = 47.0
_STAGING_GBPS = 3200.0  # The workspace is mostly in the L2.
_ONE_SHOT_BYTES = 5 << 20  # On one GPU. Beyond that, two shots are faster even at two ranks.


class Cost(NamedTuple):
    """What an algorithm spends on one rank."""

    trips: int
    """One-way trips, one after another. A barrier is one; a remote read is two."""
    fences: int
    link_bytes: float
    """Sent to peers."""
    copies: int = 0
    """Out of the workspace or the packet buffers, one after another."""
    staged_bytes: float = 0
    """In those copies."""
    launches: int = 1
    serial_bytes: float = 0
    """That pass through one program, however many others are idle."""

    def microseconds(self, comm: Communicator) -> float:
        sharing, linked = max(comm.ranks_per_gpu, 1), comm.ranks_per_gpu < comm.world_size
        link = comm.link_gbps if linked else _MEMORY_GBPS / sharing
        moving_ns = self.link_bytes / link + self.staged_bytes * sharing / _STAGING_GBPS
        return (
            self.launches * sharing * _LAUNCH_US
            + self.trips * (sharing * _TRIP_US + linked * _LINK_US)
            + self.fences * (sharing * _FENCE_US + _FLUSH_US + linked * _LINK_US)
            + self.copies * sharing * _COPY_US
            + max(moving_ns, self.serial_bytes / _PROGRAM_GBPS) / 1e3
        )


ON_REQUEST = Cost(0, 0, math.inf)
"""Only `algorithm=` or a tuning table chooses an algorithm that has this cost."""


def packets_cost(comm: Communicator, longest_bytes: int, sent_bytes: float, shots: int = 1) -> Cost:
    """The sizes are those of one shot. Tags double the bytes, and each round is a launch."""
    unit_bytes = math.gcd(longest_bytes, 16)
    rounds = max(ceil_div(longest_bytes, round_bytes(comm, shots, unit_bytes)), 1)
    trips, tagged = shots * rounds, shots * 2 * sent_bytes
    return Cost(trips, 0, tagged, trips, tagged, launches=rounds)


def _staged_cost(sent_bytes: float) -> Cost:
    return Cost(1, 1, sent_bytes, 1, sent_bytes)


def scatter_cost(route: Route, scattered_bytes: float) -> Cost:
    """Pulling takes an entry barrier, a round trip and an exit barrier."""
    return Cost(4, 2, scattered_bytes) if route.pull else _staged_cost(scattered_bytes)


def gather_cost(route: Route, gathered_bytes: float) -> Cost:
    """Pushing takes an entry and an exit barrier."""
    return Cost(2, 2, gathered_bytes) if route.push else _staged_cost(gathered_bytes)


def one_shot_cost(comm: Communicator, nbytes: int) -> Cost:
    """One barrier, but every rank reads every rank's whole term."""
    if nbytes * max(comm.ranks_per_gpu, 1) > _ONE_SHOT_BYTES:
        return ON_REQUEST
    return Cost(1, 1, nbytes * (comm.world_size - 1), 1, nbytes * comm.world_size)


def two_shot_cost(route: Route, scattered_bytes: float, gathered_bytes: float) -> Cost:
    """Two barriers. Pulling adds a round trip; a staging buffer adds a copy."""
    staged = scattered_bytes * (not route.pull) + gathered_bytes * (not route.push)
    copies = 2 - route.pull - route.push
    return Cost(2 + 2 * route.pull, 2, scattered_bytes + gathered_bytes, copies, staged)
