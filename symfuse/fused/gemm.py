"""The core of every GEMM: one tile of `a @ b.T`, for plain and quantised operands.

A program runs the whole depth of its tile, in order, so a result never depends on timing. Few
rows get narrow tiles, to keep every SM streaming weights.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import triton
import triton.language as tl

from symfuse.fused.quant.codec import dequantize_tile
from symfuse.fused.quant.elements import decode
from symfuse.fused.quant.formats import Format
from symfuse.runtime.arch import Arch
from symfuse.runtime.constant import Constant
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.sizes import ceil_div, next_power_of_2

FULL_GRID = 104
"""Programs that keep most of an H100 busy: `full_grid(132)`."""

BLOCK = 128
"""The side of a block of fp8 weights that share a scale."""

_BAND = tl.constexpr(8)


@dataclass(frozen=True)
class Storage(Constant):
    """How a row-major matrix and its row-major scales lie in memory."""

    width: int
    """Elements in a row: the depth of the GEMM."""
    format: Format | None = None
    rows_per_scale: int = 1
    split: int = 0
    """If not zero, the matrix is two halves of this many rows, each with scales of its own."""

    def __setstate__(self, state: dict[str, object]) -> None:
        """Earlier pickles of `Experts` call the format "form"."""
        self.__dict__.update(
            {"format" if name == "form" else name: it for name, it in state.items()}
        )

    @cached_property
    def packed(self) -> int:
        return 8 // self.format.element.bits if self.format else 1

    @cached_property
    def element(self) -> str:
        """The 8-bit type in which it is multiplied, if any. 4-bit types are decoded first."""
        return self.format.element.name if self.format and self.packed == 1 else ""

    @cached_property
    def group(self) -> int:
        return self.format.group if self.format else 0

    @cached_property
    def scale_rows_per_half(self) -> int:
        return ceil_div(self.split, self.rows_per_scale)

    @cached_property
    def scales_per_row(self) -> int:
        return ceil_div(self.width, self.group) if self.group else 1


class Operand(NamedTuple):
    """A stack of matrices. Without a format, `scales` is any pointer."""

    data: tl.tensor
    scales: tl.tensor
    stride: int
    """Rows from one matrix to the next. Zero repeats one matrix."""
    storage: Storage


class Lines(NamedTuple):
    """The rows of an operand that a tile takes, and which of them exist."""

    at: tl.tensor
    live: tl.tensor


class Run(NamedTuple):
    """`Lines` that follow each other from `first`, and so can load by TMA."""

    at: tl.tensor
    live: tl.tensor
    first: tl.tensor
    descriptor: tl.tensor_descriptor


@dataclass(frozen=True)
class Blocks(Constant):
    """A tile's shape, and how its program runs."""

    rows: int
    columns: int
    depth: int
    stages: int
    threads: int

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


