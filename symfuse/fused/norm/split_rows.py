"""The norm at decode sizes, where rows travel as packets and several programs share each one.

One program alone would spend longer on a row than the row spends on its way. Program `p` has
part `p % parts` of its rank's row `p // parts`.
"""

import triton
import triton.language as tl

from symfuse.comms.rounds import PACKET_THREADS, packet_programs
from symfuse.comms.schedule import Parts
from symfuse.fused.norm.rmsnorm import (
    Norm,
    add_residual,
    load_norm_inputs,
    normalize,
    sum_pairwise,
    to_planes,
)
from symfuse.fused.quant.codec import magnitudes
from symfuse.fused.quant.formats import Format
from symfuse.fused.rows import Rows
from symfuse.fused.tiles import Tile, first_column, store_scale_words
from symfuse.runtime.calls import Buffer, Communicator
from symfuse.runtime.device import layout
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.link import Frame, Link, healthy, pick
from symfuse.runtime.device.packets import exchange, exchange_and_reduce
from symfuse.runtime.device.prefetch import prefetch_blocks, prefetch_run
from symfuse.runtime.device.siblings import share_with_siblings
from symfuse.runtime.device.target import await_stream
from symfuse.runtime.device.teams import (
    end_to_end,
    load_steps,
    step_index,
    store_steps,
    team_ranks,
    to_all_teams,
)
from symfuse.runtime.device.words import from_words, to_words
from symfuse.runtime.sizes import ceil_div, next_power_of_2

_LEAST_BLOCK = 1024
# On a shared GPU each waiting program keeps an SM from a peer's GEMM, so more rows are split less.
_FEW_ROWS, _SHARED_BLOCK = 16, 4096
_MOST_PACKET_BYTES = 64 << 10  # Over all ranks, which one program's registers must hold.


