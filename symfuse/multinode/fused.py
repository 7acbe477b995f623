"""The norms and the quantised collectives across nodes. Results cross the network quantised."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symfuse.comms.arguments import dense, gather_sizes, shard_sizes
from symfuse.fused.norm.rmsnorm import NormCall, NormResult
from symfuse.fused.outputs import OutLike, Planes, describe, resolve_quant
from symfuse.fused.quant.all_reduce import check_quantised, row_lengths
from symfuse.fused.quant.formats import Format, Quant, QuantLike, as_quant
from symfuse.fused.quant.local import dequantize, quantize
from symfuse.fused.rows import check_rows, rows_of
from symfuse.multinode import stages
from symfuse.multinode.context import SpanningCall, SpanningContext
from symfuse.multinode.fold import fold
from symfuse.runtime.spanning import across_nodes


def _row_major(quant: QuantLike) -> Quant:
    """Rows travel with their scales. A layout spans all rows, so it comes after the gather."""
    return dataclasses.replace(as_quant(quant), layout="row_major")


def _lay_out(scales: Tensor, out: Tensor, fmt: Format) -> None:
    if fmt.layout == "column_major":
        out.detach().copy_(scales.view(out.shape))
        return
    # Tiles of 128 x 4 scales follow each other, each as 32 lines of 4 x 4.
    rows, columns = out.shape
    padded = torch.zeros(out.shape, dtype=torch.uint8, device=out.device)
    padded[: len(scales), : scales.shape[1]] = scales.view(torch.uint8)
    tiles = padded.view(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3)
    out.detach().view(torch.uint8).view(tiles.shape).copy_(tiles)


def _gather_planes(
    call: SpanningCall,
    own: Sequence[Tensor],
    sizes: Sequence[int],
    planes: Planes,
    fmt: Format | None,
) -> None:
    """`own` are this rank's `[rows, width]` of each of `planes`, with row-major scales."""
    shapes = [(sum(sizes), plane.shape[1]) for plane in own]
    laid_out = fmt is not None and fmt.layout != "row_major"
    outs = [
        own[i].new_empty(shape) if laid_out and i == 1 else buffer.view(shape)
        for i, (buffer, shape) in enumerate(zip(planes.buffers, shapes, strict=True))
    ]
    stages.gather(call, own, dict(enumerate(sizes)), outs)
    if fmt and laid_out:
        _lay_out(outs[1], planes.buffers[1], fmt)


@across_nodes
def reduce_scatter_rmsnorm(
    x: Tensor,
    weight: Tensor,
    ctx: SpanningContext,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    gather: bool = False,
    out: OutLike = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    with SpanningCall(ctx, "reduce_scatter_rmsnorm") as call:
        count, hidden = check_rows("x", x, ctx.device)
        call.check_algorithm(algorithm)
        sizes, x = shard_sizes(count, ctx.world_size), dense(x)
        total = x.new_empty(sizes[ctx.rank], hidden)

        def norm(
            quant: QuantLike | None, out: OutLike, leading: Sequence[int], new: Tensor | None
        ) -> NormCall:
            return NormCall(
                *(call, total, weight),
                residual=residual,
                residual_out=new,
                residual_shape=total.shape,
                out=out,
                out_leading=tuple(leading),
                eps=eps,
                weight_offset=weight_offset,
                quant=quant,
                keep_normed=keep_normed,
            )

        job = norm(quant, out, (x if gather else total).shape[:-1], residual_out)
        call.agree(pairs=None, **{**job.agreed, "shape": (*x.shape,)}, gather=bool(gather))
        stages.scatter_sum(call, x.view(count, hidden), dict(enumerate(sizes)), "sum", total)
        if gather:
            own = norm(quant and _row_major(quant), None, total.shape[:-1], job.results[0])
            own.launch_on(total, call.comm.arch)
            _gather_planes(call, own.planes.buffers, sizes, job.planes, job.norm.format)
        else:
            job.launch_on(total, call.comm.arch)
        call.seal(*job.results)
        call.record_two_level(x.nbytes)
        return job.deliver()


@across_nodes
def all_reduce_rmsnorm(
    x: Tensor,
    weight: Tensor,
    ctx: SpanningContext,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    out: OutLike = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> NormResult:
    with SpanningCall(ctx, "all_reduce_rmsnorm") as call:
        check_rows("x", x, ctx.device)
        call.check_algorithm(algorithm)
        total = x.new_empty(x.shape)
        job = NormCall(
            *(call, total, weight),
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
        call.agree(pairs=None, **job.agreed)
        stages.reduce_everywhere(call, dense(x), "sum", total)
        job.launch_on(total, call.comm.arch)
        call.seal(*job.results)
        call.record_two_level(total.nbytes)
        return job.deliver()


@across_nodes
def all_gather_quant(
    x: Tensor,
    ctx: SpanningContext,
    *,
    quant: QuantLike,
    sizes: Sequence[int] | None = None,
    out: OutLike = None,
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor]:
    with SpanningCall(ctx, "all_gather_quant") as call:
        count, hidden = check_rows("x", x, ctx.device)
        if x.dim() < 2:
            raise ValueError(f"x must have rows to gather, got shape {list(x.shape)}")
        call.check_algorithm(algorithm)
        sizes = gather_sizes(call, sizes, len(x))
        fmt, given = resolve_quant(quant, ctx.device, call.comm.arch)
        leading = (sum(sizes), *x.shape[1:-1])
        planes = Planes(out, leading, x, rows_of(hidden, x.itemsize, fmt), fmt, given)
        call.agree(shape=(*leading, hidden), dtype=x.dtype, sizes=sizes, quant=describe(fmt, given))

        own = quantize(x.reshape(count, hidden), _row_major(quant))[: len(planes.buffers)]
        rows = [size * math.prod(leading[1:]) for size in sizes]
        _gather_planes(call, own, rows, planes, fmt)
        call.seal(*planes.buffers)
        call.record_two_level(math.prod(leading) * hidden * x.itemsize)
        return planes.deliver_quantised()


def all_reduce_quantised(
    call: SpanningCall, x: Tensor, op: str, quant: QuantLike, out: Tensor
) -> None:
    """Each node's exact sum is quantised for the network, and so is the total."""
    _, agreed = check_quantised(call, x, op, quant)
    call.agree(**agreed)

    quant, (hidden, width) = _row_major(quant), row_lengths(x)
    x = x.detach().view(-1, hidden)
    if hidden % width:
        x = torch.nn.functional.pad(x, (0, -hidden % width))
    rows = x.view(-1, width)
    sizes = stages.free_sizes(call, len(rows))

    part = quantize(stages.reduce_at_home(call, rows, sizes, op), quant)
    values, scales = stages.send_to_clients(call, part, sizes)
    terms = dequantize(values, scales, quant)
    own = quantize(fold(terms, terms.new_empty(terms.shape[1:]), op, call.comm.world_size), quant)
    values, scales = (plane.new_empty(len(rows), plane.shape[1]) for plane in own)
    stages.gather(call, own, sizes, [values, scales])
    out.detach().view(-1, hidden).copy_(dequantize(values, scales, quant).view(x.shape)[:, :hidden])
