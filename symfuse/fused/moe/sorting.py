"""Sorting one rank's choices by expert, into packed rows. No token moves."""

import torch
import triton
import triton.language as tl

from symfuse.fused.moe.mlp import Routed
from symfuse.runtime.calls import Buffer, Planner
from symfuse.runtime.device.target import admit_next_kernel, await_stream

_CHOICES_AT_ONCE = tl.constexpr(2048)


@triton.jit
def _sort_kernel(
    ids: tl.tensor,
    choices: tl.tensor,
    first_expert: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    ends: tl.tensor,
    TOP_K: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program for each expert. It finds its first row by itself, and so waits for no other."""
    await_stream(ARCH)
    admit_next_kernel(ARCH)
    expert, index = tl.program_id(0), tl.arange(0, _CHOICES_AT_ONCE)
    earlier = tl.zeros_like(index)
    for done in range(0, choices, _CHOICES_AT_ONCE):
        at = done + index
        chosen = tl.load(ids + at, at < choices, -1).to(tl.int64) - first_expert
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        is_elsewhere = (chosen < 0) | (chosen >= tl.num_programs(0))
        tl.store(rows + at, -1, is_elsewhere & (at < choices) & (expert == 0))
    end = tl.sum(earlier)
    for done in range(0, choices, _CHOICES_AT_ONCE):
        at = done + index
        match = tl.load(ids + at, at < choices, -1).to(tl.int64) - first_expert == expert
        row = end + tl.cumsum(match.to(tl.int32), 0) - 1
        tl.store(rows + at, row, match)
        tl.store(sources + row, at.to(tl.int32) // TOP_K, match)
        end += tl.sum(match.to(tl.int32))
    tl.store(ends + expert, end)


def plan_sort(
    plan: Planner, x: Buffer, scales: Buffer | None, ids: Buffer, own: range, rows: Buffer
) -> Routed:
    """`rows` gets the packed row of each of the dense `ids`, or -1 if it is none of `own`."""
    sources, ends = (plan.empty((size,), torch.int32) for size in (ids.numel(), len(own)))
    plan.launch_local(
        *(_sort_kernel, len(own), ids, ids.numel(), own.start, rows, sources, ends),
        TOP_K=ids.shape[1],
        ARCH=plan.arch,
    )
    return Routed(x, scales, None, ends, sources, ids.numel())
