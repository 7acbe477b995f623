"""The quantisation formats. Rounding searches a table of each number format's values."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.reference.arithmetic import divide

GROUP_WIDTHS = {"fp8_per_group": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
POWERS_OF_TWO = torch.tensor(
    [2.0**n for n in range(-127, 128)], dtype=torch.float64
)  # by E8M0 code


class Format(NamedTuple):
    """The arguments of `symfuse.Quant`."""

    name: str
    scale: float | None = None
    layout: str = "row_major"
    ue8m0: bool = False
    dtype: torch.dtype | None = None
    group: int | None = None

    def __str__(self):
        options = [self.name, self.scale, self.layout != "row_major" and self.layout]
        options += [self.ue8m0 and "ue8m0", self.dtype and str(self.dtype).split("_")[-1]]
        return "-".join(str(option) for option in [*options, self.group] if option)

    def width(self, columns):
        """Of a group."""
        return self.group or GROUP_WIDTHS.get(self.name, columns)

    @property
    def is_fp4(self):
        return self.name.endswith("fp4")

    @property
    def global_scale(self):
        return torch.tensor([1.0 if self.scale is None else self.scale], dtype=torch.float32)


def quantize(x, quant):
    """Values and scales of a finite `x`, with the shapes and strides that consumers read."""
    x = x.float()
    columns = x.shape[-1]
    width = quant.width(columns)
    amax = F.pad(x.abs(), (0, -columns % width)).unflatten(-1, (-1, width)).amax(-1)
    scales = _scales(amax, quant)
    step = _steps(scales, quant, columns)
    scaled = torch.where(step == 0, torch.zeros_like(x).copysign(x), divide(x, step))
    if quant.name == "int8_per_token":
        values = scaled.round().clamp(-127, 127).to(torch.int8)
    elif quant.is_fp4:
        codes = _nearest(scaled, E2M1) + 8 * scaled.signbit()
        values = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    else:
        values = _to_fp8(scaled, quant.dtype or torch.float8_e4m3fn)
    return values, _lay_out(scales, quant)


def dequantize(values, scales, quant):
    if quant.is_fp4:
        codes = torch.stack([values % 16, values // 16], -1).flatten(-2).long()
        values = torch.cat([E2M1, -E2M1])[codes]
    return values.float() * steps(scales, quant, values.shape)


def steps(scales, quant, shape):
    """What one unit of each value is worth, in a tensor of the unquantised `shape`."""
    groups = math.ceil(shape[-1] / quant.width(shape[-1]))
    if quant.layout.startswith("swizzled"):
        where = _swizzled_offsets(math.prod(shape[:-1]), groups, quant.layout)
        codes = scales.view(torch.uint8).flatten()[where]
        scales = codes.view(scales.dtype).view(*shape[:-1], groups)
    elif quant.ue8m0:
        codes = torch.stack([scales.long() // 256**byte % 256 for byte in range(4)], -1)
        scales = codes.flatten(-2)[..., :groups].to(torch.uint8).view(torch.float8_e8m0fnu)
    return _steps(scales, quant, shape[-1]).expand(shape)


def _scales(amax, quant):
    match quant.name:
        case "fp8_static":
            return quant.global_scale
        case "fp8_per_token" | "fp8_per_group":
            top = torch.finfo(quant.dtype or torch.float8_e4m3fn).max
            scales = divide(amax, top).maximum(divide(1, top * 512))
            return _round_up_to_e8m0(scales) if quant.ue8m0 else scales
        case "int8_per_token":
            return divide(amax, 127).clamp(min=2.0**-96)
        case "mxfp8" | "mxfp4":
            return _round_up_to_e8m0(divide(amax, 6 if quant.is_fp4 else 448))
        case "nvfp4":
            return _to_fp8(quant.global_scale * divide(amax, 6), torch.float8_e4m3fn)
    raise ValueError(quant.name)


def _steps(scales, quant, columns):
    step = divide(scales.float(), quant.global_scale) if quant.name == "nvfp4" else scales.float()
    return step.repeat_interleave(quant.width(columns), -1)[..., :columns]


def _nearest(x, magnitudes):
    """The index of the magnitude nearest to |x|; of two equally near, the even one."""
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    x = x.abs().double().contiguous()
    ties_down, ties_up = (torch.bucketize(x, midpoints, right=right) for right in (False, True))
    return torch.where(ties_down % 2 == 0, ties_down, ties_up)


def _to_fp8(x, dtype):
    magnitudes = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    magnitudes = magnitudes[magnitudes.isfinite()]
    return magnitudes[_nearest(x, magnitudes)].float().copysign(x).to(dtype)  # an exact cast


def _round_up_to_e8m0(x):
    codes = torch.searchsorted(POWERS_OF_TWO, x.double().contiguous())
    return codes.to(torch.uint8).view(torch.float8_e8m0fnu)


def _lay_out(scales, quant):
    rows = math.prod(scales.shape[:-1])
    if quant.layout.startswith("swizzled"):
        groups, height = scales.shape[-1], 128 if quant.layout == "swizzled" else 8
        tiles = torch.zeros(_round_up(rows, height), _round_up(groups, 4), dtype=torch.uint8)
        where = _swizzled_offsets(rows, groups, quant.layout)
        tiles.view(-1)[where] = scales.view(torch.uint8).view(rows, groups)
        return tiles.view(scales.dtype)
    if quant.ue8m0:
        codes = F.pad(scales.view(torch.uint8).long(), (0, -scales.shape[-1] % 4))
        scales = sum(codes[..., byte::4] * 256**byte for byte in range(4)).to(torch.int32)
    if quant.layout == "column_major":
        columns = scales.new_zeros(scales.shape[-1], _round_up(rows, 4 if quant.ue8m0 else 1))
        return columns.T[:rows].view(scales.shape).copy_(scales)
    return scales


def _swizzled_offsets(rows, groups, layout):
    """cuBLAS: 128x4 tiles in row-major order, each holding rows r, r+32, r+64, r+96 together."""
    row, group = torch.arange(rows)[:, None], torch.arange(groups)
    if layout == "swizzled_8x4":  # TensorRT-LLM: [row tile, group tile, 8, 4].
        return (row // 8 * math.ceil(groups / 4) + group // 4) * 32 + row % 8 * 4 + group % 4
    tile = row // 128 * math.ceil(groups / 4) + group // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4


def _round_up(count, multiple):
    return math.ceil(count / multiple) * multiple
