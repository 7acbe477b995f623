"""Quantising and dequantising on one rank, with the arithmetic of the fused operations."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from symfuse.fused.local import begin_tile, launch_tiles
from symfuse.fused.planes import Planes, as_matrix, deliver_planes, resolve_quant
from symfuse.fused.quant.codec import dequantize_tile, load_given, quantize_tile
from symfuse.fused.quant.formats import Format, QuantLike, as_quant, format_of, scale_aside
from symfuse.fused.rows import MAX_HIDDEN, check_rows, planes_of, rows_of
from symfuse.fused.tiles import load_matrix, load_rows, store_planes, store_rows
from symfuse.runtime.calls import Buffer, Buffers, Delivery, Output, Planner, Request, check_tensor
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


def quantize_rows(
    plan: Planner, x: Buffer, fmt: Format | None, given: Buffer | float, outputs: Buffers
) -> None:
    planes = Planes.of(x, x.shape[:-1], fmt)
    matrices = planes.matrices(plan, outputs)
    launch_tiles(plan, _quantize_kernel, plan.dense(x), planes.rows, matrices, given, FORMAT=fmt)


def dequantize_rows(
    plan: Planner, planes: Buffers, fmt: Format, given: Buffer | float, out: Buffer
) -> None:
    """`planes` are laid out as `quantize_rows` leaves them."""
    rows = rows_of(out.shape[-1], out.itemsize, fmt)
    matrices = tuple(map(as_matrix, planes, planes_of(rows, fmt)))
    launch_tiles(plan, _dequantize_kernel, out, rows, matrices, given, FORMAT=fmt)


class Quantize(Request):
    name, is_collective = "quantize", False

    x: Buffer
    quant: QuantLike

    def check(self) -> None:
        check_rows("x", self.x)
        as_quant(self.quant)

    def outputs(self) -> list[Output]:
        fmt, _ = resolve_quant(self.quant, self.group)
        return Planes.of(self.x, self.x.shape[:-1], fmt).outputs()

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        quantize_rows(plan, self.x, *resolve_quant(self.quant, self.group), outputs)

    def result(self, outputs: Sequence[Any], by: Delivery) -> Any:
        return deliver_planes(outputs, self.quant, None, by)


class Dequantize(Request):
    name, is_collective = "dequantize", False

    values: Buffer
    scales: Buffer
    quant: QuantLike

    @property
    def format(self) -> Format:
        return format_of(scale_aside(self.quant), self.group.arch)

    @property
    def hidden(self) -> int:
        packed = 8 // self.format.element.bits
        return self.values.shape[-1] * packed if self.values.dim() else 0

    def check(self) -> None:
        check_tensor("values", self.values, None, dtypes=[self.format.element.dtype])
        if not 1 <= self.hidden <= MAX_HIDDEN:
            shape = list(self.values.shape)
            raise ValueError(f"rows must have 1 to {MAX_HIDDEN} values, got shape {shape}")
        check_tensor("scales", self.scales, None, dtypes=[self.format.scale_dtype])
        if self.format.is_static and self.scales.numel() != 1:
            raise ValueError(f"fp8_static has one scale, got shape {list(self.scales.shape)}")

    def outputs(self) -> list[Output]:
        return [Output("out", None, (*self.values.shape[:-1], self.hidden), torch.float32)]

    def plan(self, plan: Planner, outputs: Buffers) -> None:
        fmt, values, scales, [out] = self.format, plan.dense(self.values), self.scales, outputs
        if fmt.is_static:
            return dequantize_rows(
                plan, [values], fmt, plan.clone(scales) if scales.lazy else scales, out
            )
        wanted = Planes.of(out, out.shape[:-1], fmt).outputs()[1]
        check_tensor("scales", scales, None, shape=wanted.shape)
        if not scales.is_dense(wanted.strides):
            scales = plan.copy(plan.empty(scales.shape, scales.dtype, wanted.strides), scales)
        _, given = resolve_quant(self.quant, self.group)
        dequantize_rows(plan, [values, scales], fmt, given, out)
