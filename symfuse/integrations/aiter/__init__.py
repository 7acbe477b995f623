"""AITER's communication and shared-expert interface, so that a program ports by its import line."""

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
