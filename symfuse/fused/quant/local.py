"""Quantising and dequantising on one rank, with the arithmetic of the fused operations."""

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import check_tensor, dense
from symfuse.fused.local import begin_tile, launch_tiles
from symfuse.fused.outputs import Planes, as_matrix, resolve_quant, scales_geometry
from symfuse.fused.quant.codec import dequantize_tile, load_given, quantize_tile
from symfuse.fused.quant.formats import QuantLike, scale_aside
from symfuse.fused.rows import MAX_HIDDEN, check_rows, planes_of, rows_of
from symfuse.fused.tiles import load_matrix, load_rows, store_planes, store_rows
from symfuse.runtime.arch import arch_of
from symfuse.runtime.device.floats import widen


@triton.jit
def _quantize_kernel(
    x: tl.tensor,
    count: tl.tensor,
    planes: tl.tuple,
    given: tl.tensor,
    ROWS: tl.constexpr,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    row, tile = begin_tile(count, ROWS, ARCH)
    rows = widen(load_rows(x + row * ROWS.width, tile, ROWS))
    store_planes(
        planes, row, tile, quantize_tile(rows, load_given(given), ROWS.width, FORMAT, ARCH)
    )


@triton.jit
def _dequantize_kernel(
    out: tl.tensor,
    count: tl.tensor,
    planes: tl.tuple,
    given: tl.tensor,
    ROWS: tl.constexpr,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    row, tile = begin_tile(count, ROWS, ARCH)
    blocks = [load_matrix(plane, row, tile) for plane in planes]
    store_rows(
        out + row * ROWS.width, tile, dequantize_tile(blocks, load_given(given), FORMAT), ROWS
    )


def quantize(x: torch.Tensor, quant: QuantLike) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise `x` along its last dimension, and return `(values, scales)`."""
    _, hidden = check_rows("x", x, None)
    arch = arch_of(x.device)
    fmt, given = resolve_quant(quant, x.device, arch)
    rows = rows_of(hidden, x.itemsize, fmt)
    planes = Planes(None, x.shape[:-1], x, rows, fmt, given)
    launch_tiles(_quantize_kernel, dense(x), rows, (planes.matrices(), given), arch, FORMAT=fmt)
    return planes.deliver_quantised()


def dequantize(values: torch.Tensor, scales: torch.Tensor, quant: QuantLike) -> torch.Tensor:
    """The float32 tensor that `values` and `scales` stand for."""
    check_tensor("values", values, None)
    device, arch = values.device, arch_of(values.device)
    fmt, given = resolve_quant(scale_aside(quant), device, arch)
    check_tensor("values", values, device, dtypes=[fmt.element.dtype])
    hidden = values.shape[-1] * (8 // fmt.element.bits) if values.dim() else 0
    if not 1 <= hidden <= MAX_HIDDEN:
        raise ValueError(f"rows must have 1 to {MAX_HIDDEN} values, got shape {list(values.shape)}")
    leading, rows = values.shape[:-1], rows_of(hidden, 4, fmt)
    shapes = planes_of(rows, fmt)

    planes = [as_matrix(dense(values), shapes[0])]
    if fmt.scaling == "static":
        check_tensor("scales", scales, device, dtypes=[torch.float32])
        if scales.numel() != 1:
            raise ValueError(f"fp8_static has one scale, got shape {list(scales.shape)}")
        given = scales
    else:
        shape, strides = scales_geometry(leading, shapes[1], fmt)
        check_tensor("scales", scales, device, dtypes=[fmt.scale_dtype], shape=shape)
        if strides is None:
            scales = dense(scales)
        elif scales.stride() != strides:
            scales = scales.new_empty_strided(shape, strides).copy_(scales)
        planes.append(as_matrix(scales, shapes[1]))
    out = torch.empty((*leading, hidden), dtype=torch.float32, device=device)
    launch_tiles(_dequantize_kernel, out, rows, (tuple(planes), given), arch, FORMAT=fmt)
    return out
