"""Fused multi-GPU communication for LLM serving, in Triton over a symmetric heap.

Each process of a job is a rank. `init` joins the ranks in a `Context`, which every operation takes.
A function that is called collective must be called by all ranks of the context, in the same order.
`torch.distributed.init_process_group("symfuse")` runs PyTorch's own collectives on the same
kernels.
"""

from symfuse import autograd as autograd
from symfuse.api.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    reduce_scatter,
)
from symfuse.api.context import Context
from symfuse.api.experts import combine, dispatch, moe, routed_experts, shared_expert
from symfuse.api.linear import ColumnParallelLinear, RowParallelLinear
from symfuse.api.matmul import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from symfuse.api.moe_module import MoE
from symfuse.api.norms import all_reduce_rmsnorm, moe_all_reduce_rmsnorm, reduce_scatter_rmsnorm
from symfuse.api.quant import all_gather_quant, dequantize, quantize
from symfuse.api.state_dict import sharded_state_dict
from symfuse.api.warm_up import warm_up
from symfuse.api.weights import quantize_experts
from symfuse.fused.moe.activation import Activation
from symfuse.fused.moe.dispatch import DispatchResult
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.routing import DispatchHandle, moe_heap_size
from symfuse.fused.norm.request import NormResult
from symfuse.fused.quant.formats import Quant, is_supported
from symfuse.integrations import ops as _ops
from symfuse.integrations.backend import group as _backend
from symfuse.integrations.backend.access import group_context, group_stats
from symfuse.launchers import init
from symfuse.runtime.errors import (
    HeapExhaustedError,
    MismatchError,
    PeerTimeoutError,
    SymfuseError,
    UnsupportedDeviceError,
)
from symfuse.runtime.sizes import shard_range
from symfuse.runtime.version import __version__

__all__ = [
    "Activation",
    "ColumnParallelLinear",
    "Context",
    "DispatchHandle",
    "DispatchResult",
    "Experts",
    "HeapExhaustedError",
    "MismatchError",
    "MoE",
    "NormResult",
    "PeerTimeoutError",
    "Quant",
    "RowParallelLinear",
    "SymfuseError",
    "UnsupportedDeviceError",
    "__version__",
    "all_gather",
    "all_gather_matmul",
    "all_gather_quant",
    "all_reduce",
    "all_reduce_rmsnorm",
    "all_to_all",
    "barrier",
    "broadcast",
    "combine",
    "dequantize",
    "dispatch",
    "group_context",
    "group_stats",
    "init",
    "is_supported",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "moe",
    "moe_all_reduce_rmsnorm",
    "moe_heap_size",
    "quantize",
    "quantize_experts",
    "reduce_scatter",
    "reduce_scatter_rmsnorm",
    "routed_experts",
    "shard_range",
    "sharded_state_dict",
    "shared_expert",
    "warm_up",
]

_ops.define_all()
_backend.register()
