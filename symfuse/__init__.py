"""Fused multi-GPU communication for LLM serving, in Triton over a symmetric heap."""

from symfuse import multinode as _hosts  # noqa: F401  (it serves groups that span hosts)
from symfuse.comms.all_gather import all_gather
from symfuse.comms.all_to_all import all_to_all
from symfuse.comms.barrier import barrier
from symfuse.comms.broadcast import broadcast
from symfuse.comms.reduce_scatter import reduce_scatter
from symfuse.fused.matmul.modules import ColumnParallelLinear, RowParallelLinear
from symfuse.fused.matmul.operations import all_gather_matmul, matmul_reduce_scatter
from symfuse.fused.moe.combine import combine
from symfuse.fused.moe.dispatch import DispatchResult, dispatch
from symfuse.fused.moe.experts import Experts
from symfuse.fused.moe.layer import moe
from symfuse.fused.moe.module import MoE
from symfuse.fused.moe.routing import DispatchHandle, moe_heap_size
from symfuse.fused.moe.shared import shared_expert
from symfuse.fused.moe.weights import quantize_experts
from symfuse.fused.norm.all_reduce import all_reduce_rmsnorm
from symfuse.fused.norm.reduce_scatter import reduce_scatter_rmsnorm
from symfuse.fused.norm.rmsnorm import NormResult
from symfuse.fused.quant.all_gather import all_gather_quant
from symfuse.fused.quant.all_reduce import all_reduce
from symfuse.fused.quant.formats import Quant, is_supported
from symfuse.fused.quant.local import dequantize, quantize
from symfuse.integrations import ops as _ops  # noqa: F401  (it defines the custom ops)
from symfuse.integrations.backend import group as _backend
from symfuse.integrations.backend.access import group_context, group_stats
from symfuse.launchers import init
from symfuse.runtime.context import Context
from symfuse.runtime.errors import (
    HeapExhaustedError,
    MismatchError,
    PeerTimeoutError,
    SymfuseError,
    UnsupportedDeviceError,
)
from symfuse.runtime.sizes import shard_range
from symfuse.runtime.version import __version__
from symfuse.runtime.warm_up import warm_up

__all__ = [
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
    "matmul_reduce_scatter",
    "moe",
    "moe_heap_size",
    "quantize",
    "quantize_experts",
    "reduce_scatter",
    "reduce_scatter_rmsnorm",
    "shard_range",
    "shared_expert",
    "warm_up",
]

_backend.register()
