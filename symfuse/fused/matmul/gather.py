"""All-gather, then the product. A rank's links carry each peer's rows in once.

In the overlapped kernel, programs draw tiles from a queue that starts at this rank's own rows.
A few of them first run ahead and pull the peers' rows, a block as high as a tile at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from symfuse.comms.cost import Cost, choose
from symfuse.comms.move import Move, launch_move, move_costs
from symfuse.comms.schedule import Parts
from symfuse.fused.gemm import FULL_GRID, Operand, choose_blocks, store_tile, tile_at
from symfuse.fused.matmul.choice import wait_lightly
from symfuse.fused.matmul.local import (
    Product,
    column_tiles,
    describe,
    gemm_tile,
    multiply,
    planes_of,
    run_of,
)
from symfuse.fused.matmul.staging import (
    BATCH,
    Window,
    capacity,
    gathered_lines,
    owner_of,
    pull_batch,
    row_bytes,
    stage,
)
from symfuse.runtime.call import Call
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, Scalar, healthy
from symfuse.runtime.device.progress import (
    announce,
    await_count,
    await_ranks,
    count_done,
    draw_ticket,
)
from symfuse.runtime.errors import HeapExhaustedError
from symfuse.runtime.launch.kernels import THREADS
from symfuse.runtime.sizes import ceil_div, format_size, next_power_of_2, round_up
from symfuse.runtime.tape import off_tape

_BATCH = tl.constexpr(BATCH)
_PROGRAMS_PER_PULLER = 8  # Of a whole GPU, that keeps a megabyte in flight: enough for its links.


class Queue(NamedTuple):
    """The order of a window's blocks of rows, and the counters through which programs share it."""

    blocks: Scalar
    first: Scalar
    """The block at which it starts, to go round from there."""
    own: Scalar
    """How many blocks from there hold only this rank's rows."""
    pullers: Scalar
    tiles_drawn: torch.Tensor
    batches_drawn: torch.Tensor
    """For each block, like the next."""
    batches_done: torch.Tensor


@triton.jit
def _batches_of(window: Window, block: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.minimum(window.rows - block * ROWS, ROWS), _BATCH)


@triton.jit
def _pull_block(
    link: Link, window: Window, planes: tl.tuple, queue: Queue, block: tl.tensor, ROWS: tl.constexpr
) -> Link:
    """Wait for a block's owners, then pull whatever batches of it no other program has taken."""
    top = block * ROWS
    bottom = tl.minimum(top + ROWS, window.rows) - 1
    link = await_ranks(link, owner_of(window, top), owner_of(window, bottom))
    if healthy(link):
        batch = draw_ticket(queue.batches_drawn + block)
        while batch < _batches_of(window, block, ROWS):
            pull_batch(link, window, planes, top + batch * _BATCH)
            count_done(link, queue.batches_done + block)
            batch = draw_ticket(queue.batches_drawn + block)
    return link


