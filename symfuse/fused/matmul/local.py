"""`x @ weight.T + bias` on one rank: its operands, one tile of it, and all of it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from symfuse.fused.blocks import Blocks, choose_blocks
from symfuse.fused.gemm import (
    BLOCK,
    Lines,
    Operand,
    Run,
    Storage,
    add_gemm,
    lines_from,
    store_tile,
    tile_at,
    zero_tile,
)
from symfuse.fused.quant.formats import BYTE_ELEMENTS, Format
from symfuse.runtime.arch import Arch
from symfuse.runtime.calls import Buffer, Planner
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.target import admit_next_kernel, await_stream
from symfuse.runtime.launch.parameters import Tma
from symfuse.runtime.sizes import next_power_of_2

_EVERY_ROW = 1 << 30  # As the rows that share a scale: there is only one.


class Gemm(NamedTuple):
    """Two matrices and a bias. All is dense, but that the weight may be transposed.

    Kernels take its fields one by one: Triton 3.6 would lose the constants nested in it.
    """

    x: Operand
    weight: Operand
    bias: Buffer | None

    def buffers(self) -> list[Buffer]:
        planes = [*operand_planes(self.x), *operand_planes(self.weight)]
        return planes if self.bias is None else [*planes, self.bias]

    def for_kernels(self, plan: Planner) -> "Gemm":
        return self._replace(weight=self.weight._replace(data=plan.dense(self.weight.data)))

    def columns(self, start: int, stop: int) -> "Gemm":
        """The GEMM that gives these columns. `start` is a multiple of `BLOCK`."""
        weight = self.weight
        scales = weight.scales[start // weight.storage.rows_per_scale :]
        bias = None if self.bias is None else self.bias[start:stop]
        return Gemm(self.x, weight._replace(data=weight.data[start:stop], scales=scales), bias)


def operand_planes(operand: Operand) -> list[Buffer]:
    """Its values, and its scales if it has any."""
    return [operand.data, operand.scales] if operand.storage.format else [operand.data]


def operand_of(values: Buffer, scales: Buffer | None) -> Operand:
    rows, width = values.shape
    if scales is None:
        return Operand(values, values, 0, Storage(width))
    fmt = Format(BYTE_ELEMENTS[values.dtype], "fp32", 0 if scales.shape[-1] == 1 else BLOCK)
    sharing = _EVERY_ROW if scales.dim() == 1 else 1 if len(scales) == rows else BLOCK
    return Operand(values, scales, 0, Storage(width, fmt, sharing))


def tma_for(operand: Operand, lines: int, blocks: Blocks, arch: Arch) -> Tma | None:
    """To load `lines` rows at a time by TMA, if the GPU can and the tile is large."""
    data = operand.data
    aligned = data.numel() and data.shape[1] * data.itemsize % 16 == 0
    if not (arch.tma and aligned and blocks.rows >= 64 and data.itemsize <= 2):
        return None
    return Tma(data, (lines, blocks.depth))


@triton.jit
def run_of(
    descriptor: tl.tensor_descriptor, tile: tl.tensor, count: tl.tensor, SIZE: tl.constexpr
) -> Lines | Run:
    """The lines of the `tile`th tile. `descriptor` may be None."""
    lines = lines_from(tile * SIZE, count, SIZE)
    if descriptor is None:
        return lines
    else:
        return Run(lines.at, lines.live, tile * SIZE, descriptor)


@triton.jit
def gemm_tile(
    x: Operand,
    weight: Operand,
    bias: tl.tensor,
    rows: Lines,
    columns: Lines,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    tile = add_gemm(zero_tile(BLOCKS), x, rows, weight, columns, BLOCKS, ARCH)
    if bias is not None:
        tile += widen(tl.load(bias + columns.at, columns.live, 0))[None, :]
    return tile


@triton.constexpr_function
def column_tiles(width: int, columns: int) -> int:
    """At least one, so that a GEMM without columns still meets its peers."""
    return max(-(-width // columns), 1)


@triton.jit
def _multiply_kernel(
    x: Operand,
    weight: Operand,
    bias: tl.tensor,
    x_descriptor: tl.tensor_descriptor,
    weight_descriptor: tl.tensor_descriptor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    await_stream(ARCH)
    admit_next_kernel(ARCH)
    row_tiles = tl.cdiv(count, BLOCKS.rows).to(tl.int32)
    row, column = tile_at(tl.program_id(0), row_tiles, column_tiles(WIDTH, BLOCKS.columns))
    rows = run_of(x_descriptor, row, count, BLOCKS.rows)
    columns = run_of(weight_descriptor, column, WIDTH, BLOCKS.columns)
    tile = gemm_tile(x, weight, bias, rows, columns, BLOCKS, ARCH)
    store_tile(out, rows, columns, tile, WIDTH, False, ARCH)


def _launch_tiles(plan: Planner, gemm: Gemm, out: Buffer) -> None:
    (x, weight, bias), (count, width), arch = gemm.for_kernels(plan), out.shape, plan.arch
    blocks = choose_blocks(
        next_power_of_2(count), width, x.storage, weight.storage, x.data.itemsize, arch
    )
    rows, columns = (
        tma_for(x, blocks.rows, blocks, arch),
        tma_for(weight, blocks.columns, blocks, arch),
    )
    plan.launch_local(
        _multiply_kernel,
        blocks.tiles(count, width),
        *(x, weight, bias, rows, columns, out, count),
        threads=blocks.threads,
        WIDTH=width,
        BLOCKS=blocks,
        ARCH=arch,
    )


def torch_gemm(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def multiply(plan: Planner, gemm: Gemm, out: Buffer) -> None:
    """The whole GEMM, on all of the GPU. It waits for no peer."""
    if not gemm.x.storage.format:
        plan.call(torch_gemm, out, *gemm.buffers())
    elif out.numel():  # PyTorch's scaled GEMM takes only some shapes and pairs of formats.
        _launch_tiles(plan, gemm, out)
