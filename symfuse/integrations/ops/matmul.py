"""The sequence-parallel products. They alone have gradients."""

from typing import Any

import torch
from torch import Tensor

from symfuse.fused.matmul.arguments import is_tracked
from symfuse.fused.matmul.operations import all_gather_matmul, matmul_reduce_scatter
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import FLOATS
from symfuse.integrations.ops.collectives import Sizes, gathered_size
from symfuse.integrations.ops.formats import decode, encode
from symfuse.integrations.ops.library import (
    context,
    define,
    deliver,
    ops,
    own_rows,
    shard_length,
    stands_in_for,
)
from symfuse.integrations.ops.norms import deliver_norm, fake_norm, norm_results
from symfuse.runtime.context import Context

_PLAIN = (None,) * 4  # No scales, the usual dtype and any algorithm.
_NO_NORM = None, None, 0.0, 0.0, False, None, None, None


def _fake_product(x: Tensor, rows: int, weight: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    dtype = out_dtype or (x.dtype if x.dtype in FLOATS else torch.bfloat16)
    return x.new_empty((rows, *x.shape[1:-1], weight.shape[0]), dtype=dtype)


def _remember(ctx: Any, inputs: Any, rows: Tensor) -> None:
    """`ctx` is autograd's. `rows` are all rows of the product's input."""
    _, weight, bias, ctx.context, ctx.sizes, *options = inputs
    ctx.has_bias, ctx.no_gradients = bias is not None, (None,) * (2 + len(options))
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(weight, rows if weight.requires_grad else None)


def _gradients(ctx: Any, of_x: Tensor | None, of_all_rows: Tensor | None) -> Any:
    of_weight, of_bias, rows = None, None, ctx.saved_tensors[1]
    if of_all_rows is not None:
        matrix = of_all_rows.flatten(0, -2)
        of_weight = None if rows is None else matrix.T @ rows.flatten(0, -2)
        of_bias = matrix.sum(0) if ctx.has_bias else None
    return of_x, of_weight, of_bias, *ctx.no_gradients


def _fake_all_gather_matmul(
    x: Tensor, weight: Tensor, _: object, ctx: str, sizes: Sizes, *options: Any
) -> list[Tensor]:
    x_scales, _, out_dtype, _ = options
    rows = gathered_size(x.shape[0], ctx, sizes)
    inputs = [x] if x_scales is None else [x, x_scales]
    gathered = [plane.new_empty((rows, *x.shape[1:-1], plane.shape[-1])) for plane in inputs]
    return [_fake_product(x, rows, weight, out_dtype), *gathered]


def _gather_forward(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.for_x = inputs[0].requires_grad
    _remember(ctx, inputs, output[1])


def _gather_backward(ctx: Any, gradients: list[Tensor | None]) -> Any:
    (of_y, of_gathered), weight, of_x = gradients, ctx.saved_tensors[0], None
    if ctx.for_x and of_y is not None:
        inputs = of_y, weight.T, None, ctx.context, ctx.sizes
        [of_x] = ops.matmul_reduce_scatter(*inputs, *_PLAIN, *_NO_NORM)
    if ctx.for_x and of_gathered is not None:
        term = ops.reduce_scatter(of_gathered, ctx.context, "sum", 0, ctx.sizes, None)
        of_x = term if of_x is None else of_x + term
    return _gradients(ctx, of_x, of_y)


@define(_fake_all_gather_matmul, (_gather_forward, _gather_backward))
def _all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ctx: str,
    sizes: Sizes,
    x_scales: Tensor | None,
    weight_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> list[Tensor]:
    """The product, then the planes of the gathered `x`."""
    y, gathered = all_gather_matmul(
        x,
        weight,
        context(ctx),
        bias=bias,
        sizes=sizes,
        x_scales=x_scales,
        weight_scale=weight_scale,
        out_dtype=out_dtype,
        return_gathered=True,
        algorithm=algorithm,
    )
    return [y, gathered] if x_scales is None else [y, *gathered]


@stands_in_for(all_gather_matmul)
def _trace_all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    bias: Tensor | None = None,
    sizes: Sizes = None,
    x_scales: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    return_gathered: bool = False,
    algorithm: str | None = None,
) -> Any:
    is_tracked(x, weight, bias, out=out, x_scales=x_scales)  # It refuses to lose a gradient.
    options = x_scales, weight_scale, out_dtype, algorithm
    y, *gathered = ops.all_gather_matmul(x, weight, bias, ctx.name, sizes, *options)
    if not return_gathered:
        return deliver(y, out)
    return deliver(y, out), gathered[0] if x_scales is None else tuple(gathered)


def _fake_matmul_reduce_scatter(
    x: Tensor, weight: Tensor, _: object, ctx: str, sizes: Sizes, *options: Any
) -> list[Tensor]:
    _, _, out_dtype, _, norm_weight, _, _, _, keep_normed, quant, _, _ = options
    rows = own_rows(x.shape[0], context(ctx)) if sizes is None else sizes[context(ctx).rank]
    y = _fake_product(x, rows, weight, out_dtype)
    return [y] if norm_weight is None else fake_norm(y, y.shape[:-1], y.shape, keep_normed, quant)


def _scatter_forward(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    _remember(ctx, inputs, inputs[0])
    if ctx.sizes is None:  # The backward pass gathers these shards, which may be unequal.
        rows, world = inputs[0].shape[0], context(ctx.context).world_size
        ctx.sizes = [shard_length(rows, world, rank) for rank in range(world)]


def _scatter_backward(ctx: Any, gradients: list[Tensor]) -> Any:
    [of_y], weight = gradients, ctx.saved_tensors[0]
    of_x, of_all_rows = ops.all_gather_matmul(of_y, weight.T, None, ctx.context, ctx.sizes, *_PLAIN)
    return _gradients(ctx, of_x, of_all_rows)


@define(_fake_matmul_reduce_scatter, (_scatter_forward, _scatter_backward))
def _matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ctx: str,
    sizes: Sizes,
    x_scales: Tensor | None,
    weight_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
    norm_weight: Tensor | None,
    residual: Tensor | None,
    eps: float,
    weight_offset: float,
    keep_normed: bool,
    quant: str | None,
    scale: Tensor | None,
    fixed_scale: float | None,
) -> list[Tensor]:
    result = matmul_reduce_scatter(
        x,
        weight,
        context(ctx),
        bias=bias,
        sizes=sizes,
        x_scales=x_scales,
        weight_scale=weight_scale,
        out_dtype=out_dtype,
        norm_weight=norm_weight,
        residual=residual,
        eps=eps,
        quant=decode(quant, scale, fixed_scale),
        weight_offset=weight_offset,
        keep_normed=keep_normed,
        algorithm=algorithm,
    )
    return [result] if norm_weight is None else norm_results(result, quant)


@stands_in_for(matmul_reduce_scatter)
def _trace_matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
    *,
    bias: Tensor | None = None,
    sizes: Sizes = None,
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
    is_tracked(
        x, weight, bias, out=out, x_scales=x_scales, norm_weight=norm_weight, residual=residual
    )
    if norm_weight is None and residual_out is not None:
        raise ValueError("residual_out needs a norm_weight")
    inputs = x, weight, bias, ctx.name, sizes, x_scales, weight_scale, out_dtype, algorithm
    norm = norm_weight, residual, eps, weight_offset, keep_normed, *encode(quant)
    results = ops.matmul_reduce_scatter(*inputs, *norm)
    if norm_weight is None:
        return deliver(results[0], out)  # type: ignore[arg-type]
    return deliver_norm(results, quant, out, residual_out, keep_normed)
