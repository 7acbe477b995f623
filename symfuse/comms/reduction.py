"""What all-reduce and reduce-scatter share: their checks, their inner loop, and packets."""

import torch
import triton
import triton.language as tl

from symfuse.comms.rounds import Round, chunk_of, launch_rounds, load_for_teams
from symfuse.comms.routes import Chunk, count_of
from symfuse.comms.schedule import Parts
from symfuse.runtime.calls import Buffer, Planner, check_tensor
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, Link, healthy
from symfuse.runtime.device.packets import exchange_and_reduce
from symfuse.runtime.device.reduce import reduce_blocks
from symfuse.runtime.device.teams import covering

_OPS = ("sum", "avg", "min", "max")
DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
)


def check_reduction(x: Buffer, op: str) -> None:
    check_tensor("x", x, None, dtypes=DTYPES)
    if not (isinstance(op, str) and op in _OPS):
        raise ValueError(f"op must be one of {', '.join(map(repr, _OPS))}, got {op!r}")


@triton.jit
def reduce_into(
    link: Link,
    sources: tl.tuple,
    targets: tl.tuple,
    chunk: Chunk,
    OP: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Reduce this rank's part of the chunk over `sources`, and write it to all `targets`."""
    if healthy(link):
        count = count_of(chunk, link.frame.rank) * TILING.width
        TILE: tl.constexpr = TILING.tile // covering(len(sources))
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
    this: Round,
    OP: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    chunk, index = chunk_of(parts, this), tl.arange(0, TILING.tile)
    own = count_of(chunk, frame.rank) * TILING.width
    terms, sent = load_for_teams(frame, x, chunk, TILING)
    link, total = exchange_and_reduce(begin(frame), terms, sent, own, OP)
    tl.store(out + chunk.start * TILING.width + index, total, (index < own) & healthy(link))
    finish(link)


def reduce_by_packets(
    plan: Planner, x: Buffer, out: Buffer, parts: Parts, width: int, op: str
) -> None:
    """Rank `r` gets the reduction of part `r`."""
    args, longest = (x, out, parts), max(parts.counts)
    launch_rounds(plan, _reduce_packets_kernel, args, longest, width, result=out, OP=op)
