"""The table of operations. The custom ops, the tuner and the tests of every call come from it."""

from symfuse.comms.algorithm import names_of
from symfuse.comms.all_gather import AllGather
from symfuse.comms.all_reduce import AllReduce
from symfuse.comms.all_to_all import AllToAll
from symfuse.comms.barrier import Barrier
from symfuse.comms.broadcast import Broadcast
from symfuse.comms.reduce_scatter import ReduceScatter
from symfuse.fused.matmul.all_reduce import MatmulAllReduce
from symfuse.fused.matmul.gather import AllGatherMatmul
from symfuse.fused.matmul.scatter import MatmulReduceScatter
from symfuse.fused.moe.combine import Combine
from symfuse.fused.moe.dispatch import Dispatch
from symfuse.fused.moe.ending import MoeAllReduceRmsNorm
from symfuse.fused.moe.layer import Moe
from symfuse.fused.moe.routed import RoutedExperts
from symfuse.fused.moe.shared import SharedExpert
from symfuse.fused.norm.all_reduce import AllReduceRmsNorm
from symfuse.fused.norm.backward import NormBackward
from symfuse.fused.norm.reduce_scatter import ReduceScatterRmsNorm
from symfuse.fused.quant.all_gather import AllGatherQuant
from symfuse.fused.quant.all_reduce import AllReduceQuant
from symfuse.fused.quant.local import Dequantize, Quantize
from symfuse.runtime.calls import Request

OPERATIONS: dict[str, type[Request]] = {
    "all_reduce": AllReduce,
    "reduce_scatter": ReduceScatter,
    "all_gather": AllGather,
    "all_to_all": AllToAll,
    "broadcast": Broadcast,
    "barrier": Barrier,
    "quantize": Quantize,
    "dequantize": Dequantize,
    "all_reduce_quant": AllReduceQuant,
    "all_gather_quant": AllGatherQuant,
    "all_reduce_rmsnorm": AllReduceRmsNorm,
    "reduce_scatter_rmsnorm": ReduceScatterRmsNorm,
    "all_gather_matmul": AllGatherMatmul,
    "matmul_reduce_scatter": MatmulReduceScatter,
    "matmul_all_reduce": MatmulAllReduce,
    "shared_expert": SharedExpert,
    "dispatch": Dispatch,
    "combine": Combine,
    "moe": Moe,
    "routed_experts": RoutedExperts,
    "moe_all_reduce_rmsnorm": MoeAllReduceRmsNorm,
}
"""By the name of their custom op."""

INTERNAL: dict[str, type[Request]] = {"rmsnorm_backward": NormBackward}
"""Those with a custom op but no public function."""


def algorithms_of(*operations: str) -> tuple[str, ...]:
    """The names that any of these takes as `algorithm=`."""
    kinds = [OPERATIONS[name] for name in operations]
    return tuple(dict.fromkeys(name for kind in kinds for name in names_of(kind.algorithms)))
