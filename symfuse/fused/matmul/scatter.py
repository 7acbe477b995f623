"""The product, then reduce-scatter. A rank's links carry `(W - 1) / W` of its product out.

In the overlapped kernel a tile has an equal share of rows from every shard. So few rows still
make full tiles, every tile loads all links alike, and peer programs sum just the tiles that they made.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from symfuse.comms.cost import choose
from symfuse.comms.reduce_scatter import launch_scatter, scatter_costs
from symfuse.comms.schedule import Parts
from symfuse.fused.gemm import (
    FULL_GRID,
    Lines,
    Operand,
    Storage,
    choose_blocks,
    lines_from,
    tile_at,
)
from symfuse.fused.matmul.choice import wait_lightly
from symfuse.fused.matmul.local import (
    Product,
    column_tiles,
    gemm_tile,
    multiply,
)
from symfuse.fused.moe.experts import BLOCK
from symfuse.runtime.call import Call
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import narrow
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy, pick
from symfuse.runtime.device.reduce import reduce_blocks
from symfuse.runtime.device.teams import covering
from symfuse.runtime.launch.kernels import THREADS
from symfuse.runtime.sizes import ceil_div, next_power_of_2, round_up
from symfuse.runtime.tape import off_tape, scratch

_PANEL_STEP = 2 * BLOCK  # Columns: whole tiles, and whole blocks of scales.


@triton.jit
def _shared_rows(shards: Parts, row_tile: tl.tensor, ROWS: tl.constexpr) -> Lines:
    """A tile's rows: its share of each shard in turn."""
    SHARE: tl.constexpr = ROWS // len(shards.counts)
    line = tl.arange(0, ROWS)
    owner, row = line // SHARE, row_tile * SHARE + line % SHARE
    live = (owner < len(shards.counts)) & (row < pick(shards.counts, owner))
    return Lines(pick(shards.offsets, owner) + row, live)


