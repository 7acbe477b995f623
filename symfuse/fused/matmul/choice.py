"""Choosing between the two algorithms. Only agreed values go in, so all ranks choose alike."""

from symfuse.comms.plan import Parts
from symfuse.runtime.call import Call
from symfuse.runtime.context import meet
from symfuse.runtime.fabric import Fabric

MATMUL_ALGORITHMS = ("overlapped", "sequential")

# The overlapped kernels multiply more slowly than PyTorch's GEMM: the gather by up to 30%, and the
# scatter by up to 60%. At Llama-70B's sizes, NVLink takes 16% of a GEMM's time at 4 ranks and 38%
# at 8. PCIe takes several times as long.
_OVERLAP_ROWS = 1024
_GATHER_RANKS = 8
_SLOW_LINK_GBPS = 100

_LONG_WAIT_ROWS = 256


def choose_algorithm(fabric: Fabric, forced: str | None, shards: Parts, *, gather: bool) -> str:
    if forced is None:
        world, rows = fabric.world_size, sum(shards.counts)
        # Ranks that share a GPU have no link to hide, and a kernel that waits gets only its share.
        separate = fabric.ranks_per_gpu == 1
        even = max(shards.counts) * world <= 1.1 * rows
        slow = fabric.arch.link_gbps < _SLOW_LINK_GBPS and world > 1
        pays = rows >= _OVERLAP_ROWS and (slow or (gather and world >= _GATHER_RANKS))
        return "overlapped" if separate and even and pays else "sequential"
    if forced not in MATMUL_ALGORITHMS:
        names = " or ".join(map(repr, MATMUL_ALGORITHMS))
        raise ValueError(f"algorithm must be {names}, got {forced!r}")
    return forced


def wait_lightly(call: Call, rows: int, agreed: dict[str, object]) -> None:
    """On a shared GPU, wait in one program: a whole grid would slow the GEMMs that it waits for."""
    if call.fabric.ranks_per_gpu > 1 and rows >= _LONG_WAIT_ROWS:
        meet(call, **agreed)
