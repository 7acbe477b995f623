"""Data-parallel shared experts: each rank runs all of them on its own range of the rows.

Without `gather` nothing crosses a link. With it, a rank sends its rows of the result to each
peer, at one trip and one fence a tile, while its other programs go on multiplying.
"""

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import Output, check_tensor
from symfuse.fused.gemm import FULL_GRID, Operand, choose_blocks, lines_from, store_tile, tile_at
from symfuse.fused.moe.experts import BLOCK, BYTE_ELEMENTS, Experts
from symfuse.fused.moe.mlp import check_experts, down_tile, run_shared, run_up
from symfuse.fused.rows import FLOATS
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.addresses import recv_buffer, send_buffer
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.sizes import ceil_div, next_power_of_2, shard_range
from symfuse.runtime.spanning import may_span


@triton.jit
def _in_buffer(mailbox: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    row, column = tl.arange(0, BLOCKS.rows)[:, None], tl.arange(0, BLOCKS.columns)[None, :]
    return mailbox + (row * BLOCKS.columns + column)


@triton.jit
def _down_gather_kernel(
    frame: Frame,
    hidden: Operand,
    w2: Operand,
    out: tl.tensor,
    total: tl.tensor,
    each: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    WORLD: tl.constexpr = len(frame.heaps)
    DTYPE: tl.constexpr = out.dtype.element_ty
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCKS.columns - 1) // BLOCKS.columns
    link = begin(frame)
    row_tiles = ((each + (BLOCKS.rows - 1)) // BLOCKS.rows).to(tl.int32)
    # Peer programs take the same tile of their own shards, so one barrier hands over all of them.
    for index in tl.range(
        tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), disable_licm=True
    ):
        row_tile, column_tile = tile_at(index, row_tiles, COLUMN_TILES)
        row = row_tile * BLOCKS.rows
        columns = lines_from(column_tile * BLOCKS.columns, WIDTH, BLOCKS.columns)
        own = tl.minimum(total - frame.rank * each, each)
        if healthy(link) & (row < own):
            rows = lines_from(row, own, BLOCKS.rows)
            tile = down_tile(hidden, rows, w2, columns, 0, EXPERTS, BLOCKS, frame.arch)
            # This rank mails itself too, and so adds the same rounded tile as its peers.
            mail = narrow(tile, DTYPE, frame.arch)
            for step in range(WORLD):
                mailbox = send_buffer(link, (frame.rank + 1 + step) % WORLD, DTYPE)
                tl.store(_in_buffer(mailbox, BLOCKS), mail, rows.live[:, None])
        link = barrier(link)
        if healthy(link):
            for source in range(WORLD):
                theirs = lines_from(row, tl.minimum(total - source * each, each), BLOCKS.rows)
                mailed = _in_buffer(recv_buffer(link, source, DTYPE), BLOCKS)
                term = widen(tl.load(mailed, theirs.live[:, None]))
                shard = out + source * each * WIDTH
                store_tile(shard, theirs, columns, term, WIDTH, True, frame.arch)
    finish(link)


def _down_gather(call: Call, hidden: Operand, experts: Experts, out: torch.Tensor) -> None:
    comm, w2 = call.comm, experts._down.weights
    each = max(ceil_div(len(out), comm.world_size), 1)  # An empty call still meets its peers.
    blocks = choose_blocks(
        *(next_power_of_2(each), experts.hidden, hidden.storage, w2.storage),
        *(hidden.data.itemsize, comm.arch),
        programs=min(comm.programs, FULL_GRID),
        area=min(comm.slot_bytes // out.itemsize, 128 * 128),
    )
    channels = call.channels_for(blocks.rows * blocks.columns * out.itemsize)
    call.launch(
        _down_gather_kernel,
        min(blocks.tiles(each, experts.hidden), comm.programs // channels),
        *(hidden, w2, out, len(out), each),
        agreed={
            "shape": tuple(out.shape),
            "dtype": out.dtype,
            "experts": (experts.count, experts.intermediate, experts.activation, experts.dtype),
            "tile": (blocks.rows, blocks.columns),
        },
        results=[out],
        channels=channels,
        threads=blocks.threads,
        WIDTH=experts.hidden,
        EXPERTS=experts.count,
        BLOCKS=blocks,
    )


def row_scales(x: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor | None:
    """Checked scales, with a row for each row of `x`."""
    if x.dtype in FLOATS:
        if scales is not None:
            raise ValueError(f"x is {x.dtype}, which takes no x_scales")
        return None
    if scales is None:
        raise ValueError(f"x is {x.dtype}, which needs x_scales")
    check_tensor("x_scales", scales, x.device, dtypes=[torch.float32])
    shapes = [[1], [len(x), 1]]
    if x.dtype != torch.int8:
        shapes.append([len(x), ceil_div(x.shape[1], BLOCK)])
    if list(scales.shape) not in shapes:
        raise ValueError(
            f"x_scales has shape {list(scales.shape)}, but must be {' or '.join(map(str, shapes))}"
        )
    return scales.expand(len(x), scales.shape[-1])


def _result_dtype(x: torch.Tensor, experts: object, out: torch.Tensor | None) -> torch.dtype:
    if x.dtype in FLOATS:
        return x.dtype
    if out is not None:
        check_tensor("out", out, x.device, dtypes=FLOATS)
        return out.dtype
    if isinstance(experts, Experts) and experts.dtype in FLOATS:
        return experts.dtype
    return torch.bfloat16


def check_shared(
    x: torch.Tensor,
    experts: Experts,
    x_scales: torch.Tensor | None,
    out: torch.Tensor | None,
    device: torch.device,
) -> tuple[torch.dtype, torch.Tensor | None]:
    """The result's dtype, and the scales of `x`."""
    check_tensor("x", x, device, dtypes=(*FLOATS, *BYTE_ELEMENTS))
    dtype = _result_dtype(x, experts, out)
    check_experts("experts", experts, device, dtype)
    if x.dim() != 2 or x.shape[1] != experts.hidden:
        raise ValueError(f"x has shape {list(x.shape)}, but must be [M, {experts.hidden}]")
    return dtype, row_scales(x, x_scales)


@may_span
def shared_expert(
    x: torch.Tensor,
    experts: Experts,
    ctx: Context,
    *,
    x_scales: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    gather: bool = False,
) -> torch.Tensor:
    """Add the sum of all `experts` on this rank's `shard_range` of `x` into those rows of `out`.

    `x [M, D]` is the same on all ranks, and `out [M, D]` is zeros if absent. A sum of `out` over
    the ranks then counts each row once. With `gather`, every rank adds all rows instead.
    `x_scales` are for an `x` that is already e4m3 or int8, as the fused norm leaves it.
    """
    with start_call(ctx, "shared_expert") as call:
        dtype, scales = check_shared(x, experts, x_scales, out, ctx.device)
        result = Output("out", out, x.shape, dtype, x.device)
        if out is None:
            result.buffer.zero_()
        elif result.buffer is not out:
            result.buffer.copy_(out.detach())

        own = slice(*shard_range(len(x), ctx.world_size, ctx.rank))
        scales = None if scales is None else scales[own]
        if gather and ctx.world_size > 1:
            _down_gather(call, run_up(x[own], scales, experts, dtype), experts, result.buffer)
        else:
            run_shared(x[own], experts, result.buffer[own], x_scales=scales, accumulate=True)
        call.record("gather" if gather else "local", result.buffer.nbytes)
        return result.deliver()
