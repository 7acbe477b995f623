"""The norm at decode sizes, where rows travel as packets and several programs share each one.

One program alone would spend longer on a row than the row spends on its way. Program `p` has
part `p % parts` of its rank's row `p // parts`.
"""

import torch
import triton
import triton.language as tl

from symfuse.comms.plan import Parts, packet_programs
from symfuse.fused.norm import Norm, add_residual, normalize, sum_pairwise, to_planes
from symfuse.fused.quant.codec import magnitudes
from symfuse.fused.quant.formats import Format
from symfuse.fused.rows import Rows
from symfuse.fused.tiles import Tile, first_column, store_rows, store_scale_words
from symfuse.runtime import layout
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.link import Link, healthy, pick
from symfuse.runtime.device.packets import exchange_packets
from symfuse.runtime.device.siblings import share_with_siblings
from symfuse.runtime.device.words import from_words, to_words
from symfuse.runtime.fabric import Fabric
from symfuse.runtime.kernels import THREADS
from symfuse.runtime.sizes import ceil_div, next_power_of_2

_LEAST_BLOCK = 1024
_MOST_PACKET_BYTES = 64 << 10  # Over all ranks, which one program's registers must hold.


def split_rows(fabric: Fabric, count: int, x: torch.Tensor) -> Rows | None:
    """`count` rows of `x` in as many parts as there are programs for. None if they do not fit."""
    hidden = x.shape[-1]
    parts = min(packet_programs(fabric) // max(count, 1), layout.MAX_SIBLINGS)
    if not parts:
        return None
    share = hidden if fabric.arch.backend == "cpu" else ceil_div(hidden, parts)
    block = max(next_power_of_2(share), _LEAST_BLOCK)
    if block * x.itemsize > min(layout.PACKET_BYTES, _MOST_PACKET_BYTES // fabric.world_size):
        return None
    return Rows(hidden, block, 1, x.itemsize, parts=ceil_div(hidden, block))


def threads_for(rows: Rows) -> int:
    """Eight elements each, or more. As fp8 they are the least that a thread can send."""
    return min(rows.block // 8, THREADS)


@triton.jit
def row_of(ROWS: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0) // ROWS.parts).to(tl.int64)


@triton.jit
def tile_of(count: tl.tensor, ROWS: tl.constexpr) -> Tile:
    """This program's row, if there is one among `count`."""
    exists = (row_of(ROWS) < count).to(tl.int32)
    return Tile(tl.zeros_like(exists), exists, exists)


@triton.jit
def size_of(tile: Tile, ROWS: tl.constexpr) -> tl.tensor:
    """The elements in this program's part."""
    return tile.count * tl.minimum(ROWS.width - first_column(ROWS), ROWS.block)


@triton.jit
def load_part(rows: tl.tensor, tile: Tile, ROWS: tl.constexpr) -> tl.tensor:
    # 8 bytes an access, which is a pair of packets: threads send just what they load.
    VECTOR: tl.constexpr = 8 // ROWS.itemsize
    column = first_column(ROWS) + tl.max_contiguous(tl.arange(0, ROWS.block), VECTOR)
    return tl.load(rows + row_of(ROWS) * ROWS.width + column, column < tile.count * ROWS.width, 0)


@triton.constexpr_function
def _has_row_scale(form: Format | None) -> bool:
    return form is not None and form.scaling == "fp32" and not form.group


@triton.jit
def norm_part(
    link: Link, total: tl.tensor, inputs: tl.tuple, norm: Norm, tile: Tile
) -> tuple[Link, tl.tuple]:
    """`add_norm_quantize` for one part of a row. After a fault it stores nothing."""
    PARTS: tl.constexpr = norm.rows.parts
    arch, live = link.frame.arch, Tile(tile.first, tile.count * healthy(link), tile.size)
    h = add_residual(total[None, :], inputs, norm, row_of(norm.rows), live, arch)
    squares = sum_pairwise(h * h)
    if PARTS > 1:
        link, terms = share_with_siblings(link, tl.sum(squares), PARTS, 0)
        squares = sum_pairwise(terms[None, :])
    y = normalize(h, squares, inputs, norm, arch)
    if PARTS > 1 and _has_row_scale(norm.form):
        link, peaks = share_with_siblings(link, tl.max(magnitudes(widen(y))), PARTS, 1)
        blocks = to_planes(y, inputs, norm, arch, tl.max(peaks))
    else:
        blocks = to_planes(y, inputs, norm, arch)
    return link, blocks


@triton.jit
def gather_parts(link: Link, planes: tl.tuple, blocks: tl.tuple, shards: Parts) -> Link:
    """Hand this part's values and scales to every rank, and store theirs. One trip.

    The scales follow the values, a word each, in the second half of a block of twice the size.
    """
    VALUES: tl.constexpr = planes[0].rows
    words = to_words(tl.ravel(blocks[0]))
    HALF: tl.constexpr = words.shape[0]
    size = tl.cdiv(size_of(Tile(0, 1, 1), VALUES) * VALUES.itemsize, 4)
    if len(planes) > 1:
        SCALES: tl.constexpr = blocks[1].shape[1]
        scales = tl.ravel(tl.broadcast_to(_as_word(blocks[1]), (HALF // SCALES, SCALES)))
        words, size = tl.ravel(tl.trans(tl.join(words, scales))), HALF + SCALES
    tiles = [tile_of(count, VALUES) for count in shards.counts]
    own = tile_of(pick(shards.counts, link.frame.rank), VALUES).count * size
    link, received = exchange_packets(
        link, [words for _ in tiles], [own for _ in tiles], [tile.count * size for tile in tiles]
    )
    if healthy(link):
        for rank in tl.static_range(len(tiles)):
            row = shards.offsets[rank] + row_of(VALUES)
            _store_words(planes, row, tiles[rank], received[rank], blocks[0].dtype)
    return link


@triton.jit
def _store_words(
    planes: tl.tuple, row: tl.tensor, tile: Tile, words: tl.tensor, DTYPE: tl.constexpr
) -> None:
    if len(planes) > 1:
        words, scales = tl.split(tl.trans(tl.reshape(words, (2, words.shape[0] // 2))))
        store_scale_words(planes[1], row, tile, scales)
    values = from_words(words, DTYPE)[None, :]
    store_rows(planes[0].pointer + row * planes[0].rows.width, tile, values, planes[0].rows)


@triton.jit
def _as_word(scales: tl.tensor) -> tl.tensor:
    return scales.to(tl.uint32, bitcast=scales.dtype.primitive_bitwidth == 32)
