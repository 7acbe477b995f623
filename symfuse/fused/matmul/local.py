"""`x @ weight.T + bias` on one rank: its checked operands, one tile of it, and all of it."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from symfuse.comms.arguments import check_tensor, dense
from symfuse.fused.gemm import (
    Blocks,
    Lines,
    Operand,
    Run,
    Storage,
    add_gemm,
    choose_blocks,
    lines_from,
    store_tile,
    tile_at,
    zero_tile,
)
from symfuse.fused.moe.experts import BLOCK, BYTE_ELEMENTS
from symfuse.fused.quant.formats import E4M3FN, E4M3FNUZ, Format
from symfuse.fused.rows import FLOATS
from symfuse.runtime.arch import Arch
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.target import admit_next_kernel, await_stream
from symfuse.runtime.errors import UnsupportedDeviceError
from symfuse.runtime.launch import kernels
from symfuse.runtime.sizes import ceil_div, next_power_of_2
from symfuse.runtime.startup.connect import Communicator
from symfuse.runtime.tape import on_tape

DTYPES = (*FLOATS, E4M3FN.dtype, E4M3FNUZ.dtype)
_EVERY_ROW = 1 << 30  # As the rows that share a scale: there is only one.


class Product(NamedTuple):
    """Two matrices and a bias. All is dense, but that the weight may be transposed.

    Kernels take its fields one by one: Triton 3.6 would lose the constants nested in it.
    """

    x: Operand
    weight: Operand
    bias: torch.Tensor | None

    def tensors(self) -> list[torch.Tensor]:
        planes = [*planes_of(self.x), *planes_of(self.weight)]
        return planes if self.bias is None else [*planes, self.bias]

    def for_kernels(self) -> "Product":
        return self._replace(weight=self.weight._replace(data=dense(self.weight.data)))

    def columns(self, start: int, stop: int) -> "Product":
        """The product that gives these columns. `start` is a multiple of `BLOCK`."""
        weight = self.weight
        scales = weight.scales[start // weight.storage.rows_per_scale :]
        bias = None if self.bias is None else self.bias[start:stop]
        return Product(self.x, weight._replace(data=weight.data[start:stop], scales=scales), bias)


def planes_of(operand: Operand) -> list[torch.Tensor]:
    """Its values, and its scales if it has any."""
    return [operand.data, operand.scales] if operand.storage.format else [operand.data]


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """With its leading dimensions flattened to rows."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def check_gemm(
    comm: Communicator,
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    weight: torch.Tensor,
    weight_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[Product, torch.dtype]:
    """The product, with a row of scales for each row of `x`, and the type of its result."""
    check_tensor("x", x, comm.device, dtypes=DTYPES)
    check_tensor("weight", weight, comm.device, dtypes=[x.dtype])
    if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must be [rows, ..., K] and weight [N, K], "
            f"got shapes {list(x.shape)} and {list(weight.shape)}"
        )
    if x.dtype not in (*FLOATS, comm.arch.fp8):
        raise UnsupportedDeviceError(
            f"{comm.arch.name} cannot multiply {x.dtype}: its fp8 is {comm.arch.fp8}"
        )
    results = [x.dtype] if x.dtype in FLOATS else FLOATS
    if (dtype := out_dtype or results[0]) not in results:
        raise TypeError(
            f"out_dtype is {dtype}, but {x.dtype} gives {' or '.join(map(str, results))}"
        )
    if bias is not None:
        check_tensor("bias", bias, comm.device, dtypes=[dtype], shape=weight.shape[:1])
        bias = dense(bias.detach())

    leading, groups = x.shape[:-1], ceil_div(x.shape[-1], BLOCK)
    _check_scales("x_scales", x, x_scales, [(*leading, 1), (*leading, groups)])
    blocks = (ceil_div(len(weight), BLOCK), groups)
    _check_scales("weight_scale", weight, weight_scale, [(len(weight), 1), blocks])
    if x_scales is not None:
        x_scales = as_matrix(x_scales.expand(*leading, -1))
    # PyTorch's GEMM reads a transposed weight as it lies, and a backward pass brings one.
    weight = weight.detach() if weight.T.is_contiguous() else dense(weight.detach())
    rows = _operand(as_matrix(dense(x.detach())), x_scales)
    return Product(rows, _operand(weight, weight_scale), bias), dtype


def _check_scales(
    name: str, values: torch.Tensor, scales: torch.Tensor | None, shapes: list[tuple[int, ...]]
) -> None:
    if (values.dtype in FLOATS) != (scales is None):
        verb = "needs" if scales is None else "takes no"
        raise ValueError(f"a product in {values.dtype} {verb} {name}")
    if scales is not None:
        check_tensor(name, scales, values.device, dtypes=[torch.float32])
        if scales.shape not in (shapes := list(dict.fromkeys([(1,), *shapes]))):
            allowed = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"{name} has shape {list(scales.shape)}, but must be {allowed}")


def _operand(values: torch.Tensor, scales: torch.Tensor | None) -> Operand:
    rows, width = values.shape
    if scales is None:
        return Operand(values, values, 0, Storage(width))
    fmt = Format(BYTE_ELEMENTS[values.dtype], "fp32", 0 if scales.shape[-1] == 1 else BLOCK)
    sharing = _EVERY_ROW if scales.dim() == 1 else 1 if len(scales) == rows else BLOCK
    return Operand(values, dense(scales.detach()), 0, Storage(width, fmt, sharing))


def describe(operand: Operand, lines: int, blocks: Blocks, arch: Arch) -> TensorDescriptor | None:
    """For Hopper's copy engine to load `lines` rows at a time, if it can and the tile is large."""
    data = operand.data
    aligned = data.numel() and data.shape[1] * data.itemsize % 16 == 0
    if not (arch.name == "sm_90" and aligned and blocks.rows >= 64 and data.itemsize <= 2):
        return None
    return TensorDescriptor(data, list(data.shape), [data.shape[1], 1], [lines, blocks.depth])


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
    """At least one, so that a product without columns still meets its peers."""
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


def _launch_tiles(product: Product, out: torch.Tensor, arch: Arch) -> None:
    (x, weight, bias), (count, width) = product.for_kernels(), out.shape
    blocks = choose_blocks(
        next_power_of_2(count), width, x.storage, weight.storage, x.data.itemsize, arch
    )
    rows = describe(x, blocks.rows, blocks, arch)
    columns = describe(weight, blocks.columns, blocks, arch)
    kernels.launch(
        _multiply_kernel,
        blocks.tiles(count, width),
        (x, weight, bias, rows, columns, out, count),
        {"WIDTH": width, "BLOCKS": blocks, "ARCH": arch},
        device=out.device,
        arch=arch,
        threads=blocks.threads,
    )


def _torch_gemm(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def multiply(product: Product, out: torch.Tensor, arch: Arch) -> None:
    """Queue the whole product, on all of the GPU. It waits for no peer."""
    if not product.x.storage.format:
        on_tape(_torch_gemm, out, *product.tensors())
    elif out.numel():  # PyTorch's scaled GEMM takes only some shapes and pairs of formats.
        _launch_tiles(product, out, arch)
