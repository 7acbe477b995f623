"""The norms, the quantised collectives and the GEMMs across nodes.

Results cross the network quantised. A GEMM and its collective take turns.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from symfuse.fused.matmul.all_reduce import MatmulAllReduce
from symfuse.fused.matmul.gather import AllGatherMatmul
from symfuse.fused.matmul.local import multiply
from symfuse.fused.matmul.scatter import MatmulReduceScatter
from symfuse.fused.norm.all_reduce import AllReduceRmsNorm
from symfuse.fused.norm.backward import NormBackward
from symfuse.fused.norm.reduce_scatter import ReduceScatterRmsNorm
from symfuse.fused.norm.rmsnorm import NormJob
from symfuse.fused.planes import Planes, resolve_quant
from symfuse.fused.quant.all_gather import AllGatherQuant
from symfuse.fused.quant.all_reduce import AllReduceQuant
from symfuse.fused.quant.formats import SWIZZLES, Format, Quant, as_quant
from symfuse.fused.quant.local import Dequantize, Quantize, quantize_rows
from symfuse.multinode import stages
from symfuse.multinode.fold import fold
from symfuse.multinode.nodes import Nodes
from symfuse.runtime.calls import Buffer, Buffers, Planner
from symfuse.runtime.calls.alone import run_alone


def reduce_scatter_rmsnorm(
    nodes: Nodes, plan: Planner, request: ReduceScatterRmsNorm, outputs: Buffers
) -> None:
    x, sizes = plan.dense(request.x), request.shard_sizes
    job, total = request.job(plan, request.weight, outputs), plan.empty(outputs[-1].shape, x.dtype)
    rows = x.view(sum(sizes), x.shape[-1])
    plan.call(stages.scatter_sum, nodes, rows, dict(enumerate(sizes)), "sum", total)
    if request.gather:
        planes, own = _own_planes(plan, job.planes, len(total))
        norm = job.norm._replace(format=planes.format)
        NormJob(norm, planes, [*own, outputs[-1]]).launch_on(plan, total)
        plan.call(_gather_planes, nodes, own, sizes, outputs[:-1], job.planes.format)
    else:
        job.launch_on(plan, total)
    nodes.record(plan, x.nbytes)


def all_reduce_rmsnorm(
    nodes: Nodes, plan: Planner, request: AllReduceRmsNorm, outputs: Buffers
) -> None:
    x, job = plan.dense(request.x), request.job(plan, request.weight, outputs)
    plan.call(stages.reduce_everywhere, nodes, x, "sum", total := plan.empty(x.shape, x.dtype))
    job.launch_on(plan, total)
    nodes.record(plan, x.nbytes)


def rmsnorm_backward(nodes: Nodes, plan: Planner, request: NormBackward, outputs: Buffers) -> None:
    dy, sizes = plan.dense(request.dy), dict(enumerate(request.shard_sizes))
    if request.forward == "gather":
        terms, dy = dy, plan.empty(request.h.shape, dy.dtype)
        plan.call(stages.scatter_sum, nodes, terms, sizes, "sum", dy)
    term = request.plan_locally(plan, dy, outputs)
    if request.forward == "all_reduce":
        plan.call(stages.reduce_everywhere, nodes, term, "sum", outputs[0])
    else:
        plan.call(stages.gather, nodes, [term], sizes, outputs[:1])
    nodes.record(plan, outputs[0].nbytes)


def all_gather_quant(
    nodes: Nodes, plan: Planner, request: AllGatherQuant, outputs: Buffers
) -> None:
    (fmt, given), sizes = resolve_quant(request.quant, request.group), request.shards.counts
    planes, own = _own_planes(plan, request.planes, sizes[nodes.rank])
    quantize_rows(plan, request.x, planes.format, given, own)
    plan.call(_gather_planes, nodes, own, sizes, outputs, fmt)
    nodes.record(plan, request.nbytes)


def _own_planes(plan: Planner, whole: Planes, rows: int) -> tuple[Planes, list[Buffer]]:
    """Rows travel with their scales. A layout spans all rows, so it comes after the gather."""
    fmt = whole.format and replace(whole.format, layout="row_major")
    planes = whole._replace(leading=(rows,), format=fmt)
    return planes, [plan.empty(output.shape, output.dtype) for output in planes.outputs()]


def _gather_planes(
    nodes: Nodes,
    own: Sequence[Tensor],
    sizes: Sequence[int],
    planes: Sequence[Tensor],
    fmt: Format | None,
) -> None:
    """`own` are this rank's `[rows, width]` of each of `planes`, with row-major scales."""
    shapes = [(sum(sizes), plane.shape[1]) for plane in own]
    laid_out = fmt is not None and fmt.layout != "row_major"
    outs = [
        own[i].new_empty(shape) if laid_out and i == 1 else plane.view(shape)
        for i, (plane, shape) in enumerate(zip(planes, shapes, strict=True))
    ]
    stages.gather(nodes, own, dict(enumerate(sizes)), outs)
    if fmt and laid_out:
        _lay_out(outs[1], planes[1], fmt)


