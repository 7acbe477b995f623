"""The two operations: their arguments, and their gradients. Each is the other's backward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symfuse.comms.arguments import Output, gather_sizes, overlap, shard_sizes, split_sizes
from symfuse.comms.plan import Parts
from symfuse.comms.reduce_scatter import reduce_scatter
from symfuse.fused.matmul.choice import choose_algorithm
from symfuse.fused.matmul.gather import GATHERS
from symfuse.fused.matmul.product import Product, as_matrix, check_product, planes_of
from symfuse.fused.matmul.scatter import SCATTERS
from symfuse.fused.norm import NormCall
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.spanning import may_span


@may_span
def all_gather_matmul(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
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
    """`all_gather(x, ctx, sizes=sizes) @ weight.T + bias`: a column-parallel linear layer.

    Args:
        x: `[own rows, ..., K]`.
        weight: `[N, K]` in `x`'s dtype, with `bias` `[N]`. Ranks may differ in `N`.
        x_scales, weight_scale: for fp8, whose result is bf16 unless `out_dtype` names another.
        return_gathered: return `(result, gathered x)`. For fp8 the latter is `(values, scales)`.
        algorithm: "overlapped" or "sequential".
    """
    with start_call(ctx, "all_gather_matmul") as call:
        fabric = call.fabric
        product, dtype = check_product(fabric, x, x_scales, weight, weight_scale, bias, out_dtype)
        tracked = _is_tracked(x, weight, bias, out=out, x_scales=x_scales)
        sizes = gather_sizes(call, sizes, len(x))
        leading, shards = (sum(sizes), *x.shape[1:-1]), _row_shards(x, sizes)
        algorithm = choose_algorithm(fabric, algorithm, shards)
        result = _output(out, (*leading, len(weight)), dtype, product)
        own = planes_of(product.x)
        gathered = [plane.new_empty(*leading, plane.shape[1]) for plane in own]
        agreed: dict[str, object] = {
            "shapes": tuple(tuple(plane.shape) for plane in gathered),
            "dtype": x.dtype,
            "sizes": sizes,
            "matmul": algorithm,
        }
        rows = product.x._replace(data=as_matrix(gathered[0]), scales=as_matrix(gathered[-1]))
        product = product._replace(x=rows)
        GATHERS[algorithm](call, own, product, as_matrix(result.buffer), shards, agreed)
        call.record(algorithm, gathered[0].nbytes)

    y = result.deliver()
    if tracked:
        y, gathered[0] = _Gathered.apply(x, weight, bias, _Forward((y, *gathered), ctx, sizes))
    if not return_gathered:
        return y
    return y, gathered[0] if x_scales is None else tuple(gathered)


@may_span
def matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    ctx: Context,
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
    """`reduce_scatter(x @ weight.T, ctx, sizes=sizes) + bias`: a row-parallel linear layer.

    Args:
        x: `[rows, ..., K]`. Ranks may differ in `K`.
        weight: `[N, K]` in `x`'s dtype. `bias` is `[N]`, the same on all ranks, and counts once.
        x_scales, weight_scale: for fp8, whose result is bf16 unless `out_dtype` names another.
        norm_weight: go on to add `residual` to this rank's rows, normalise and quantise them, and
            return a `NormResult`. The arguments after it are `reduce_scatter_rmsnorm`'s.
        algorithm: "overlapped" or "sequential".
    """
    with start_call(ctx, "matmul_reduce_scatter") as call:
        fabric, world = call.fabric, ctx.world_size
        product, dtype = check_product(fabric, x, x_scales, weight, weight_scale, bias, out_dtype)
        tracked = _is_tracked(
            x, weight, bias, out=out, x_scales=x_scales, norm_weight=norm_weight, residual=residual
        )
        sizes = shard_sizes(len(x), world) if sizes is None else sizes
        sizes = split_sizes("sizes", sizes, len(x), world)
        shape, shards = (sizes[ctx.rank], *x.shape[1:-1], len(weight)), _row_shards(x, sizes)
        algorithm = choose_algorithm(fabric, algorithm, shards)

        norm = None
        if norm_weight is None:
            unused = (residual, quant, residual_out, weight_offset or None, keep_normed or None)
            if any(option is not None for option in unused):
                raise ValueError("residual, quant and the norm's other options need a norm_weight")
            result = _output(out, shape, dtype, product)
        else:
            result = _output(None, shape, dtype, product)
            check_rows("the product", result.buffer, ctx.device)
            norm = NormCall(
                call,
                result.buffer,
                norm_weight,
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
        agreed: dict[str, object] = {
            **(norm.agreed if norm else {}),
            "shape": (len(x), *shape[1:]),
            "dtype": (x.dtype, dtype),
            "sizes": sizes,
            "bias": bias is not None,
            "matmul": algorithm,
        }
        if ctx.rank:  # The bias counts once.
            product = product._replace(bias=None)
        SCATTERS[algorithm](call, product, as_matrix(result.buffer), shards, agreed)
        call.record(algorithm, len(product.x.data) * len(weight) * dtype.itemsize)
        if norm:
            norm.launch_on(result.buffer, fabric.arch)
            return norm.deliver()

    y = result.deliver()
    return _Scattered.apply(x, weight, bias, _Forward((y,), ctx, sizes)) if tracked else y


def _row_shards(x: Tensor, sizes: Sequence[int]) -> Parts:
    return Parts.adjacent([size * math.prod(x.shape[1:-1]) for size in sizes])


def _output(out: Any, shape: Sequence[int], dtype: torch.dtype, product: Product) -> Output:
    result = Output("out", out, shape, dtype, product.x.data.device)
    if out is not None and any(overlap(result.buffer, read) for read in product.tensors()):
        raise ValueError("out shares memory with an input, which the product still has to read")
    return result


def _is_tracked(*inputs: Tensor | None, **obstacles: object) -> bool:
    """Whether autograd follows this call. It is refused rather than left to lose a gradient."""
    tensors = (tensor for tensor in (*inputs, *obstacles.values()) if isinstance(tensor, Tensor))
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return False
    for name, value in obstacles.items():
        if value is not None:
            raise ValueError(
                f"an input requires a gradient, but a call with {name} has none: "
                "leave it out, or use torch.no_grad()"
            )
    return True


class _Forward(NamedTuple):
    """A finished call, for autograd to adopt."""

    results: tuple[Tensor, ...]
    ctx: Context
    sizes: tuple[int, ...]


def _parameter_gradients(node: Any, gradient: Tensor, x: Tensor) -> tuple[Tensor | None, ...]:
    """Of the weight and the bias, from all rows of the input and of the result's gradient."""
    _, for_weight, for_bias, _ = node.needs_input_grad
    rows = as_matrix(gradient)
    return rows.T @ as_matrix(x) if for_weight else None, rows.sum(0) if for_bias else None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, x: Tensor, weight: Tensor, bias: Tensor, done: _Forward) -> Any:
        node.ctx, node.sizes, (y, gathered) = done.ctx, done.sizes, done.results
        node.set_materialize_grads(False)
        node.save_for_backward(weight, gathered if weight.requires_grad else None)
        return y, gathered

    @staticmethod
    def backward(node: Any, of_y: Tensor | None, of_gathered: Tensor | None) -> Any:
        weight, gathered = node.saved_tensors
        of_x = None
        if node.needs_input_grad[0] and of_y is not None:
            of_x = matmul_reduce_scatter(of_y, weight.T, node.ctx, sizes=node.sizes)
        if node.needs_input_grad[0] and of_gathered is not None:
            term = reduce_scatter(of_gathered, node.ctx, sizes=node.sizes)
            of_x = term if of_x is None else of_x + term
        if of_y is None:
            return of_x, None, None, None
        return of_x, *_parameter_gradients(node, of_y, gathered), None


class _Scattered(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, x: Tensor, weight: Tensor, bias: Tensor, done: _Forward) -> Tensor:
        node.ctx, node.sizes = done.ctx, done.sizes
        node.save_for_backward(weight, x if weight.requires_grad else None)
        return done.results[0]

    @staticmethod
    def backward(node: Any, of_y: Tensor) -> Any:
        weight, x = node.saved_tensors
        of_x, of_all = all_gather_matmul(
            of_y, weight.T, node.ctx, sizes=node.sizes, return_gathered=True
        )
        return of_x, *_parameter_gradients(node, of_all, x), None