def split_rows(comm: Communicator, count: int, x: Buffer, relayed: bool = False) -> Rows | None:
    """`count` rows of `x` in as many parts as there are programs for. None if they do not fit.

    A program holds its part once for each rank, unless each rank sums and relays a shard of it.
    """
    hidden = x.shape[-1]
    parts = min(packet_programs(comm) // max(count, 1), layout.MAX_SIBLINGS)
    if not parts:
        return None
    share = hidden if comm.arch.backend == "cpu" else ceil_div(hidden, parts)
    if comm.ranks_per_gpu > 1 and count > _FEW_ROWS:
        share = max(share, min(hidden, _SHARED_BLOCK))
    block = max(next_power_of_2(share), _LEAST_BLOCK)
    copies = 1 if relayed else comm.world_size
    if block * x.itemsize > min(layout.PACKET_BYTES, _MOST_PACKET_BYTES // copies):
        return None
    return Rows(hidden, block, 1, x.itemsize, parts=ceil_div(hidden, block))


def threads_for(rows: Rows, world_size: int) -> int:
    """Each sends eight elements, or more. As fp8 they are the least that it can."""
    return min(rows.block * next_power_of_2(world_size) // 8, PACKET_THREADS)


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
def load_parts(
    frame: Frame, rows: tl.tensor, size: tl.tensor, norm: Norm, tile: Tile, TEAMS: tl.constexpr = 1
) -> tuple[tl.tuple, tl.tuple]:
    """For each team, `size` elements of this program's part of its `rows`; and the norm's inputs.

    `TEAMS` share a block. It comes before `begin`, so that the loads are on their way while the
    channel is claimed.
    """
    ROWS: tl.constexpr = norm.rows
    start = row_of(ROWS) * ROWS.width + first_column(ROWS)
    prefetch_blocks(frame, rows + start, size, ROWS.block // TEAMS)
    prefetch_run(frame, norm.weight + first_column(ROWS), size_of(tile, ROWS), ROWS.block)
    if norm.residual is not None:
        prefetch_run(frame, norm.residual + start, size_of(tile, ROWS), ROWS.block)
    await_stream(frame.arch)
    terms = load_steps(frame, rows + start, size, ROWS.block // TEAMS)
    return terms, load_norm_inputs(norm, row_of(ROWS), tile)


@triton.jit
def shard_size(size: tl.tensor, rank: tl.tensor, SHARD: tl.constexpr) -> tl.tensor:
    """How many of a part's `size` elements `rank` sums, if the sum is relayed."""
    return tl.minimum(tl.maximum(size - rank * SHARD, 0), SHARD)


@triton.jit
def relay_sum(
    link: Link, shards: tl.tuple, size: tl.tensor, BLOCK: tl.constexpr
) -> tuple[Link, tl.tensor]:
    """Each team has its rank's shard of a part. That rank sums it, and hands it out. Two trips."""
    frame = link.frame
    SHARD: tl.constexpr = BLOCK // len(frame.heaps)
    theirs = shard_size(size, team_ranks(frame), SHARD)
    own = shard_size(size, frame.rank.to(tl.int32), SHARD)
    link, shard = exchange_and_reduce(link, shards, theirs, own, "sum", ROOM=1)
    link, sums = exchange(link, to_all_teams(frame, shard), own, theirs, ROOM=1)
    total = end_to_end(sums)
    return link, tl.where(tl.arange(0, BLOCK) < size, total, tl.zeros_like(total))


@triton.constexpr_function
def _has_row_scale(fmt: Format | None) -> bool:
    return fmt is not None and fmt.scaling == "fp32" and not fmt.group


@triton.jit
def norm_part(
    link: Link, total: tl.tensor, inputs: tl.tuple, norm: Norm, tile: Tile
) -> tuple[Link, tl.tuple]:
    """`add_norm_quantize` for one part of a row. After a fault it stores nothing."""
    PARTS: tl.constexpr = norm.rows.parts
    arch, live = link.frame.arch, Tile(tile.first, tile.count * healthy(link), tile.size)
    if norm.residual_out.dtype.element_ty != total.dtype and norm.rows.block > 2048:
        # No registers to hold an fp32 residual earlier. The first loads are dropped.
        inputs = load_norm_inputs(norm, row_of(norm.rows), tile)
    h = add_residual(total[None, :], inputs, norm, row_of(norm.rows), live, arch)
    squares = sum_pairwise(h * h)
    if PARTS > 1:
        link, terms = share_with_siblings(link, tl.sum(squares), PARTS, 0)
        squares = sum_pairwise(terms[None, :])
    y = normalize(h, squares, inputs, norm, total.dtype, arch)
    if PARTS > 1 and _has_row_scale(norm.format):
        link, peaks = share_with_siblings(link, tl.max(magnitudes(widen(y))), PARTS, 1)
        blocks = to_planes(y, inputs, norm, arch, tl.max(peaks))
    else:
        blocks = to_planes(y, inputs, norm, arch)
    return link, blocks


@triton.jit
def gather_parts(link: Link, planes: tl.tuple, blocks: tl.tuple, shards: Parts) -> Link:
    """Hand this part's values and scales to every rank, and store theirs. One trip.

    The scales follow the values, a word each.
    """
    VALUES: tl.constexpr = planes[0].rows
    frame, ranks = link.frame, team_ranks(link.frame)
    steps = to_all_teams(frame, to_words(tl.ravel(blocks[0])))
    FIRST_SCALES: tl.constexpr = len(steps)
    index, length = step_index(frame, tl.uint32), size_of(Tile(0, 1, 1), VALUES)
    words = tl.cdiv(length * VALUES.itemsize, 4)
    if len(planes) > 1:
        steps += to_all_teams(frame, _as_word(tl.ravel(blocks[1])))
        words = FIRST_SCALES * index.shape[1] + blocks[1].shape[1]
    own = tile_of(pick(shards.counts, frame.rank), VALUES).count
    theirs = tile_of(pick(shards.counts, ranks), VALUES).count
    link, steps = exchange(link, steps, own * words, theirs * words)

    row, arrived = pick(shards.offsets, ranks) + row_of(VALUES), theirs * healthy(link)
    starts = planes[0].pointer + (row * VALUES.width + first_column(VALUES))
    values = [from_words(step, starts.dtype.element_ty) for step in steps[:FIRST_SCALES]]
    store_steps(frame, starts, arrived * length, values)
    for i in tl.static_range(len(steps) - FIRST_SCALES):
        place = i * index.shape[1] + index
        store_scale_words(planes[1], row, arrived, place, steps[FIRST_SCALES + i])
    return link


@triton.jit
def _as_word(scales: tl.tensor) -> tl.tensor:
    return scales.to(tl.uint32, bitcast=scales.dtype.primitive_bitwidth == 32)
