"""All-reduce, residual, RMSNorm and quantisation, with all rows on every rank.

The links carry what an all-reduce's do. Every rank needs the whole new residual, so the sums are
handed out and each rank normalises all of them: that sends less than handing out the results.
"""

import torch
import triton
import triton.language as tl

from symfuse.comms.all_reduce import all_reduce_by_packets
from symfuse.comms.arguments import dense, heap_offset, shard_sizes
from symfuse.comms.cost import Cost, choose, off_heap, packets_cost, two_shot_cost
from symfuse.comms.plan import Parts, Route, Schedule, packet_programs
from symfuse.comms.reduction import reduce_into
from symfuse.comms.routes import (
    Piece,
    count_of,
    first_start,
    offset_of,
    scatter,
    sources_for,
    stride,
)
from symfuse.fused.norm import Norm, NormCall, NormResult, add_norm_quantize, load_norm_inputs
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows, plan_rows
from symfuse.fused.tiles import Tile, load_rows, store_planes
from symfuse.runtime import layout
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.addresses import inbox, outbox
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.device.packets import exchange_packets
from symfuse.runtime.fabric import Fabric
from symfuse.runtime.kernels import THREADS
from symfuse.runtime.sizes import ceil_div


@triton.jit
def _one_shot_kernel(
    frame: Frame, x: tl.tensor, norm: Norm, planes: tl.tuple, count: tl.tensor
) -> None:
    ROWS: tl.constexpr = norm.rows
    link = begin(frame)
    # 8 bytes an access, which is a pair of packets: threads send just what they load.
    VECTOR: tl.constexpr = 8 // ROWS.itemsize
    column = tl.max_contiguous(tl.arange(0, ROWS.block), VECTOR)
    for row in tl.range(
        tl.program_id(0), tl.maximum(count, 1), tl.num_programs(0), disable_licm=True
    ):
        exists = (row < count).to(tl.int32)
        width, tile = exists * ROWS.width, Tile(tl.zeros_like(exists), exists, exists)
        own = tl.load(x + row * ROWS.width + column, column < width, 0)
        inputs = load_norm_inputs(norm, row, tile)
        widths = [width for _ in frame.heaps]
        link, total = exchange_packets(link, [own for _ in widths], widths, widths, "sum")
        total = total[None, :]
        if healthy(link):
            store_planes(
                planes, row, tile, add_norm_quantize(total, inputs, norm, row, tile, frame.arch)
            )
    finish(link)


@triton.jit
def _two_shot_kernel(
    frame: Frame,
    x: tl.tensor,
    norm: Norm,
    planes: tl.tuple,
    shards: Parts,
    schedule: Schedule,
    PULL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = norm.rows
    link = begin(frame)
    if PULL:
        link = barrier(link)  # Every peer's x is ready.
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        piece = Piece(shards, start, schedule.piece)
        if not PULL:
            link = scatter(link, x, piece, ROWS.tiling)
        sources = sources_for(link, x, offset_of(piece, frame.rank) * ROWS.width, PULL)
        outboxes: tl.tuple = ()
        for rank in tl.static_range(len(frame.heaps)):
            outboxes += (outbox(link, rank, x.dtype.element_ty),)
        reduce_into(link, sources, outboxes, piece, "sum", ROWS.tiling)
        link = barrier(link)  # It also tells that the peers have read this piece of x.
        if healthy(link):
            for owner in range(len(frame.heaps)):
                row, count = offset_of(piece, owner), count_of(piece, owner)
                for first in tl.range(0, count, ROWS.per_tile, disable_licm=True):
                    tile = Tile(first, count, piece.size)
                    inputs = load_norm_inputs(norm, row, tile)
                    total = load_rows(inbox(link, owner, x.dtype.element_ty), tile, ROWS)
                    blocks = add_norm_quantize(total, inputs, norm, row, tile, frame.arch)
                    store_planes(planes, row, tile, blocks)
    finish(link)


def _fits_one_program(fabric: Fabric, row_bytes: int) -> bool:
    """Whether one program can hold every rank's packets of a row."""
    return row_bytes <= min(layout.PACKET_BYTES, (64 << 10) // fabric.world_size)


def _packets_cost(fabric: Fabric, count: int, row_bytes: int) -> Cost:
    cost = packets_cost(fabric, count * row_bytes, count * row_bytes * (fabric.world_size - 1))
    if _fits_one_program(fabric, row_bytes):
        return cost._replace(trips=max(ceil_div(count, packet_programs(fabric)), 1))
    return cost


def all_reduce_rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    ctx: Context,
    *,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    out: OutLike = None,
    residual_out: torch.Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    """Sum `x` over the ranks, add `residual`, then normalise and quantise every row.

    `residual` has `x`'s shape and is the same on all ranks. The other arguments are those of
    `reduce_scatter_rmsnorm`, and so are the bits of each row.
    """
    with start_call(ctx, "all_reduce_rmsnorm") as call:
        fabric, world = call.fabric, ctx.world_size
        count, hidden = check_rows("x", x, ctx.device)
        x = dense(x)
        x_at, row_bytes = heap_offset(call, x), hidden * x.itemsize
        half = ceil_div(count, world) * (world - 1) * row_bytes
        costs: dict[str, Cost | str] = {
            "packets": _packets_cost(fabric, count, row_bytes),
            "direct": two_shot_cost(Route(pull=True), half, half)
            if x_at is not None
            else off_heap("x"),
            "streamed": two_shot_cost(Route(), half, half),
        }
        algorithm = choose(call, algorithm, x.nbytes, costs)
        alone = algorithm == "packets" and _fits_one_program(fabric, row_bytes)
        job = NormCall(
            call,
            x,
            weight,
            residual=residual,
            residual_out=residual_out,
            residual_shape=x.shape,
            out=out,
            out_leading=x.shape[:-1],
            eps=eps,
            weight_offset=weight_offset,
            quant=quant,
            keep_normed=keep_normed,
            alone=alone,
        )
        rows, agreed = job.norm.rows, {**job.agreed, "algorithm": algorithm}
        if alone:
            call.launch(
                _one_shot_kernel,
                min(max(count, 1), packet_programs(fabric)),
                *(x, job.norm, job.planes.matrices(), count),
                agreed=agreed,
                results=job.results,
                threads=min(rows.block // 16, THREADS),
            )
        elif algorithm == "packets":
            # Many programs share the exchange, and the norm follows in a kernel of its own.
            total = torch.empty_like(x)
            all_reduce_by_packets(call, x, total, "sum", agreed)
            job.launch_on(total, fabric.arch)
        else:
            shards, pull = Parts.adjacent(shard_sizes(count, world)), algorithm == "direct"
            plan = plan_rows(call, shards.counts[0], rows, rows.padded_bytes)
            call.launch(
                _two_shot_kernel,
                plan.programs,
                *(x, job.norm, job.planes.matrices(), shards, plan.schedule),
                agreed={**agreed, "x at": x_at if pull else None},
                results=job.results,
                lanes=plan.lanes,
                PULL=pull,
            )
        return job.deliver()
