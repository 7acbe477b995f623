"""Reducing terms that lie side by side on one rank: in order, and rounded once."""

import math

import torch
import triton
import triton.language as tl

from symfuse.runtime.arch import arch_of
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.reduce import average, reduce_blocks
from symfuse.runtime.device.target import admit_next_kernel, await_stream
from symfuse.runtime.launch import kernels
from symfuse.runtime.sizes import ceil_div


@triton.jit
def _fold_kernel(
    terms: tl.tensor,
    out: tl.tensor,
    vectors: tl.tensor,
    TERMS: tl.constexpr,
    OP: tl.constexpr,
    DIVISOR: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_stream(ARCH)
    admit_next_kernel(ARCH)
    count = vectors * WIDTH  # So that the compiler knows how the terms are aligned.
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = widen(tl.load(terms + index, index < count, 0))
    for term in tl.range(1, TERMS, loop_unroll_factor=4):
        block = widen(tl.load(terms + term * count + index, index < count, 0))
        total = reduce_blocks((total, block), OP, ARCH)
    if DIVISOR > 1:
        if total.dtype.is_int():
            total = total.to(tl.int64)  # There may be more ranks than an int8 can count.
        total = average(total, DIVISOR)
    tl.store(out + index, narrow(total, out.dtype.element_ty, ARCH), index < count)


def fold(terms: torch.Tensor, out: torch.Tensor, op: str = "sum", ranks: int = 1) -> torch.Tensor:
    """Reduce contiguous `terms` over their first dimension. An average is over `ranks`."""
    if count := out.numel():
        arch, width = arch_of(out.device), math.gcd(count, 16)
        block = 1 << 16 if arch.backend == "cpu" else 2048
        constants = {
            "TERMS": len(terms),
            "OP": "sum" if op == "avg" else op,
            "DIVISOR": ranks if op == "avg" else 1,
            "WIDTH": width,
            "BLOCK": block,
            "ARCH": arch,
        }
        arguments, programs = (terms, out, count // width), ceil_div(count, block)
        kernels.launch(_fold_kernel, programs, arguments, constants, device=out.device, arch=arch)
    return out
