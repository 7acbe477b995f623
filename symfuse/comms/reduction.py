"""What all-reduce and reduce-scatter share: their checks, their inner loop, and packets."""

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import check_tensor
from symfuse.comms.plan import Parts, Schedule, packet_plan, packet_programs
from symfuse.comms.routes import (
    DEPTH,
    Piece,
    count_of,
    counts_of,
    covering,
    first_start,
    load_tiles,
    places_of,
    stride,
    tile_index,
)
from symfuse.runtime.call import Call
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.device.packets import exchange_packets
from symfuse.runtime.device.reduce import reduce_blocks

_OPS = ("sum", "avg", "min", "max")
DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
)


def check_reduction(call: Call, x: torch.Tensor, op: str) -> None:
    check_tensor("x", x, call.fabric.device, dtypes=DTYPES)
    if op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, _OPS))}, got {op!r}")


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
        TILE: tl.constexpr = TILING.tile * (DEPTH // covering(len(sources)))
        for done in range(0, count, TILE):
            index = done + tl.arange(0, TILE)
            tiles = [tl.load(source + index, index < count) for source in sources]
            total = reduce_blocks(tiles, OP, link.frame.arch)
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
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        piece = Piece(parts, start, schedule.piece)
        sent, own = counts_of(piece, TILING.width), count_of(piece, frame.rank) * TILING.width
        tiles = load_tiles(places_of(x, piece, TILING.width), sent, index, SAME)
        link, total = exchange_packets(link, tiles, sent, [own for _ in sent], OP)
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
    schedule, tiling = packet_plan(call.fabric, max(parts.counts), width, x.itemsize)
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
