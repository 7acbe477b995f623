"""Reduce-scatter, residual, RMSNorm, quantisation and all-gather in one kernel.

One program owns a row from its reduction to its gather, so nothing in between touches memory.
A rank's links carry `(W - 1) / W` of `x` in, and with `gather` as much of the result out.
A few rows travel as packets instead, at twice those bytes, and several programs share each.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import dense, heap_offset, shard_sizes
from symfuse.comms.cost import Cost, choose, off_heap, packets_cost, scatter_cost, two_shot_cost
from symfuse.comms.routes import (
    Chunk,
    count_of,
    first_start,
    offset_of,
    prefetch_chunk,
    scatter,
    sources_for,
    stride,
)
from symfuse.comms.schedule import Parts, Route, Schedule
from symfuse.fused.norm.rmsnorm import (
    Norm,
    NormCall,
    NormResult,
    add_norm_quantize,
    load_norm_inputs,
)
from symfuse.fused.norm.split_rows import (
    gather_parts,
    load_parts,
    norm_part,
    row_of,
    size_of,
    split_rows,
    threads_for,
    tile_of,
)
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import Rows, check_rows, plan_rows
from symfuse.fused.tiles import Tile, collect_planes, load_rows, publish_planes, store_planes
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy, pick
from symfuse.runtime.device.packets import exchange_and_reduce
from symfuse.runtime.device.prefetch import prefetch_run
from symfuse.runtime.device.reduce import reduce_blocks
from symfuse.runtime.device.teams import team_ranks
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span
from symfuse.runtime.startup.connect import Communicator

_PACKET_TOLL = 11  # A byte in packets holds a program up as long as this many plain ones: a fit.


@triton.jit
def _reduce_scatter_rmsnorm_kernel(
    frame: Frame,
    x: tl.tensor,
    norm: Norm,
    planes: tl.tuple,
    shards: Parts,
    schedule: Schedule,
    GATHER: tl.constexpr,
    ROUTE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = norm.rows
    ahead = Chunk(shards, first_start(schedule), schedule.chunk)
    prefetch_chunk(frame, x, ahead, ROWS.tiling)
    if norm.residual is not None:
        own = count_of(ahead, frame.rank) * ROWS.width
        prefetch_run(frame, norm.residual + ahead.start * ROWS.width, own, ROWS.block)
    link = begin(frame)
    if ROUTE.pull:
        link = barrier(link)  # Every peer's x is ready, and its out is free.
    for start in tl.range(
        first_start(schedule), schedule.longest, stride(schedule), disable_licm=True
    ):
        chunk = Chunk(shards, start, schedule.chunk)
        row, count = offset_of(chunk, frame.rank), count_of(chunk, frame.rank)
        if not ROUTE.pull:
            link = scatter(link, x, chunk, ROWS.tiling)
        if healthy(link):
            sources = sources_for(link, x, row * ROWS.width, ROUTE.pull)
            for first in tl.range(0, count, ROWS.per_tile, disable_licm=True):
                tile = Tile(first, count, chunk.size)
                inputs = load_norm_inputs(norm, start, tile)
                total = reduce_blocks(
                    [load_rows(s, tile, ROWS) for s in sources], "sum", frame.arch
                )
                blocks = add_norm_quantize(total, inputs, norm, start, tile, frame.arch)
                if GATHER:
                    publish_planes(link, planes, row, tile, blocks, ROUTE.push)
                else:
                    store_planes(planes, start, tile, blocks)
        if GATHER and not ROUTE.push:
            link = barrier(link)  # It also tells that the peers have read this chunk of x.
            collect_planes(link, planes, chunk)
    if ROUTE.push or (ROUTE.pull and not GATHER):
        link = barrier(link)  # Every peer has read this rank's x and written its out.
    finish(link)


@triton.jit
def _packets_kernel(
    frame: Frame, x: tl.tensor, norm: Norm, planes: tl.tuple, shards: Parts, GATHER: tl.constexpr
) -> None:
    ROWS: tl.constexpr = norm.rows
    ranks, row = team_ranks(frame), row_of(ROWS)
    tile = tile_of(pick(shards.counts, frame.rank), ROWS)
    sent = size_of(tile_of(pick(shards.counts, ranks), ROWS), ROWS)
    firsts = x + pick(shards.offsets, ranks) * ROWS.width
    terms, inputs = load_parts(frame, firsts, sent, norm, tile)
    link, total = exchange_and_reduce(begin(frame), terms, sent, size_of(tile, ROWS), "sum")
    link, blocks = norm_part(link, total, inputs, norm, tile)
    if GATHER:
        link = gather_parts(link, planes, blocks, shards)
    elif healthy(link):
        store_planes(planes, row, tile, blocks)
    finish(link)


def _costs(
    comm: Communicator, job: NormCall, longest: int, gather: bool, direct: Route, split: Rows | None
) -> dict[str, Cost | str]:
    world, rows, result_bytes = comm.world_size, job.norm.rows, job.planes.row_bytes * gather
    scattered, gathered = (longest * (world - 1) * n for n in (rows.padded_bytes, result_bytes))
    through_owner = world * (rows.padded_bytes + result_bytes)

    def by(route: Route) -> Cost:
        cost = (
            two_shot_cost(route, scattered, gathered) if gather else scatter_cost(route, scattered)
        )
        return cost._replace(serial_bytes=through_owner)

    costs: dict[str, Cost | str] = {
        "packets": "x has too many rows for it, or too long ones",
        "direct": by(direct) if direct != Route() else off_heap("x or a gathered out"),
        "streamed": by(Route()),
    }
    if gather and job.norm.keep_normed and job.norm.format:
        costs["packets"] = "it does not gather the unquantised rows too"
    elif split:
        packets = packets_cost(comm, 0, (scattered + gathered) / (1 + gather), shots=1 + gather)
        costs["packets"] = packets._replace(serial_bytes=_PACKET_TOLL * through_owner / split.parts)
    return costs


def _tile(comm: Communicator, rows: Rows, longest: int, mailed: bool) -> tuple[Rows, int]:
    """A tile and its threads. To keep memory busy, a program needs four rows' loads in flight."""
    if comm.world_size > 2:
        return rows, 512
    many = longest >= 4 * comm.programs * rows.per_tile
    if many and not mailed and rows.block <= 8192 and rows.itemsize == 2:
        return replace(rows, per_tile=2 * rows.per_tile), 512
    return rows, 256


