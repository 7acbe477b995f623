"""Device side: the residual, the norm and the quantisation, as every fused norm does them."""

from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.fused.local import begin_tile, launch_tiles
from symfuse.fused.planes import Planes
from symfuse.fused.quant.codec import load_given, quantize_tile
from symfuse.fused.quant.formats import Format
from symfuse.fused.rows import Matrix, Rows
from symfuse.fused.tiles import Tile, columns, first_column, load_rows, store_planes, store_rows
from symfuse.runtime.calls import Buffer, Buffers, Planner
from symfuse.runtime.device.floats import narrow, widen

_EARLY_WEIGHT = tl.constexpr(4096)  # The longest that is loaded before the sum.


class Norm(NamedTuple):
    """A kernel's view of the norm."""

    weight: Buffer
    weight_offset: float
    eps: float
    residual: Buffer | None
    residual_out: tl.tensor
    given_scale: Buffer | float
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
def _load_weight(norm: Norm, COPIES: tl.constexpr = 1) -> tl.tensor:
    column = tl.broadcast_to(columns(norm.rows), (COPIES, norm.rows.block))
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
    hidden = narrow(widen(total) + widen(inputs[1]), norm.residual_out.dtype.element_ty, ARCH)
    store_rows(norm.residual_out + chunk_row * norm.rows.width, tile, hidden, norm.rows)
    return widen(hidden)


@triton.jit
def normalize(
    h: tl.tensor,
    squares: tl.tensor,
    inputs: tl.tuple,
    norm: Norm,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """`squares` is each row's sum of them."""
    rms, weight = tl.sqrt_rn(tl.div_rn(squares, norm.rows.width) + norm.eps), inputs[0]
    if norm.rows.block > _EARLY_WEIGHT:
        # No registers to hold it earlier, so the first load is dropped. As a single row it could
        # take the layout of a copy of that shape, and the whole tile would pass shared memory.
        weight = _load_weight(norm, h.shape[0])
    y = h * tl.div_rn(1.0, rms) * (widen(weight) + norm.weight_offset)
    return narrow(y, DTYPE, ARCH)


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
def norm_quantize(
    h: tl.tensor, inputs: tl.tuple, norm: Norm, DTYPE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """The result's planes, from whole rows of the new residual."""
    y = normalize(h, sum_pairwise(h * h), inputs, norm, DTYPE, ARCH)
    return to_planes(y, inputs, norm, ARCH)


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
    return norm_quantize(h, inputs, norm, total.dtype, ARCH)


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


class NormJob(NamedTuple):
    """A norm's inputs and its outputs: the planes, then the new residual."""

    norm: Norm
    planes: Planes
    outputs: Buffers

    def arguments(self, plan: Planner, rows: Rows) -> tuple[Norm, tuple[Matrix, ...]]:
        """A kernel's views of the norm and of its planes, with this tile."""
        matrices = self.planes._replace(tile=rows).matrices(plan, self.outputs[:-1])
        return self.norm._replace(rows=rows), matrices

    @property
    def results(self) -> list[Buffer]:
        return [self.outputs[-1], *self.outputs[:-1]]

    def launch_on(self, plan: Planner, total: Buffer) -> None:
        """Queue the norm of rows that this rank has summed already."""
        rows = self.norm.rows
        launch_tiles(plan, _norm_kernel, total, rows, *self.arguments(plan, rows), threads=512)
