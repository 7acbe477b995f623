"""Choosing between the two algorithms. Only agreed values go in, so all ranks choose alike."""

from symfuse.comms.plan import Parts
from symfuse.runtime.call import Call
from symfuse.runtime.context import meet
from symfuse.runtime.fabric import Fabric

MATMUL_ALGORITHMS = ("overlapped", "sequential")

# With fewer of either, the links take less time than PyTorch's GEMM gains over these kernels.
_OVERLAP_RANKS = 4
_OVERLAP_ROWS = 1024

_LONG_WAIT_ROWS = 256


def choose_algorithm(fabric: Fabric, forced: str | None, shards: Parts) -> str:
    if forced is None:
        world, rows = fabric.world_size, sum(shards.counts)
        # Ranks that share a GPU have no link to hide, and a kernel that waits gets only its share.
        separate = fabric.ranks_per_gpu == 1
        even = max(shards.counts) * world <= 1.1 * rows
        pays = separate and even and world >= _OVERLAP_RANKS and rows >= _OVERLAP_ROWS
        return "overlapped" if pays else "sequential"
    if forced not in MATMUL_ALGORITHMS:
        names = " or ".join(map(repr, MATMUL_ALGORITHMS))
        raise ValueError(f"algorithm must be {names}, got {forced!r}")
    return forced


def wait_lightly(call: Call, rows: int, agreed: dict[str, object]) -> None:
    """On a shared GPU, wait in one program: a whole grid would slow the GEMMs that it waits for."""
    if call.fabric.ranks_per_gpu > 1 and rows >= _LONG_WAIT_ROWS:
        meet(call, **agreed)
