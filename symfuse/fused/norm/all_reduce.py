"""All-reduce, residual, RMSNorm and quantisation, with all rows on every rank.

At decode sizes it is one kernel and one trip, with each row split among several programs.
Rows that keep most programs busy take `two_shot_norm.py`. Between the two, an all-reduce is
followed by a norm that has the whole GPU to itself.
"""

import torch
import triton
import triton.language as tl

from symfuse.comms.all_reduce import all_reduce_costs, launch_all_reduce
from symfuse.comms.arguments import dense, heap_offset
from symfuse.comms.cost import Cost, choose, packets_cost
from symfuse.comms.schedule import Route
from symfuse.fused.norm.rmsnorm import Norm, NormCall, NormResult
from symfuse.fused.norm.split_rows import (
    load_parts,
    norm_part,
    row_of,
    size_of,
    split_rows,
    threads_for,
    tile_of,
)
from symfuse.fused.norm.two_shot import launch_two_shot_norm, two_shot_norm_pays
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows
from symfuse.fused.tiles import store_planes
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.device.packets import exchange_and_reduce
from symfuse.runtime.device.teams import team_ranks
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span
from symfuse.runtime.tape import scratch

_STAGED = ("direct", "streamed")


@triton.jit
def _one_shot_kernel(
    frame: Frame, x: tl.tensor, norm: Norm, planes: tl.tuple, count: tl.tensor
) -> None:
    ROWS: tl.constexpr = norm.rows
    row, tile = row_of(ROWS), tile_of(count, ROWS)
    size = size_of(tile, ROWS)
    terms, inputs = load_parts(frame, x + tl.zeros_like(team_ranks(frame)), size, norm, tile)
    link, total = exchange_and_reduce(begin(frame), terms, size, size, "sum")
    link, blocks = norm_part(link, total, inputs, norm, tile)
    if healthy(link):
        store_planes(planes, row, tile, blocks)
    finish(link)


def _costs(call: Call, x: torch.Tensor, one_shot: bool, mailed: bool) -> dict[str, Cost | str]:
    """The all-reduce's, with a further launch wherever the norm needs one."""
    comm, direct = call.comm, Route(pull=heap_offset(call, x) is not None)
    costs = all_reduce_costs(comm, x.nbytes, direct, "x")
    for name, cost in costs.items():
        if isinstance(cost, Cost) and not (mailed and name in _STAGED):
            costs[name] = cost._replace(launches=cost.launches + 1)
    if one_shot:
        costs["packets"] = packets_cost(comm, 0, x.nbytes * (comm.world_size - 1))
    return costs


@repeatable
@may_span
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
        comm = call.comm
        count, _ = check_rows("x", x, ctx.device)
        x = dense(x)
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
        )
        one_shot = split_rows(comm, count, x)
        mailed = two_shot_norm_pays(comm, count, job.norm.rows)
        algorithm = choose(call, algorithm, x.nbytes, _costs(call, x, bool(one_shot), mailed))
        if one_shot and algorithm == "packets":
            call.launch(
                _one_shot_kernel,
                max(count, 1) * one_shot.parts,
                *(x, *job.tiled(one_shot), count),
                agreed={**job.agreed, "algorithm": algorithm},
                results=job.results,
                threads=threads_for(one_shot, ctx.world_size),
            )
        elif mailed and algorithm in _STAGED:
            launch_two_shot_norm(call, x, job, algorithm)
        else:
            total = scratch(torch.empty_like(x))
            launch_all_reduce(call, x, total, "sum", algorithm, job.agreed)
            job.launch_on(total, comm.arch)
        return job.deliver()
