"""The ordered ops in Inductor. This imports Inductor, so it is imported only once that has been.

Inductor's scheduler moves ops with effects past each other to save memory, and differently on
ranks whose shapes differ. It keeps collectives in order, so these ops are lowered as collectives.
That also keeps their place among torch.distributed's own.
"""

from functools import cache
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch.utils._pytree import tree_map_only


@cache
def lower_as_collective(op: torch._ops.OpOverload) -> None:
    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any, **kwargs: Any) -> Any:
        results = ir._CollectiveKernel.create(op, *args, **kwargs)
        return tree_map_only(ir.IRNode, ir.TensorBox.create, results)
