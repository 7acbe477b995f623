"""Fetching this rank's inputs into the L2 while the kernel before ends, or a barrier lasts.

A prefetch may come before `await_stream`, because the L2 sees any later write. Targets whose
kernels cannot start early do without it.
"""

import triton
import triton.language as tl

from symfuse.runtime.device.link import Frame
from symfuse.runtime.device.teams import step_index

_SECTOR_BITS = tl.constexpr(256)


@triton.jit
def prefetch_run(frame: Frame, start: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> None:
    """`count` elements from `start` on, or about `SIZE` if they are more."""
    _prefetch(frame, start, count, tl.arange(0, frame.program.threads)[None, :], SIZE)


@triton.jit
def prefetch_blocks(frame: Frame, starts: tl.tensor, counts: tl.tensor, SIZE: tl.constexpr) -> None:
    """The same for each team."""
    _prefetch(frame, starts, counts, step_index(frame, tl.uint64), SIZE)


@triton.jit
def _prefetch(
    frame: Frame, starts: tl.tensor, counts: tl.tensor, thread: tl.tensor, SIZE: tl.constexpr
) -> None:
    if frame.arch.pdl:
        EACH: tl.constexpr = _SECTOR_BITS // starts.dtype.element_ty.primitive_bitwidth
        for done in tl.static_range(0, SIZE, thread.shape[1] * EACH):
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
                "=r,l,r",
                [starts + thread * EACH + done, (thread * EACH < counts - done).to(tl.int32)],
                tl.int32,
                is_pure=False,
                pack=1,
            )
