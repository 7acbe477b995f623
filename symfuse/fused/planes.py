"""A result in some format, as *planes*: its values, any scales, perhaps its unquantised rows."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from symfuse.fused.quant.formats import (
    SWIZZLES,
    Format,
    QuantLike,
    as_quant,
    format_of,
    static_scale,
)
from symfuse.fused.rows import Matrix, Rows, planes_of, rows_of
from symfuse.runtime.calls import (
    WRITTEN,
    Buffer,
    Buffers,
    Delivery,
    Group,
    Output,
    Planner,
    check_tensor,
)
from symfuse.runtime.sizes import round_up

OutLike = Tensor | tuple[Tensor, Tensor | None] | None
Outs = Annotated[Buffer | tuple[Buffer, Buffer | None] | None, WRITTEN]


def resolve_quant(quant: QuantLike | None, group: Group) -> tuple[Format | None, Buffer | float]:
    """A format for kernels, and the scale that its user gave."""
    if quant is None:
        return None, 1.0
    options = as_quant(quant)
    fmt, scale = format_of(options, group.arch), options.scale
    if isinstance(scale, Buffer):
        check_tensor("quant's scale", scale, group.device, dtypes=[torch.float32])
        if scale.numel() != 1 or scale.lazy:
            raise ValueError(f"quant's scale must be one plain float32, got {scale}")
        return fmt, scale
    return fmt, float(scale or 1)


def quant_term(quant: QuantLike | None, group: Group) -> str | None:
    """What ranks must agree on. A scale on the device is out of the host's sight."""
    fmt, given = resolve_quant(quant, group)
    return f"{fmt} by {'a tensor' if isinstance(given, Buffer) else given}" if fmt else None


def scales_geometry(
    leading: Sequence[int], scales: Rows, fmt: Format
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The shape of the scales of rows with these leading dimensions, and any special strides."""
    count = math.prod(leading)
    if fmt.layout in SWIZZLES:
        return (round_up(count, SWIZZLES[fmt.layout]), round_up(scales.width, 4)), None
    if fmt.layout == "row_major":
        return (*leading, scales.width), None
    row_strides = (math.prod(leading[i + 1 :]) for i in range(len(leading)))
    column_stride = round_up(count, 4) if fmt.scaling == "ue8m0" else count
    return (*leading, scales.width), (*row_strides, column_stride)


def as_matrix(buffer: Buffer, rows: Rows) -> Matrix:
    return Matrix(buffer, buffer.strides[-1], rows)


class Planes(NamedTuple):
    leading: Sequence[int]
    """The dimensions that number its rows."""
    hidden: int
    dtype: torch.dtype
    """Of the unquantised rows."""
    format: Format | None
    keep_unquantised: bool = False
    tile: Rows | None = None
    """Of the unquantised rows, if not the usual one."""

    @staticmethod
    def of(x: Buffer, leading: Sequence[int], fmt: Format | None, keep: bool = False) -> "Planes":
        """For rows like those of `x`."""
        return Planes(leading, x.shape[-1], x.dtype, fmt, keep)

    @property
    def rows(self) -> Rows:
        return self.tile or rows_of(int(self.hidden), self.dtype.itemsize, self.format)

    def tiles(self) -> tuple[Rows, ...]:
        kept = [self.rows] if self.format and self.keep_unquantised else []
        return (*planes_of(self.rows, self.format), *kept)

    @property
    def row_bytes(self) -> int:
        """What a row takes in a staging buffer."""
        return sum(tile.padded_bytes for tile in self.tiles())

    def outputs(self, out: Any = None, reads: Sequence[Buffer | None] = ()) -> list[Output]:
        out_values, out_scales = _unpack(out, self.format is not None)
        if (fmt := self.format) is None:
            return [Output("out", out_values, (*self.leading, self.hidden), self.dtype, reads)]
        values, *scales = planes_of(self.rows, fmt)
        outputs = [
            Output("out[0]", out_values, (*self.leading, values.width), fmt.element.dtype, reads)
        ]
        for plane in scales:
            shape, strides = scales_geometry(self.leading, plane, fmt)
            outputs.append(Output("out[1]", out_scales, shape, fmt.scale_dtype, reads, 0, strides))
        if self.keep_unquantised:
            outputs.append(Output("normed", None, (*self.leading, self.hidden), self.dtype))
        return outputs

    def matrices(self, plan: Planner, buffers: Buffers) -> tuple[Matrix, ...]:
        """The outputs as a kernel that fills them takes them."""
        tiles = self.tiles()
        if len(tiles) > 1 and buffers[1].numel() > math.prod(self.leading) * tiles[1].width:
            plan.zero(buffers[1])  # GEMMs read the padding of swizzled scales.
        return tuple(map(as_matrix, buffers, tiles))


def deliver_planes(
    outputs: Sequence[Any], quant: QuantLike | None, out: Any, by: Delivery
) -> tuple[Any, Any]:
    """`(values, scales)` for the caller. A static scale is no output: it is handed back."""
    out_values, out_scales = _unpack(out, quant is not None)
    if quant is None:
        return by.put("out", out_values, outputs[0]), None
    scale: Any = static_scale(quant)
    if scale is None:
        scales = outputs[1]
    else:
        scales = by.scalar(scale) if isinstance(scale, (int, float)) else scale.view(1)
    return by.put("out[0]", out_values, outputs[0]), by.put("out[1]", out_scales, scales)


def _unpack(out: Any, quantised: bool) -> tuple[Any, Any]:
    if out is None:
        return None, None
    if not quantised and isinstance(out, (Buffer, Tensor)):
        return out, None
    if quantised and isinstance(out, (tuple, list)) and len(out) == 2:
        return out[0], out[1]
    wanted = "(values, scales) with quant" if quantised else "one tensor without quant"
    raise TypeError(f"out must be {wanted}, got {'a tensor' if quantised else type(out).__name__}")
