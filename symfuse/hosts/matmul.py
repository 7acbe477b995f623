"""The sequence-parallel products across hosts: a collective and a whole GEMM, in turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse.comms.arguments import gather_sizes, shard_sizes, split_sizes
from symfuse.fused.matmul.choice import MATMUL_ALGORITHMS
from symfuse.fused.matmul.operations import (
    _Forward,
    _Gathered,
    _is_tracked,
    _output,
    _row_shards,
    _Scattered,
)
from symfuse.fused.matmul.product import as_matrix, check_product, multiply, planes_of
from symfuse.fused.norm import NormCall
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows
from symfuse.hosts import stages
from symfuse.hosts.context import SpanningCall, SpanningContext
from symfuse.runtime.spanning import across_hosts


@across_hosts
def all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    ctx: SpanningContext,
    *,
    bias: Tensor | None = None,
    sizes: Sequence[int] | None = None,
    x_scales: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    return_gathered: bool = False,
    algorithm: str | None = None,
) -> Any:
    with SpanningCall(ctx, "all_gather_matmul") as call:
        fabric = call.fabric
        product, dtype = check_product(fabric, x, x_scales, weight, weight_scale, bias, out_dtype)
        tracked = _is_tracked(x, weight, bias, out=out, x_scales=x_scales)
        call.check_algorithm(algorithm, MATMUL_ALGORITHMS)
        sizes = gather_sizes(call, sizes, len(x))
        leading, own = (sum(sizes), *x.shape[1:-1]), planes_of(product.x)
        result = _output(out, (*leading, len(weight)), dtype, product)
        gathered = [plane.new_empty(*leading, plane.shape[1]) for plane in own]
        call.agree(shapes=tuple((*plane.shape,) for plane in gathered), dtype=x.dtype, sizes=sizes)

        planes = [as_matrix(plane) for plane in gathered]
        stages.gather(call, own, dict(enumerate(_row_shards(x, sizes).counts)), planes)
        product = product._replace(x=product.x._replace(data=planes[0], scales=planes[-1]))
        multiply(product, as_matrix(result.buffer), fabric.arch)
        call.seal(result.buffer, *gathered)
        call.record_two_level(gathered[0].nbytes)

    y = result.deliver()
    if tracked:
        y, gathered[0] = _Gathered.apply(x, weight, bias, _Forward((y, *gathered), ctx, sizes))
    if not return_gathered:
        return y
    return y, gathered[0] if x_scales is None else tuple(gathered)


@across_hosts
def matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    ctx: SpanningContext,
    *,
    bias: Tensor | None = None,
    sizes: Sequence[int] | None = None,
    x_scales: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: OutLike = None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    quant: QuantLike | None = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    keep_normed: bool = False,
    algorithm: str | None = None,
) -> Any:
    with SpanningCall(ctx, "matmul_reduce_scatter") as call:
        fabric, world = call.fabric, ctx.world_size
        product, dtype = check_product(fabric, x, x_scales, weight, weight_scale, bias, out_dtype)
        tracked = _is_tracked(
            x, weight, bias, out=out, x_scales=x_scales, norm_weight=norm_weight, residual=residual
        )
        call.check_algorithm(algorithm, MATMUL_ALGORITHMS)
        sizes = shard_sizes(len(x), world) if sizes is None else sizes
        sizes = split_sizes("sizes", sizes, len(x), world)
        shape = (sizes[ctx.rank], *x.shape[1:-1], len(weight))
        result, norm = _output(out if norm_weight is None else None, shape, dtype, product), None
        if norm_weight is None:
            unused = (residual, quant, residual_out, weight_offset or None, keep_normed or None)
            if any(option is not None for option in unused):
                raise ValueError("residual, quant and the norm's other options need a norm_weight")
        else:
            check_rows("the product", result.buffer, ctx.device)
            norm = NormCall(
                *(call, result.buffer, norm_weight),
                residual=residual,
                residual_out=residual_out,
                residual_shape=shape,
                out=out,
                out_leading=shape[:-1],
                eps=eps,
                weight_offset=weight_offset,
                quant=quant,
                keep_normed=keep_normed,
            )
        terms = {"shape": (len(x), *shape[1:]), "dtype": (x.dtype, dtype), "sizes": sizes}
        call.agree(pairs=None, **(norm.agreed if norm else {}) | terms, bias=bias is not None)

        term = result.buffer.new_empty(len(product.x.data), len(weight))
        # The bias counts once.
        multiply(product._replace(bias=None) if ctx.rank else product, term, fabric.arch)
        rows = dict(enumerate(_row_shards(x, sizes).counts))
        stages.scatter_sum(call, term, rows, "sum", result.buffer)
        call.record_two_level(term.nbytes)
        if norm:
            norm.launch_on(result.buffer, fabric.arch)
            call.seal(*norm.results)
            return norm.deliver()
        call.seal(result.buffer)

    y = result.deliver()
    return _Scattered.apply(x, weight, bias, _Forward((y,), ctx, sizes)) if tracked else y
