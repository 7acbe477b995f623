"""Choosing between the two algorithms. Only agreed values go in, so all ranks choose alike."""

from symfuse.comms.schedule import Parts
from symfuse.runtime.call import Call
from symfuse.runtime.context import meet
from symfuse.runtime.startup.connect import Communicator

MATMUL_ALGORITHMS = ("overlapped", "sequential")

# These are estimates. At 8192 rows of Llama-70B on a shared H100, the overlapped gather takes 10 to
# 56% longer than the bare GEMMs, and the scatter 55 to 73%. By the data sheets, NVLink takes 16% of
# the GEMM's time at 4 ranks and 38% at 8, and PCIe about three times that.
_OVERLAP_ROWS = 4096
_PCIE_RANKS = 4
_NVLINK_GATHER_RANKS = 8
_PCIE_GBPS = 100

_LONG_WAIT_ROWS = 256


def choose_algorithm(comm: Communicator, forced: str | None, shards: Parts, *, gather: bool) -> str:
    if forced is None:
        world, rows = comm.world_size, sum(shards.counts)
        # Ranks that share a GPU have no link to hide, and a kernel that waits gets only its share.
        separate = comm.ranks_per_gpu == 1
        even = max(shards.counts) * world <= 1.1 * rows
        if comm.arch.link_gbps < _PCIE_GBPS:
            pays = world >= _PCIE_RANKS
        else:
            pays = gather and world >= _NVLINK_GATHER_RANKS
        overlaps = separate and even and pays and rows >= _OVERLAP_ROWS
        return "overlapped" if overlaps else "sequential"
    if forced not in MATMUL_ALGORITHMS:
        names = " or ".join(map(repr, MATMUL_ALGORITHMS))
        raise ValueError(f"algorithm must be {names}, got {forced!r}")
    return forced


def wait_lightly(call: Call, rows: int, agreed: dict[str, object]) -> None:
    """On a shared GPU, wait in one program: a whole grid would slow the GEMMs that it waits for."""
    if call.comm.ranks_per_gpu > 1 and rows >= _LONG_WAIT_ROWS:
        meet(call, **agreed)
