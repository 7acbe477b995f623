"""All-reduce, residual, RMSNorm and quantisation, with all rows on every rank.

At decode sizes it is one kernel and one trip, with each row split among several programs.
Beyond them, an all-reduce is followed by a norm that has the whole GPU to itself: every rank needs
the whole new residual, so handing out the sums sends less than handing out the results.
"""

import torch
import triton
import triton.language as tl

from symfuse.comms.all_reduce import all_reduce_costs, launch_all_reduce
from symfuse.comms.arguments import dense, heap_offset
from symfuse.comms.cost import Cost, choose, packets_cost
from symfuse.comms.plan import Route, packet_programs
from symfuse.fused.norm import (
    Norm,
    NormCall,
    NormResult,
    add_residual,
    load_norm_inputs,
    normalize,
    sum_pairwise,
    to_planes,
)
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.codec import magnitudes
from symfuse.fused.quant.formats import Format, QuantLike
from symfuse.fused.rows import Rows, check_rows
from symfuse.fused.tiles import Tile, first_column, store_planes
from symfuse.runtime import layout
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.device.floats import widen
from symfuse.runtime.device.lifecycle import begin, finish
from symfuse.runtime.device.link import Frame, healthy
from symfuse.runtime.device.packets import exchange_packets
from symfuse.runtime.device.siblings import share_with_siblings
from symfuse.runtime.fabric import Fabric
from symfuse.runtime.kernels import THREADS
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.sizes import ceil_div, next_power_of_2
from symfuse.runtime.tape import scratch_like

_LEAST_BLOCK = 1024
_MOST_PACKET_BYTES = 64 << 10  # Over all ranks, which one program's registers must hold.


@triton.constexpr_function
def _has_row_scale(form: Format | None) -> bool:
    return form is not None and form.scaling == "fp32" and not form.group


@triton.jit
def _one_shot_kernel(
    frame: Frame, x: tl.tensor, norm: Norm, planes: tl.tuple, count: tl.tensor
) -> None:
    ROWS: tl.constexpr = norm.rows
    PARTS: tl.constexpr = ROWS.parts
    link = begin(frame)
    # 8 bytes an access, which is a pair of packets: threads send just what they load.
    VECTOR: tl.constexpr = 8 // ROWS.itemsize
    column = first_column(ROWS) + tl.max_contiguous(tl.arange(0, ROWS.block), VECTOR)
    row = (tl.program_id(0) // PARTS).to(tl.int64)
    exists = (row < count).to(tl.int32)
    tile = Tile(tl.zeros_like(exists), exists, exists)

    own = tl.load(x + row * ROWS.width + column, column < exists * ROWS.width, 0)
    inputs = load_norm_inputs(norm, row, tile)
    sizes = [exists * tl.minimum(ROWS.width - first_column(ROWS), ROWS.block) for _ in frame.heaps]
    link, total = exchange_packets(link, [own for _ in sizes], sizes, sizes, "sum")
    if healthy(link):
        h = add_residual(total[None, :], inputs, norm, row, tile, frame.arch)
        squares = sum_pairwise(h * h)
        if PARTS > 1:
            link, terms = share_with_siblings(link, tl.sum(squares), PARTS, 0)
            squares = sum_pairwise(terms[None, :])
        y = normalize(h, squares, inputs, norm, frame.arch)
        if PARTS > 1 and _has_row_scale(norm.form):
            link, peaks = share_with_siblings(link, tl.max(magnitudes(widen(y))), PARTS, 1)
            blocks = to_planes(y, inputs, norm, frame.arch, tl.max(peaks))
        else:
            blocks = to_planes(y, inputs, norm, frame.arch)
        store_planes(planes, row, tile, blocks)
    finish(link)


def _one_shot_rows(fabric: Fabric, count: int, hidden: int, itemsize: int) -> Rows | None:
    """Rows in as many parts as there are programs for, or None if one kernel cannot hold them."""
    parts = min(packet_programs(fabric) // max(count, 1), layout.MAX_SIBLINGS)
    if not parts:
        return None
    share = hidden if fabric.arch.backend == "cpu" else ceil_div(hidden, parts)
    block = max(next_power_of_2(share), _LEAST_BLOCK)
    if block * itemsize > min(layout.PACKET_BYTES, _MOST_PACKET_BYTES // fabric.world_size):
        return None
    return Rows(hidden, block, 1, itemsize, parts=ceil_div(hidden, block))


@repeatable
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
        fabric = call.fabric
        count, hidden = check_rows("x", x, ctx.device)
        x, one_shot = dense(x), _one_shot_rows(fabric, count, hidden, x.itemsize)
        direct = Route(pull=heap_offset(call, x) is not None)
        costs = {
            name: cost._replace(launches=2) if isinstance(cost, Cost) else cost
            for name, cost in all_reduce_costs(fabric, x.nbytes, direct, "x").items()
        }
        if one_shot:
            costs["packets"] = packets_cost(fabric, 0, x.nbytes * (ctx.world_size - 1))
        algorithm = choose(call, algorithm, x.nbytes, costs)
        one_shot = one_shot if algorithm == "packets" else None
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
            rows=one_shot,
        )
        if one_shot:
            call.launch(
                _one_shot_kernel,
                max(count, 1) * one_shot.parts,
                *(x, job.norm, job.planes.matrices(), count),
                agreed={**job.agreed, "algorithm": algorithm},
                results=job.results,
                threads=min(one_shot.block // 8, THREADS),
            )
        else:
            total = scratch_like(x)
            launch_all_reduce(call, x, total, "sum", algorithm, job.agreed)
            job.launch_on(total, fabric.arch)
        return job.deliver()