def full_grid(sm_count: int) -> int:
    """Programs that keep most of that many SMs busy."""
    return max(sm_count // 10, 1) * 8


def agreed_grid(programs: int) -> int:
    """The same for a kernel that meets its peers, from the budget that all ranks have."""
    return min(programs, max(full_grid(programs), FULL_GRID))


@cache
def choose_blocks(
    rows: int,
    columns: int,
    a: Storage,
    b: Storage,
    itemsize: int,
    arch: Arch,
    *,
    programs: int | None = None,
    area: int = 128 * 256,
    summed: bool = False,
) -> Blocks:
    """The largest tile within `area` that still gives `programs` tiles. `itemsize` is `a`'s.

    By default that is this GPU's full grid. `summed` says that a tile adds up several GEMMs.
    """
    programs = programs or full_grid(arch.sm_count)
    group, wgmma = b.element and (a.group or b.group), arch.matrix_units == "wgmma"
    if arch.backend == "cpu":  # The interpreter pays by the operation, whatever its size.
        m, n, programs = 64, 256, 1
    elif itemsize == 4 or b.packed > 1 or (group and arch.matrix_units in ("mma", "tcgen05")):
        m, n = 64, 64  # These pass through registers, and would spill from a larger tile.
    elif arch.shared_kib < 128:
        m, n = 64, 128
    else:  # Scales that change along the depth need a second accumulator.
        wide = wgmma and rows > 128 and not (group or (summed and b.format))
        m, n = 128, 256 if wide else 128
    # Hopper's 8-bit units take 64 rows, and beat its older instructions even on one.
    least = 64 if b.element and wgmma and area >= 64 * 32 else 16
    m = min(m, max(next_power_of_2(rows), least))
    while m * n > max(area, 16 * 32) or (
        n > 32 and ceil_div(rows, m) * ceil_div(columns, n) < programs
    ):
        m, n = (m // 2, n) if m > n or n == 32 else (m, n // 2)

    if group:
        depth = group
    elif arch.backend == "cpu":
        depth = 256
    else:  # A small tile goes deeper, to keep as many bytes in flight.
        depth = (128 if m + n >= 128 or itemsize == 4 else 256 if m + n > 64 else 512) // itemsize
    depth = max(depth, b.group)
    large = m * n >= 128 * 128
    # Small programs go two to an SM, so that one's first loads overlap the other's last.
    alone = m >= 64 and ceil_div(rows, m) * ceil_div(columns, n) * 4 <= programs * 5
    room = min(arch.shared_kib - 16, 200 if large or alone else 96) << 10
    stages = min(max(room // ((m + n) * depth * itemsize), 2), 6 if large else 8)
    if arch.backend == "hip":  # Its stages wait in registers.
        return Blocks(m, n, depth, 2, 512 if large else 256)
    return Blocks(m, n, depth, stages, 256 if large or itemsize == 4 else 128)


@triton.jit
def tile_at(
    index: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down bands of a few rows, so that programs that run together share their loads."""
    top = index // (_BAND * COLUMN_TILES) * _BAND
    height = tl.minimum(row_tiles - top, _BAND)
    within = index - top * COLUMN_TILES
    return top + within % height, within // height


@triton.jit
def lines_from(first: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> Lines:
    at = first + tl.arange(0, SIZE)
    return Lines(at, at < count)


@triton.jit
def matrix_of(stack: Operand, index: tl.tensor) -> Operand:
    storage = stack.storage
    scale_rows = (stack.stride + (storage.rows_per_scale - 1)) // storage.rows_per_scale
    if storage.split != 0:
        scale_rows = 2 * storage.scale_rows_per_half
    return Operand(
        stack.data + index * stack.stride * (storage.width // storage.packed),
        stack.scales + index * scale_rows * storage.scales_per_row,
        stack.stride,
        storage,
    )


@triton.jit
def _load_columns(
    matrix: tl.tensor, lines: Lines, step: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    column = step * SIZE + tl.arange(0, SIZE)[None, :]
    live = lines.live[:, None]
    if WIDTH % SIZE != 0:
        live = live & (column < WIDTH)
    return tl.load(matrix + lines.at.to(tl.int64)[:, None] * WIDTH + column, live, 0.0)


@triton.jit
def _load_values(
    x: Operand,
    lines: Lines,
    step: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """A block as `tl.dot` takes it. A 4-bit type becomes `DTYPE`, scales included."""
    storage = x.storage
    FORMAT: tl.constexpr = storage.format
    values = x.data
    if ARCH.backend != "cpu":
        # Typed at the pointer, the block goes from shared memory straight to the matrix units.
        if storage.element == "e4m3fn":
            values = x.data.to(tl.pointer_type(tl.float8e4nv))
        elif storage.element == "e4m3fnuz":
            values = x.data.to(tl.pointer_type(tl.float8e4b8))
    if len(lines) > 2:  # A `Run`.
        block = lines.descriptor.load([lines.first, step * DEPTH])
    else:
        block = _load_columns(
            values, lines, step, DEPTH // storage.packed, storage.width // storage.packed
        )
    if storage.packed > 1:
        scales = _load_columns(
            x.scales, lines, step, DEPTH // storage.group, storage.scales_per_row
        )
        block = narrow(dequantize_tile((block, widen(scales)), 1.0, FORMAT), DTYPE, ARCH)
    if ARCH.backend == "cpu":  # Its dot is right in neither fp8 nor bf16.
        if block.dtype == tl.uint8:
            block = decode(block, FORMAT.element)
        block = widen(block)
    return block


@triton.jit
def _load_scales(x: Operand, lines: Lines, step: tl.tensor) -> tl.tensor:
    at = lines.at
    if x.storage.split != 0:  # As if the first half were padded to whole blocks.
        padded = x.storage.scale_rows_per_half * x.storage.rows_per_scale
        at = tl.where(at < x.storage.split, at, at + (padded - x.storage.split))
    scales = x.scales + at // x.storage.rows_per_scale * x.storage.scales_per_row
    if x.storage.group != 0:
        scales += step
    return tl.load(scales, lines.live, 0.0)


@triton.jit
def _add_scaled(
    total: tl.tensor,
    product: tl.tensor,
    a: Operand,
    rows: Lines,
    b: Operand,
    columns: Lines,
    step: tl.tensor,
) -> tl.tensor:
    scales = _load_scales(a, rows, step)[:, None] * _load_scales(b, columns, step)[None, :]
    return tl.fma(product.to(tl.float32), scales, total)


@triton.jit
def zero_tile(BLOCKS: tl.constexpr, DTYPE: tl.constexpr = tl.float32) -> tl.tensor:
    ROWS: tl.constexpr = BLOCKS.rows
    COLUMNS: tl.constexpr = BLOCKS.columns
    return tl.zeros((ROWS, COLUMNS), DTYPE)


@triton.jit
def add_gemm(
    total: tl.tensor,
    a: Operand,
    rows: Lines,
    b: Operand,
    columns: Lines,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """`total + a[rows] @ b[columns].T` in fp32. Both have one type, unless `b` has 4 bits."""
    DTYPE: tl.constexpr = a.data.dtype.element_ty
    STEPS: tl.constexpr = (a.storage.width + BLOCKS.depth - 1) // BLOCKS.depth
    STAGES: tl.constexpr = BLOCKS.stages
    SCALED: tl.constexpr = b.storage.element != ""
    GROUPED: tl.constexpr = a.storage.group + b.storage.group != 0
    product = total
    if SCALED:
        product = zero_tile(BLOCKS, tl.int32 if DTYPE == tl.int8 else tl.float32)
    # Only this loop is pipelined. It holds no wait that a load could be moved across.
    for step in tl.range(0, STEPS, num_stages=STAGES):
        left = _load_values(a, rows, step, BLOCKS.depth, DTYPE, ARCH)
        right = tl.trans(_load_values(b, columns, step, BLOCKS.depth, DTYPE, ARCH))
        if SCALED and GROUPED:
            total = _add_scaled(total, tl.dot(left, right), a, rows, b, columns, step)
        elif DTYPE == tl.float32:
            product = tl.dot(left, right, product, input_precision="ieee")
        else:
            product = tl.dot(left, right, product, out_dtype=product.dtype)
    if not SCALED:
        total = product
    elif not GROUPED:
        total = _add_scaled(total, product, a, rows, b, columns, 0)
    return total


@triton.jit
def store_tile(
    matrix: tl.tensor,
    rows: Lines,
    columns: Lines,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Write an fp32 tile to a row-major matrix, or add it to what is there. It rounds once."""
    places = matrix + rows.at.to(tl.int64)[:, None] * WIDTH + columns.at[None, :]
    live = rows.live[:, None] & columns.live[None, :]
    if ADD:
        tile += widen(tl.load(places, live))
    tl.store(places, narrow(tile, matrix.dtype.element_ty, ARCH), live)
