"""Reducing one block per rank: in rank order, and rounded once."""

import triton
import triton.language as tl

from symfuse.runtime.device.floats import narrow, widen


@triton.jit
def average(total: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    if total.dtype.is_int():
        total = (total // COUNT).to(total.dtype)
    elif COUNT & (COUNT - 1) == 0:
        total = total * (1.0 / COUNT)
    elif total.dtype == tl.float32:
        total = tl.div_rn(total, COUNT)  # `/` is approximate in fp32.
    else:
        total = total / COUNT
    return total


@triton.jit
def reduce_blocks(blocks: tl.tuple, OP: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    total = widen(blocks[0])
    for rank in tl.static_range(1, len(blocks)):
        block = widen(blocks[rank])
        if OP == "min":
            total = tl.where((block < total) | (block != block), block, total)
        elif OP == "max":
            total = tl.where((block > total) | (block != block), block, total)
        else:
            total += block
    if OP == "avg":
        total = average(total, len(blocks))
    return narrow(total, blocks[0].dtype, ARCH)
