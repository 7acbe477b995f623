"""Row kernels that meet no peer, and so may have a program for every tile."""

from typing import Any

import triton
import triton.language as tl

from symfuse.fused.rows import Rows
from symfuse.fused.tiles import Tile
from symfuse.runtime.calls import Buffer, Planner
from symfuse.runtime.device.target import admit_next_kernel, await_stream
from symfuse.runtime.sizes import ceil_div


@triton.jit
def begin_tile(count: tl.tensor, ROWS: tl.constexpr, ARCH: tl.constexpr) -> tuple[tl.tensor, Tile]:
    """Such a kernel's first step. It gives this program's first row, and its tile."""
    await_stream(ARCH)
    admit_next_kernel(ARCH)
    row = tl.program_id(0).to(tl.int64) * ROWS.per_tile
    left = tl.minimum(count - row, ROWS.per_tile).to(tl.int32)
    return row, Tile(tl.zeros_like(left), left, left)


def launch_tiles(
    plan: Planner, kernel: Any, x: Buffer, rows: Rows, *args: object, **constants: Any
) -> None:
    """Queue `kernel(x, count, *args, ROWS, ARCH, **constants)` over the rows of dense `x`."""
    if count := x.numel() // rows.width:
        programs = ceil_div(count, rows.per_tile)
        plan.launch_local(kernel, programs, x, count, *args, **constants, ROWS=rows, ARCH=plan.arch)
