"""AITER's names and signatures over symfuse, so that a program ports by its import line.

It needs neither AITER nor Iris. Inputs need not be on the heap, and results are ordinary tensors.
Calls are queued on the current stream, and do not hold the host.
"""

from symfuse.integrations.aiter.comms import (
    IrisCommContext,
    all_gather,
    calculate_heap_size,
    reduce_scatter,
    reduce_scatter_rmsnorm_quant_all_gather,
)
from symfuse.integrations.aiter.experts import (
    ActivationType,
    QuantType,
    fused_moe_dp_share_expert,
    get_dp_shared_expert_token_range,
)

__all__ = [
    "ActivationType",
    "IrisCommContext",
    "QuantType",
    "all_gather",
    "calculate_heap_size",
    "fused_moe_dp_share_expert",
    "get_dp_shared_expert_token_range",
    "reduce_scatter",
    "reduce_scatter_rmsnorm_quant_all_gather",
]
