"""An all-reduce with a barrier left out, to show that the soak can tell. Nothing else uses it."""

import torch
import triton
import triton.language as tl

from symfuse.api.context import Context
from symfuse.device import barrier, begin, finish, healthy, on_peer
from symfuse.runtime.device.link import Frame
from symfuse.runtime.device.reduce import reduce_blocks


@triton.jit
def _broken_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HIDDEN: tl.constexpr,
    ENTRY_BARRIER: tl.constexpr,
    EXIT_BARRIER: tl.constexpr,
) -> None:
    WORLD: tl.constexpr = len(frame.heaps)
    link = begin(frame)
    if ENTRY_BARRIER:
        link = barrier(link)
    if healthy(link):
        shard = tl.cdiv(rows, WORLD)
        for row in range(frame.rank * shard, tl.minimum((frame.rank + 1) * shard, rows)):
            index = row * HIDDEN + tl.arange(0, HIDDEN)
            terms: tl.tuple = ()
            for rank in tl.static_range(WORLD):
                terms += (tl.load(on_peer(link, x, rank) + index),)
            total = reduce_blocks(terms, "sum", frame.arch)
            for rank in tl.static_range(WORLD):
                tl.store(on_peer(link, out, rank) + index, total)
    if EXIT_BARRIER:
        link = barrier(link)
    finish(link)


def broken_all_reduce(x: torch.Tensor, ctx: Context, *, out: torch.Tensor, algorithm: str) -> None:
    """The direct algorithm on heap tensors, but for the flaw that `algorithm` names."""
    rows, hidden = x.shape
    ctx.launch(
        _broken_kernel,
        1,
        *(x, out, rows),
        agreed={"rows": rows},
        HIDDEN=hidden,
        ENTRY_BARRIER=algorithm != "no-entry-barrier",
        EXIT_BARRIER=algorithm != "no-exit-barrier",
    )
