"""Reductions over ranks: in rank order, rounded once, whatever route the operands took."""

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import check_tensor
from symfuse.comms.plan import Parts, Schedule, packet_programs, packet_schedule, packet_tiling
from symfuse.comms.routes import (
    Piece,
    count_of,
    counts_of,
    first_start,
    load_tiles,
    places_of,
    stride,
    tile_index,
)
from symfuse.runtime.call import Call
from symfuse.runtime.device.floats import narrow, widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.device.packets import exchange_packets

_OPS = ("sum", "avg", "min", "max")
_DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
)


def check_reduction(call: Call, x: torch.Tensor, op: str) -> None:
    check_tensor("x", x, call.fabric.device, dtypes=_DTYPES)
    if op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, _OPS))}, got {op!r}")


@triton.jit
def average(total: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    if total.dtype.is_int():
        total = (total // COUNT).to(total.dtype)
    elif COUNT & (COUNT - 1) == 0:
        total = total * (1.0 / COUNT)
    elif total.dtype == tl.float32:
        total = tl.div_rn(total, COUNT)  # `/` is approximate in fp32.
    else:
        total = total / COUNT
    return total


@triton.jit
def reduce_tiles(tiles: tl.tuple, OP: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    total = widen(tiles[0])
    for rank in tl.static_range(1, len(tiles)):
        tile = widen(tiles[rank])
        if OP == "min":
            total = tl.where((tile < total) | (tile != tile), tile, total)
        elif OP == "max":
            total = tl.where((tile > total) | (tile != tile), tile, total)
        else:
            total += tile
    if OP == "avg":
        total = average(total, len(tiles))
    return narrow(total, tiles[0].dtype, ARCH)


@triton.jit
def reduce_into(
    link: Link,
    sources: tl.tuple,
    targets: tl.tuple,
    piece: Piece,
    OP: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Reduce this rank's part of the piece over `sources`, and write it to all `targets`."""
    if healthy(link):
        count = count_of(piece, link.frame.rank) * TILING.width
        # Eight loads in flight per thread, to keep its share of memory busy.
        TILE: tl.constexpr = TILING.tile * (
            4 if len(sources) <= 2 else 2 if len(sources) <= 4 else 1
        )
        for done in range(0, count, TILE):
            index = done + tl.arange(0, TILE)
            tiles = [tl.load(source + index, index < count) for source in sources]
            total = reduce_tiles(tiles, OP, link.frame.arch)
            for rank in tl.static_range(len(targets)):
                tl.store(targets[rank] + index, total, index < count)


@triton.jit
def _reduce_packets_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    parts: Parts,
    schedule: Schedule,
    OP: tl.constexpr,
    SAME: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    link = begin(frame)
    index = tile_index(TILING)
    for start in range(first_start(schedule), schedule.longest, stride(schedule)):
        piece = Piece(parts, start, schedule.piece)
        sent, own = counts_of(piece, TILING.width), count_of(piece, frame.rank) * TILING.width
        tiles = load_tiles(places_of(x, piece, TILING.width), sent, index, SAME)
        link, tiles = exchange_packets(link, tiles, sent, [own for _ in sent])
        total = reduce_tiles(tiles, OP, frame.arch)
        tl.store(out + start * TILING.width + index, total, (index < own) & healthy(link))
    finish(link)


def reduce_by_packets(
    call: Call,
    x: torch.Tensor,
    out: torch.Tensor,
    parts: Parts,
    width: int,
    op: str,
    agreed: dict[str, object],
    *,
    same: bool,
) -> None:
    """Rank `r` gets the reduction of part `r`. `same` says that every part is all of `x`."""
    tiling = packet_tiling(width, x.itemsize)
    schedule = packet_schedule(call.fabric, max(parts.counts), tiling, x.itemsize)
    call.launch(
        _reduce_packets_kernel,
        schedule.programs(packet_programs(call.fabric)),
        *(x, out, parts, schedule),
        agreed=agreed,
        results=[out],
        OP=op,
        SAME=same,
        TILING=tiling,
    )