@triton.jit
def _push_tile(link: Link, tile: tl.tensor, live: tl.tensor, slot: tl.tensor) -> None:
    """Mail each live row to its owner, which may be this rank."""
    SHARE: tl.constexpr = tile.shape[0] // len(link.frame.heaps)
    line, column = tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[1])
    mail = (
        send_buffer(link, line // SHARE, tile.dtype) + (slot * SHARE + line % SHARE) * tile.shape[1]
    )
    tl.store(mail[:, None] + column[None, :], tile, live[:, None])


@triton.jit
def _sum_tile(
    link: Link,
    out: tl.tensor,
    shards: Parts,
    row_tile: tl.tensor,
    columns: Lines,
    slot: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """After a barrier, sum what all ranks have mailed of this rank's share of a tile."""
    WORLD: tl.constexpr = len(link.frame.heaps)
    SHARE: tl.constexpr = BLOCKS.rows // WORLD
    STEP: tl.constexpr = BLOCKS.rows // covering(WORLD)  # All terms together fill a tile.
    count = tl.minimum(pick(shards.counts, link.frame.rank) - row_tile * SHARE, SHARE).to(tl.int32)
    for first in range(0, count, STEP):
        line = first + tl.arange(0, STEP)[:, None]
        at = (slot * SHARE + line) * BLOCKS.columns + tl.arange(0, BLOCKS.columns)[None, :]
        terms: tl.tuple = ()
        for source in tl.static_range(WORLD):
            terms += (tl.load(recv_buffer(link, source, out.dtype.element_ty) + at, line < count),)
        places = out + (row_tile * SHARE + line).to(tl.int64) * WIDTH + columns.at[None, :]
        total = reduce_blocks(terms, "sum", link.frame.arch)
        tl.store(places, total, (line < count) & columns.live[None, :])


@triton.jit
def _matmul_scatter_kernel(
    frame: Frame,
    x: Operand,
    weight: Operand,
    bias: tl.tensor,
    out: tl.tensor,
    shards: Parts,
    row_tiles: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = column_tiles(WIDTH, BLOCKS.columns)
    link = begin(frame)
    row_tiles, slots, programs = row_tiles.to(tl.int32), slots.to(tl.int32), tl.num_programs(0)
    tiles = row_tiles * COLUMN_TILES
    # A program waits for its peer programs only when its mailboxes are full, or it has no tile left.
    for first in tl.range(tl.program_id(0), tiles, slots * programs, disable_licm=True):
        filled = tl.minimum(tl.cdiv(tiles - first, programs), slots)
        for slot in tl.range(0, tl.where(healthy(link), filled, 0), disable_licm=True):
            row, column = tile_at(first + slot * programs, row_tiles, COLUMN_TILES)
            rows = _shared_rows(shards, row, BLOCKS.rows)
            columns = lines_from(column * BLOCKS.columns, WIDTH, BLOCKS.columns)
            tile = gemm_tile(x, weight, bias, rows, columns, BLOCKS, frame.arch)
            _push_tile(link, narrow(tile, out.dtype.element_ty, frame.arch), rows.live, slot)
        link = barrier(link)
        for slot in tl.range(0, tl.where(healthy(link), filled, 0), disable_licm=True):
            row, column = tile_at(first + slot * programs, row_tiles, COLUMN_TILES)
            columns = lines_from(column * BLOCKS.columns, WIDTH, BLOCKS.columns)
            _sum_tile(link, out, shards, row, columns, slot, WIDTH, BLOCKS)
    finish(link)


def _overlapped(
    call: Call, product: Product, out: torch.Tensor, shards: Parts, agreed: dict[str, object]
) -> None:
    comm, width, longest = call.comm, out.shape[1], max(*shards.counts, 1)
    x, weight, bias = product.for_kernels()
    # Ranks may differ in their depth and their scales, but not in their tiles.
    fmt = x.storage.format
    any_rank = Storage(width, fmt and replace(fmt, group=BLOCK))
    blocks = choose_blocks(
        *(next_power_of_2(longest * comm.world_size), width, any_rank, any_rank),
        *(x.data.itemsize, comm.arch),
        programs=min(comm.programs, FULL_GRID),
        area=comm.slot_bytes * comm.world_size // out.itemsize,
    )
    share = blocks.rows // comm.world_size
    row_tiles, staged_bytes = ceil_div(longest, share), share * blocks.columns * out.itemsize
    channels = call.channels_for(staged_bytes)
    # The owners' addresses take registers too, so a middling tile gets more threads than usual.
    threads = max(blocks.threads, min(blocks.rows * blocks.columns // 32, THREADS))
    call.launch(
        _matmul_scatter_kernel,
        min(row_tiles * ceil_div(max(width, 1), blocks.columns), comm.programs // channels),
        *(x, weight, bias, out, shards, row_tiles, channels * comm.slot_bytes // staged_bytes),
        agreed=agreed,
        results=[out],
        channels=channels,
        threads=threads,
        WIDTH=width,
        BLOCKS=blocks,
    )


def _panel_width(rows: int, width: int, room: int) -> int:
    """The columns in each of the fewest panels that fit `room` elements. Zero if none does."""
    if rows * width <= room:
        return width
    most = room // rows // _PANEL_STEP * _PANEL_STEP
    return most and round_up(ceil_div(width, ceil_div(width, most)), _PANEL_STEP)


def _sequential(
    call: Call, product: Product, out: torch.Tensor, shards: Parts, agreed: dict[str, object]
) -> None:
    comm, rows, width = call.comm, sum(shards.counts), out.shape[1]
    # In the workspace, peers read the product in place. It goes a panel of columns at a time.
    panel = _panel_width(rows, width, len(comm.heap.workspace) // out.itemsize)
    longest = max(shards.counts) * width * out.itemsize
    route = choose(call, None, longest, scatter_costs(comm, longest, on_heap=panel > 0))

    def reduce(part: Product, term: torch.Tensor, total: torch.Tensor) -> None:
        multiply(part, term, comm.arch)
        wait_lightly(call, rows, agreed)
        elements = Parts.adjacent([count * term.shape[1] for count in shards.counts])
        launch_scatter(call, term, total, elements, "sum", route, agreed)

    if route != "direct":
        reduce(product, scratch(out.new_empty(rows, width)), out)
        return
    workspace = call.borrow_workspace().view(out.dtype)
    for start in range(0, width, panel):
        target = out[:, start : start + panel]
        columns = target.shape[1]
        total = out if columns == width else out.new_empty(target.shape)
        term = workspace[: rows * columns].view(rows, columns)
        reduce(product.columns(start, start + columns), term, total)
        if total is not out:
            off_tape()
            target.copy_(total)


SCATTERS = {"overlapped": _overlapped, "sequential": _sequential}
"""Each puts this rank's shard of the sum of all ranks' products in `out`."""