@triton.jit
def _going_round(first: tl.tensor, turn: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (first + turn).to(tl.int32) % count.to(tl.int32)


@triton.jit
def _tile_in(queue: Queue, index: tl.tensor, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """A tile's block and column. No band of tiles mixes this rank's rows with its peers'."""
    own, blocks = queue.own.to(tl.int32), queue.blocks.to(tl.int32)
    is_own = index < own * COLUMN_TILES
    skipped, height = tl.where(is_own, 0, own), tl.where(is_own, own, blocks - own)
    turn, column = tile_at(index - skipped * COLUMN_TILES, height, COLUMN_TILES)
    return _going_round(queue.first, skipped + turn, blocks), column


@triton.jit
def _gather_matmul_kernel(
    frame: Frame,
    x: Operand,
    weight: Operand,
    bias: tl.tensor,
    descriptor: tl.tensor_descriptor,
    out: tl.tensor,
    window: Window,
    planes: tl.tuple,
    queue: Queue,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = BLOCKS.rows
    COLUMN_TILES: tl.constexpr = column_tiles(WIDTH, BLOCKS.columns)
    link = announce(begin(frame))  # This rank's rows are staged.
    if tl.num_programs(0) - tl.program_id(0) <= queue.pullers:
        for turn in tl.range(queue.own, queue.blocks, disable_licm=True):
            ahead = _going_round(queue.first, turn, queue.blocks)
            link = _pull_block(link, window, planes, queue, ahead, ROWS)

    index = draw_ticket(queue.tiles_drawn)
    while healthy(link) & (index < queue.blocks * COLUMN_TILES):
        block, column = _tile_in(queue, index, COLUMN_TILES)
        # A program pulls what it lacks, so it never depends on one that has not started.
        link = _pull_block(link, window, planes, queue, block, ROWS)
        link = await_count(link, queue.batches_done + block, _batches_of(window, block, ROWS))
        if healthy(link):
            rows = gathered_lines(window, block * ROWS, ROWS)
            columns = run_of(descriptor, column, WIDTH, BLOCKS.columns)
            tile = gemm_tile(x, weight, bias, rows, columns, BLOCKS, frame.arch)
            store_tile(out, rows, columns, tile, WIDTH, False, frame.arch)
        index = draw_ticket(queue.tiles_drawn)

    link = await_ranks(link, 0, len(frame.heaps))
    finish(barrier(link))  # Every peer has pulled this rank's rows, so the workspace is free.


@triton.jit
def _pull_kernel(frame: Frame, window: Window, planes: tl.tuple, first: tl.tensor) -> None:
    link = barrier(begin(frame))  # Every peer's rows are staged.
    batches = tl.cdiv(window.rows, _BATCH)
    if healthy(link):
        for turn in range(tl.program_id(0), batches, tl.num_programs(0)):
            pull_batch(link, window, planes, _going_round(first, turn, batches) * _BATCH)
    finish(barrier(link))  # Every peer has pulled this rank's rows, so the workspace is free.


def _queue(call: Call, window: Window, height: int) -> Queue:
    comm, blocks = call.comm, ceil_div(window.rows, height)
    start, stop = (*window.starts, window.rows)[comm.rank : comm.rank + 2]
    first = ceil_div(start, height)
    own = max((blocks if stop == window.rows else stop // height) - first, 0)
    length = round_up(blocks + 1, 2)  # Each row is then aligned, and picks the same kernel.
    off_tape()
    counters = torch.zeros(3, length, dtype=torch.int64, device=comm.device)
    return Queue(blocks, first, own, comm.programs // _PROGRAMS_PER_PULLER, *counters)


def _overlapped(
    call: Call,
    own: Sequence[torch.Tensor],
    product: Product,
    out: torch.Tensor,
    shards: Parts,
    agreed: dict[str, object],
) -> None:
    comm, (x, weight, bias) = call.comm, product.for_kernels()
    if not capacity(comm, own):
        raise HeapExhaustedError(
            f"{call.operation} stages rows of {format_size(row_bytes(own))}, which do not fit this "
            f"heap's workspace: use heap_size='{row_bytes(own) // 2**18 + 2}MiB'"
        )
    # Ranks may differ in their tiles, since only rows pass between them. Beside the waits, a wide
    # tile leaves no registers for scales.
    side = 128 if len(out) > 64 else 64
    blocks = choose_blocks(
        *(next_power_of_2(len(out)), out.shape[1], x.storage, weight.storage),
        *(x.data.itemsize, comm.arch),
        programs=min(comm.programs, FULL_GRID),
        area=side * side if weight.storage.format else 128 * 256,
    )
    for window, planes in stage(call, own, planes_of(x), shards, blocks.threads):
        call.launch(
            _gather_matmul_kernel,
            comm.programs,
            *(x, weight, bias, describe(weight, blocks.columns, blocks, comm.arch)),
            *(out, window, planes, _queue(call, window, blocks.rows)),
            agreed=agreed,
            results=[out, *planes_of(x)],
            threads=blocks.threads,
            WIDTH=out.shape[1],
            BLOCKS=blocks,
        )


def _gather(
    call: Call,
    own: Sequence[torch.Tensor],
    gathered: Sequence[torch.Tensor],
    shards: Parts,
    agreed: dict[str, object],
) -> None:
    comm, longest = call.comm, max(shards.counts) * row_bytes(own)
    costs = move_costs(comm, longest, on_heap=False)
    if capacity(comm, own):
        costs["staged"] = Cost(4, 2, longest * (comm.world_size - 1), 1, longest, launches=2)
    route = choose(call, None, longest, costs)
    wait_lightly(call, len(gathered[0]), agreed)
    if route == "staged":
        for window, planes in stage(call, own, gathered, shards, THREADS):
            # Ranks on one GPU read in step, and share its cache. Others spread over the links.
            first = 0 if comm.ranks_per_gpu > 1 else window.starts[comm.rank] // BATCH
            programs = min(ceil_div(max(window.rows, 1), BATCH), comm.programs)
            call.launch(
                _pull_kernel, programs, window, planes, first, agreed=agreed, results=gathered
            )
    else:
        for rows, whole in zip(own, gathered, strict=True):
            parts = Parts.adjacent([count * row_bytes([rows]) for count in shards.counts])
            sends = Parts.overlaid([rows.nbytes] * comm.world_size)
            launch_move(call, Move(rows, whole, sends, parts), route, agreed)


def _sequential(
    call: Call,
    own: Sequence[torch.Tensor],
    product: Product,
    out: torch.Tensor,
    shards: Parts,
    agreed: dict[str, object],
) -> None:
    _gather(call, own, planes_of(product.x), shards, agreed)
    multiply(product, out, call.comm.arch)


GATHERS = {"overlapped": _overlapped, "sequential": _sequential}
"""Each gathers the planes `own` into those of `product.x`, and puts the product in `out`."""
