"""What both fused norms share: their arguments, their result, and their arithmetic."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import Output, check_tensor, dense
from symfuse.fused.local import begin_tile, launch_tiles
from symfuse.fused.outputs import OutLike, Planes, check_disjoint, describe, resolve_quant
from symfuse.fused.quant.codec import load_given, quantize_tile
from symfuse.fused.quant.formats import Format, QuantLike
from symfuse.fused.rows import FLOATS, Matrix, Rows, planes_of, rows_of
from symfuse.fused.tiles import Tile, columns, first_column, load_rows, store_planes, store_rows
from symfuse.runtime.arch import Arch
from symfuse.runtime.call import Call
from symfuse.runtime.device.floats import narrow, widen

_EARLY_WEIGHT = tl.constexpr(4096)  # The longest that is loaded before the sum.


@dataclass(frozen=True, slots=True)
class NormResult:
    values: torch.Tensor
    """The normalised rows, quantised if asked."""
    scales: torch.Tensor | None
    """None without quantisation."""
    residual: torch.Tensor
    """The sum over ranks plus the residual: the next layer's residual."""
    normed: torch.Tensor | None = None
    """With `keep_normed`, the rows of `values` before quantisation."""


class Norm(NamedTuple):
    """A kernel's view of the norm."""

    weight: torch.Tensor
    weight_offset: float
    eps: float
    residual: torch.Tensor | None
    residual_out: tl.tensor
    given_scale: torch.Tensor | float
    rows: Rows
    format: Format | None
    keep_normed: bool


@triton.jit
def sum_pairwise(tile: tl.tensor) -> tl.tensor:
    """Each row's sum, neighbours first.

    `tl.sum`'s order follows the register layout, which differs between kernels. A sum of two
    terms has no order, so this tree gives the same bits in every kernel and on every target.
    """
    for _ in tl.static_range(15):
        if tile.shape[1] > 1:
            tile = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2))
            if tile.shape[1] > 16:
                tile = tl.sum(tile, axis=2)
            else:  # The last terms are in different warps. This moves them once, not per level.
                tile = tl.split(tile)[0] + tl.split(tile)[1]
    return tile


@triton.jit
def _load_weight(norm: Norm) -> tl.tensor:
    column = columns(norm.rows)
    return tl.load(norm.weight + column, column < norm.rows.width, 0)


@triton.jit
def load_norm_inputs(norm: Norm, chunk_row: tl.tensor, tile: Tile) -> tl.tuple:
    """What `add_norm_quantize` reads. Loading it early hides its latency behind the sum's."""
    ROWS: tl.constexpr = norm.rows
    if norm.residual is None:
        residual = tl.full((ROWS.per_tile, ROWS.block), 0, tl.float32)
    else:
        residual = load_rows(norm.residual + chunk_row * ROWS.width, tile, ROWS)
    return _load_weight(norm), residual, load_given(norm.given_scale)


