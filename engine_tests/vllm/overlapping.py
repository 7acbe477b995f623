"""A worker that imports this is on a machine where the overlapped GEMM wins up to four rows."""

from engine_tests.vllm.probe import Probe
from symfuse.fused.matmul import all_reduce


class Overlapping(Probe):
    pass


all_reduce._pays = lambda comm, rows: rows <= 4