def _lay_out(scales: Tensor, out: Tensor, fmt: Format) -> None:
    if fmt.layout == "column_major":
        out.copy_(scales.view(out.shape))
        return
    # Tiles follow each other. One of 128 x 4 scales lies as 32 lines of 4 x 4.
    (rows, columns), height = out.shape, SWIZZLES[fmt.layout]
    padded = torch.zeros(out.shape, dtype=torch.uint8, device=out.device)
    padded[: len(scales), : scales.shape[1]] = scales.view(torch.uint8)
    lines = min(height, 32)
    tiles = padded.view(rows // height, height // lines, lines, columns // 4, 4).transpose(1, 3)
    out.view(torch.uint8).view(tiles.shape).copy_(tiles)


def all_reduce_quant(
    nodes: Nodes, plan: Planner, request: AllReduceQuant, outputs: Buffers
) -> None:
    quant = replace(as_quant(request.quant), layout="row_major")
    with request.as_rows(plan, outputs[0]) as (x, out):
        plan.call(_reduce_quantised, nodes, x, request.op, quant, out)
    nodes.record(plan, request.x.nbytes)


def _reduce_quantised(nodes: Nodes, x: Tensor, op: str, quant: Quant, out: Tensor) -> None:
    """Each node's exact sum is quantised for the network, and so is the total."""
    sizes = stages.free_sizes(nodes, len(x))
    part = run_alone(Quantize, x=stages.reduce_at_home(nodes, x, sizes, op), quant=quant)
    values, scales = stages.send_to_clients(nodes, part, sizes)
    terms = run_alone(Dequantize, values=values, scales=scales, quant=quant)
    total = fold(terms, terms.new_empty(terms.shape[1:]), op, nodes.world_size)
    own = run_alone(Quantize, x=total, quant=quant)
    values, scales = (plane.new_empty(len(x), plane.shape[1]) for plane in own)
    stages.gather(nodes, own, sizes, [values, scales])
    out.copy_(run_alone(Dequantize, values=values, scales=scales, quant=quant))


def all_gather_matmul(
    nodes: Nodes, plan: Planner, request: AllGatherMatmul, outputs: Buffers
) -> None:
    job = request.job(plan, outputs)
    plan.call(stages.gather, nodes, job.own, dict(enumerate(job.shards.counts)), job.gathered)
    multiply(plan, job.gemm, job.out)
    nodes.record(plan, job.gathered[0].nbytes)


def matmul_reduce_scatter(
    nodes: Nodes, plan: Planner, request: MatmulReduceScatter, outputs: Buffers
) -> None:
    job = request.gemm_sum(plan, outputs)
    sizes, total = job.shards.counts, job.out
    multiply(plan, job.gemm, term := plan.empty((sum(sizes), total.shape[1]), total.dtype))
    plan.call(stages.scatter_sum, nodes, term, dict(enumerate(sizes)), "sum", total)
    job.launch_norm(plan)
    nodes.record(plan, request.nbytes)


def matmul_all_reduce(
    nodes: Nodes, plan: Planner, request: MatmulAllReduce, outputs: Buffers
) -> None:
    job = request.gemm_sum(plan, outputs)
    multiply(plan, job.gemm, term := plan.empty(job.out.shape, job.out.dtype))
    plan.call(stages.reduce_everywhere, nodes, term, "sum", job.out)
    job.launch_norm(plan)
    nodes.record(plan, request.nbytes)
