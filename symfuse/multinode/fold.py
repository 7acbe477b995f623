"""Reducing terms that lie side by side on one rank: in order, and rounded once."""

import math

import torch
import triton
import triton.language as tl

from symfuse.runtime.calls import Buffer, Buffers, Planner, Request
from symfuse.runtime.calls.alone import run_alone
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.reduce import average, reduce_blocks
from symfuse.runtime.device.target import admit_next_kernel, await_stream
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


class _Fold(Request):
    name = "fold"

    stacked: Buffer
    out: Buffer
    op: str
    ranks: int

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        if count := self.out.numel():
            width, block = math.gcd(count, 16), 1 << 16 if plan.arch.backend == "cpu" else 2048
            plan.launch_local(
                *(_fold_kernel, ceil_div(count, block), self.stacked, self.out, count // width),
                TERMS=len(self.stacked),
                OP="sum" if self.op == "avg" else self.op,
                DIVISOR=self.ranks if self.op == "avg" else 1,
                WIDTH=width,
                BLOCK=block,
                ARCH=plan.arch,
            )


def fold(terms: torch.Tensor, out: torch.Tensor, op: str = "sum", ranks: int = 1) -> torch.Tensor:
    """Reduce contiguous `terms` over their first dimension. An average is over `ranks`."""
    run_alone(_Fold, stacked=terms, out=out, op=op, ranks=ranks)
    return out
