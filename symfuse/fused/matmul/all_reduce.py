"""The GEMM, then all-reduce.

Overlapped, it is the scatter's kernel, in which every rank's shard is all rows. So a tile holds its
rows once for each rank. At decode sizes those copies fill lines that would be empty, and the time
goes to reading the weight. A rank's links carry its GEMM's result out `W - 1` times, in one trip.
"""

import math

from symfuse.comms.algorithm import Algorithm, choose
from symfuse.comms.all_reduce import AllReduce, Reduction
from symfuse.comms.cost import ON_REQUEST, Cost
from symfuse.comms.schedule import Parts
from symfuse.fused.blocks import FULL_GRID
from symfuse.fused.matmul.local import multiply
from symfuse.fused.matmul.overlap import BY_RULE, wait_for_gemms
from symfuse.fused.matmul.row_parallel import GemmSum, RowParallel
from symfuse.fused.matmul.scatter import Overlapped
from symfuse.fused.norm.all_reduce import AllReduceRmsNorm, SumAndNorm
from symfuse.runtime.calls import Communicator, Planner, Request
from symfuse.runtime.startup import tuning

_TUNED = "matmul_all_reduce/ordinary"


def overlaps(comm: Communicator, rows: int, nbytes: int) -> bool:
    """Whether a call with a result of that size takes the overlapped kernel by default."""
    tuned = tuning.lookup(comm.choices, _TUNED, nbytes)
    return tuned == Overlapped.name if tuned else _pays(comm, rows)


def ever_overlaps(comm: Communicator) -> bool:
    steps = comm.choices.get(_TUNED)
    return any(name == Overlapped.name for _, name in steps) if steps else _pays(comm, 1)


def _pays(comm: Communicator, rows: int) -> bool:
    """As measured. Many ranks on one GPU slow each other's GEMMs while they wait."""
    has_its_share = comm.programs * comm.ranks_per_gpu >= FULL_GRID
    return comm.ranks_per_gpu >= 8 and has_its_share and rows <= 16


class _Overlapped(Overlapped):
    def cost(self, plan: Planner, job: GemmSum) -> Cost:
        return BY_RULE if _pays(plan.comm, len(job.out)) else ON_REQUEST


class _Sequential(Algorithm[GemmSum]):
    """The GEMM into a temporary, and the plain all-reduce or the fused norm of that."""

    name = "sequential"

    def cost(self, plan: Planner, job: GemmSum) -> Cost:
        return BY_RULE

    def launch(self, plan: Planner, job: GemmSum) -> None:
        multiply(plan, job.gemm, term := plan.empty(job.out.shape, job.out.dtype))
        total = Reduction(term, job.out, "sum")
        if job.norm:  # It waits for the GEMMs by itself.
            self._finish(plan, AllReduceRmsNorm, SumAndNorm(total, job.norm), term.nbytes)
        else:
            wait_for_gemms(plan, len(term))
            self._finish(plan, AllReduce, total, term.nbytes)

    def _finish(self, plan: Planner, kind: type[Request], job: object, nbytes: int) -> None:
        algorithm = choose(plan, kind.algorithms, job, None, nbytes, kind.name)
        plan.terms["all_reduce"] = algorithm.name
        algorithm.launch(plan, job)


class MatmulAllReduce(RowParallel):
    name = "matmul_all_reduce"
    algorithms = (_Overlapped(), _Sequential())

    @property
    def own_rows(self) -> int:
        return self.x.shape[0]

    @property
    def shards(self) -> Parts:
        return Parts.overlaid([math.prod(self.x.shape[:-1])] * self.group.world_size)


class LinearAllReduce(MatmulAllReduce):
    """As model code has it: each rank's term has that rank's bias, if there is one."""

    per_rank = ("bias",)
    has_one_bias = False