@repeatable
@may_span
def reduce_scatter_rmsnorm(
    x: torch.Tensor,
    weight: torch.Tensor,
    ctx: Context,
    *,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    gather: bool = False,
    out: OutLike = None,
    residual_out: torch.Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    """Sum `x` over the ranks, add `residual`, then normalise and quantise this rank's rows.

    Leading dimensions are flattened into rows, which `shard_range` divides among the ranks.

    Args:
        x: `[..., hidden]`, this rank's term of the sum.
        weight: `[hidden]`. The norm multiplies by `weight + weight_offset`; Gemma's offset is 1.
        residual: `[own rows, hidden]`. Pass it as `residual_out` too, to update it in place.
        gather: return all rows of the values and scales, rather than this rank's.
        out: a tensor, or `(values, scales)` with `quant`. Heap tensors spare the gather a copy.
        keep_normed: also return the rows before quantisation.
    """
    with start_call(ctx, "reduce_scatter_rmsnorm") as call:
        world, gather = ctx.world_size, bool(gather)
        count, hidden = check_rows("x", x, ctx.device)
        shards, x = Parts.adjacent(shard_sizes(count, world)), dense(x)
        own = shards.counts[ctx.rank]
        job = NormCall(
            call,
            x,
            weight,
            residual=residual,
            residual_out=residual_out,
            residual_shape=(own, hidden),
            out=out,
            out_leading=x.shape[:-1] if gather else (own,),
            eps=eps,
            weight_offset=weight_offset,
            quant=quant,
            keep_normed=keep_normed,
        )
        rows, planes = job.norm.rows, job.planes

        x_at, out_at = heap_offset(call, x), planes.heap_offsets(call) if gather else None
        direct = Route(pull=x_at is not None, push=out_at is not None)
        split = split_rows(call.comm, shards.counts[0], x)
        costs = _costs(call.comm, job, shards.counts[0], gather, direct, split)
        algorithm = choose(call, algorithm, x.nbytes, costs)
        agreed = {**job.agreed, "gather": gather, "algorithm": algorithm}
        if split and algorithm == "packets":
            call.launch(
                _packets_kernel,
                max(shards.counts[0], 1) * split.parts,
                *(x, *job.tiled(split), shards),
                agreed=agreed,
                results=job.results,
                threads=threads_for(split, world),
                GATHER=gather,
            )
            return job.deliver()

        route = direct if algorithm == "direct" else Route()
        places = {"x at": x_at, "out at": out_at} if algorithm == "direct" else {}

        staged_in = 0 if route.pull else rows.padded_bytes
        staged_out = planes.row_bytes if gather and not route.push else 0
        mailed = max(staged_in, staged_out)
        rows, threads = _tile(call.comm, rows, shards.counts[0], bool(mailed))
        plan = plan_rows(call, shards.counts[0], rows, mailed)
        call.launch(
            _reduce_scatter_rmsnorm_kernel,
            plan.programs,
            *(x, *job.tiled(rows), shards, plan.schedule),
            agreed=agreed | places,
            results=job.results,
            channels=plan.channels,
            threads=threads,
            GATHER=gather,
            ROUTE=route,
        )
        return job.deliver()
