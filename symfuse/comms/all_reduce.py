"""All-reduce. With `n` bytes in `x`, a rank sends:

- one-shot (packets): all of `x` to every peer, `2 n (W - 1)` with the tags, in one trip;
- two-shot (direct, streamed): `2 n (W - 1) / W`. Each rank reduces a shard and hands it out;
- two-shot by packets (relayed): twice that with the tags, in two trips and with no fence.
"""

import math

import torch
import triton
import triton.language as tl

from symfuse.comms.arguments import Output, dense, heap_offset, shard_sizes
from symfuse.comms.cost import Cost, choose, off_heap, packets_cost, two_shot_cost
from symfuse.comms.reduction import check_reduction, reduce_by_packets, reduce_into
from symfuse.comms.rounds import Round, chunk_of, launch_rounds, load_for_teams, store_from_teams
from symfuse.comms.routes import (
    Chunk,
    collect,
    count_of,
    first_start,
    offset_of,
    scatter,
    sources_for,
    stride,
    targets_for,
)
from symfuse.comms.schedule import Parts, Route, Schedule, copy_tiling, stream_schedule
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.barrier import barrier
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame
from symfuse.runtime.device.packets import exchange, exchange_and_reduce
from symfuse.runtime.device.teams import to_all_teams
from symfuse.runtime.sizes import ceil_div, round_up
from symfuse.runtime.startup.connect import Communicator


@triton.jit
def _two_shot_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    shards: Parts,
    schedule: Schedule,
    OP: tl.constexpr,
    ROUTE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    link = begin(frame)
    if ROUTE.pull:
        link = barrier(link)  # Every peer's x is ready, and its out is free.
    for start in range(first_start(schedule), schedule.longest, stride(schedule)):
        chunk = Chunk(shards, start, schedule.chunk)
        own = offset_of(chunk, frame.rank) * TILING.width
        if not ROUTE.pull:
            link = scatter(link, x, chunk, TILING)
        sources = sources_for(link, x, own, ROUTE.pull)
        reduce_into(link, sources, targets_for(link, out, own, ROUTE.push), chunk, OP, TILING)
        if not ROUTE.push:
            link = barrier(link)  # It also tells that the peers have read this chunk of x.
            collect(link, out, chunk, TILING)
    if ROUTE.push:
        link = barrier(link)  # Every peer has read this rank's x and written its out.
    finish(link)


@triton.jit
def _relayed_kernel(
    frame: Frame,
    x: tl.tensor,
    out: tl.tensor,
    shards: Parts,
    this: Round,
    OP: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    chunk = chunk_of(shards, this)
    own = count_of(chunk, frame.rank) * TILING.width
    terms, theirs = load_for_teams(frame, x, chunk, TILING)
    link, total = exchange_and_reduce(begin(frame), terms, theirs, own, OP)
    link, totals = exchange(link, to_all_teams(frame, total), own, theirs)
    store_from_teams(link, out, chunk, totals, TILING)
    finish(link)


def all_reduce_costs(
    comm: Communicator, nbytes: int, direct: Route, on_heap: str
) -> dict[str, Cost | str]:
    """`on_heap` names the tensors of which `direct` needs one on the heap."""
    world = comm.world_size
    shard = round_up(ceil_div(nbytes, world), math.gcd(nbytes, 16))
    half = shard * (world - 1)
    return {
        "packets": packets_cost(comm, nbytes, nbytes * (world - 1)),
        "relayed": packets_cost(comm, shard, half, shots=2),
        "direct": two_shot_cost(direct, half, half) if direct != Route() else off_heap(on_heap),
        "streamed": two_shot_cost(Route(), half, half),
    }


def launch_all_reduce(
    call: Call,
    x: torch.Tensor,
    out: torch.Tensor,
    op: str,
    algorithm: str,
    agreed: dict[str, object],
) -> None:
    comm, width = call.comm, math.gcd(16 // x.itemsize, x.numel())
    agreed = {**agreed, "algorithm": algorithm}
    if algorithm == "packets":
        whole = Parts.overlaid([x.numel() // width] * comm.world_size)
        reduce_by_packets(call, x, out, whole, width, op, agreed)
        return

    shards = Parts.adjacent(shard_sizes(x.numel() // width, comm.world_size))
    if algorithm == "relayed":
        launch_rounds(
            *(call, _relayed_kernel, x, out, shards),
            longest=shards.counts[0],
            width=width,
            shots=2,
            agreed=agreed,
            result=out,
            OP=op,
        )
        return

    route, schedule = Route(), stream_schedule(comm, shards.counts[0], width * x.itemsize)
    if algorithm == "direct":
        agreed |= {"x at": heap_offset(call, x), "out at": heap_offset(call, out)}
        route = _direct_route(call, x, out)
    call.launch(
        _two_shot_kernel,
        schedule.programs(comm.programs),
        *(x, out, shards, schedule),
        agreed=agreed,
        results=[out],
        OP=op,
        ROUTE=route,
        TILING=copy_tiling(width, x.itemsize),
    )


def _direct_route(call: Call, x: torch.Tensor, out: torch.Tensor) -> Route:
    return Route(pull=heap_offset(call, x) is not None, push=heap_offset(call, out) is not None)


def all_reduce(
    x: torch.Tensor, ctx: Context, op: str, out: torch.Tensor | None, algorithm: str | None
) -> torch.Tensor:
    """The exact all-reduce. The public function also quantises, so it lives in `fused`."""
    with start_call(ctx, "all_reduce") as call:
        check_reduction(call, x, op)
        x = dense(x)
        result = Output("out", out, x.shape, x.dtype, x.device, reads=[x])
        direct = _direct_route(call, x, result.buffer)
        costs = all_reduce_costs(call.comm, x.nbytes, direct, "x or out")
        algorithm = choose(call, algorithm, x.nbytes, costs)
        agreed = {"shape": (*x.shape,), "dtype": x.dtype, "op": op}
        launch_all_reduce(call, x, result.buffer, op, algorithm, agreed)
        return result.deliver()