@triton.jit
def add_residual(
    total: tl.tensor,
    inputs: tl.tuple,
    norm: Norm,
    chunk_row: tl.tensor,
    tile: Tile,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Store the new residual, and return it in fp32."""
    hidden = narrow(widen(total) + widen(inputs[1]), total.dtype, ARCH)
    store_rows(norm.residual_out + chunk_row * norm.rows.width, tile, hidden, norm.rows)
    return widen(hidden)


@triton.jit
def normalize(
    h: tl.tensor, squares: tl.tensor, inputs: tl.tuple, norm: Norm, ARCH: tl.constexpr
) -> tl.tensor:
    """`squares` is each row's sum of them."""
    rms, weight = tl.sqrt_rn(tl.div_rn(squares, norm.rows.width) + norm.eps), inputs[0]
    if norm.rows.block > _EARLY_WEIGHT:
        weight = _load_weight(norm)  # No registers to hold it earlier. The first load is dropped.
    y = h * tl.div_rn(1.0, rms) * (widen(weight) + norm.weight_offset)
    return narrow(y, norm.residual_out.dtype.element_ty, ARCH)


@triton.jit
def to_planes(
    y: tl.tensor, inputs: tl.tuple, norm: Norm, ARCH: tl.constexpr, amax: tl.tensor | None = None
) -> tl.tuple:
    if norm.format is None:
        planes = (y,)
    else:
        width = norm.rows.width - first_column(norm.rows)
        planes = quantize_tile(widen(y), inputs[2], width, norm.format, ARCH, amax)
        if norm.keep_normed:
            planes += (y,)
    return planes


@triton.jit
def norm_quantize(h: tl.tensor, inputs: tl.tuple, norm: Norm, ARCH: tl.constexpr) -> tl.tuple:
    """The result's planes, from whole rows of the new residual."""
    return to_planes(normalize(h, sum_pairwise(h * h), inputs, norm, ARCH), inputs, norm, ARCH)


@triton.jit
def add_norm_quantize(
    total: tl.tensor,
    inputs: tl.tuple,
    norm: Norm,
    chunk_row: tl.tensor,
    tile: Tile,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Store the new residual, and return the result's planes. It rounds as unfused code does."""
    h = add_residual(total, inputs, norm, chunk_row, tile, ARCH)
    return norm_quantize(h, inputs, norm, ARCH)


@triton.jit
def _norm_kernel(
    total: tl.tensor,
    count: tl.tensor,
    norm: Norm,
    planes: tl.tuple,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    row, tile = begin_tile(count, ROWS, ARCH)
    inputs = load_norm_inputs(norm, row, tile)
    rows = load_rows(total + row * ROWS.width, tile, ROWS)
    store_planes(planes, row, tile, add_norm_quantize(rows, inputs, norm, row, tile, ARCH))


class NormCall:
    """A fused norm's checked arguments and its outputs."""

    def __init__(
        self,
        call: Call,
        x: torch.Tensor,
        weight: torch.Tensor,
        *,
        residual: torch.Tensor | None,
        residual_out: torch.Tensor | None,
        residual_shape: tuple[int, ...],
        out: OutLike,
        out_leading: tuple[int, ...],
        eps: float,
        weight_offset: float,
        quant: QuantLike | None,
        keep_normed: bool,
    ) -> None:
        device, hidden = x.device, x.shape[-1]
        check_tensor("weight", weight, device, dtypes=FLOATS, shape=[hidden])
        if residual is not None:
            check_tensor("residual", residual, device, dtypes=[x.dtype], shape=residual_shape)
            residual = dense(residual)
        if not (0 <= eps < math.inf and math.isfinite(weight_offset)):
            raise ValueError(
                f"eps must be finite and not negative, and weight_offset finite: "
                f"got {eps} and {weight_offset}"
            )
        fmt, given = (None, 1.0) if quant is None else resolve_quant(quant, device, call.comm.arch)
        rows, weight = rows_of(hidden, x.itemsize, fmt), dense(weight)
        reads = (x, residual)
        self._keep_normed = bool(keep_normed)
        self._residual = Output(
            "residual_out", residual_out, residual_shape, x.dtype, device, reads=reads
        )
        self.planes = Planes(
            out, out_leading, x, rows, fmt, given, reads=reads, keep_unquantised=self._keep_normed
        )
        self.results = [self._residual.buffer, *self.planes.buffers]
        check_disjoint(weight, *self.results)
        self.norm = Norm(
            weight,
            float(weight_offset),
            float(eps),
            residual,
            self._residual.buffer,
            given,
            rows,
            fmt,
            self._keep_normed,
        )
        self.agreed: dict[str, object] = {
            "shape": (*x.shape,),
            "dtype": x.dtype,
            "quant": describe(fmt, given),
            "eps": float(eps),
            "weight_offset": float(weight_offset),
            "keep_normed": self._keep_normed,
        }

    def tiled(self, rows: Rows) -> tuple[Norm, tuple[Matrix, ...]]:
        """A kernel's views of the norm and of its planes, with another tile."""
        shapes = (*planes_of(rows, self.norm.format), rows)
        planes = zip(self.planes.matrices(), shapes, strict=False)
        return self.norm._replace(rows=rows), tuple(m._replace(rows=shape) for m, shape in planes)

    def launch_on(self, total: torch.Tensor, arch: Arch) -> None:
        """Queue the norm of rows that this rank has summed already."""
        args = self.norm, self.planes.matrices()
        launch_tiles(_norm_kernel, total, self.norm.rows, args, arch, threads=512)

    def deliver(self) -> NormResult:
        values, scales, last = self.planes.deliver()
        return NormResult(
            values, scales, self._residual.deliver(), last if self._keep_normed else None
        )
