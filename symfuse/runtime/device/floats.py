"""Floating-point steps that give the same bits on every target.

The interpreter stores bf16 as integers and truncates to it, so kernels compute in fp32 and
convert through `widen` and `narrow` alone.
"""

import triton
import triton.language as tl


@triton.jit
def widen(block: tl.tensor) -> tl.tensor:
    """Convert 16-bit floats to fp32. Other types stay as they are.

    Triton's interpreter gets bf16 arithmetic and casts wrong, and this and `narrow` do not.
    """
    if block.dtype == tl.bfloat16:
        block = (block.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif block.dtype == tl.float16:
        block = block.to(tl.float32)
    return block


@triton.jit
def narrow(block: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Convert a block from `widen` back to `DTYPE`, to nearest even. `ARCH` is `frame.arch`."""
    if DTYPE == tl.bfloat16 and ARCH.backend == "cpu":
        bits = block.to(tl.int32, bitcast=True)
        rounded = tl.where(block != block, 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        block = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return block.to(DTYPE)


@triton.jit
def divide(block: tl.tensor, divisor: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """IEEE `block / divisor`, for a divisor that many elements share.

    The quotient must be finite. One correction of `block * (1 / divisor)` by its exact remainder
    rounds correctly (Markstein), for a third of a division's instructions and none of its branches.
    """
    if ARCH.backend == "cpu":  # Its fma rounds twice.
        quotient = block / divisor
    else:
        reciprocal = tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)
        estimate = block * reciprocal
        # Signs are arranged so that -0.0 survives.
        excess = tl.fma(estimate, tl.broadcast_to(divisor, block.shape), block * -1.0)
        quotient = tl.fma(excess, tl.broadcast_to(reciprocal * -1.0, block.shape), estimate)
    return quotient
