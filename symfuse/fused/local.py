"""Row kernels that meet no peer, and so may have a program for every tile."""

from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl

from symfuse.fused.rows import Rows
from symfuse.fused.tiles import Tile
from symfuse.runtime.arch import Arch
from symfuse.runtime.device.target import admit_next_kernel, await_stream
from symfuse.runtime.launch import kernels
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
    kernel: Any,
    x: torch.Tensor,
    rows: Rows,
    args: tuple[Any, ...],
    arch: Arch,
    threads: int = kernels.THREADS,
    **constants: Hashable,
) -> None:
    """Queue `kernel(x, count, *args, ROWS, ARCH, **constants)` over the rows of dense `x`."""
    if count := x.numel() // rows.width:
        programs = ceil_div(count, rows.per_tile)
        constants |= {"ROWS": rows, "ARCH": arch}
        args = (x, count, *args)
        kernels.launch(
            kernel, programs, args, constants, device=x.device, arch=arch, threads=threads
        )
