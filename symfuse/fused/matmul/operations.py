"""The two operations and their gradients. Each is the other's backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symfuse.comms.reduce_scatter import reduce_scatter
from symfuse.fused.matmul.arguments import Factors, GatherCall, NormOptions, ScatterCall
from symfuse.fused.matmul.choice import choose_algorithm
from symfuse.fused.matmul.gather import GATHERS
from symfuse.fused.matmul.local import as_matrix
from symfuse.fused.matmul.scatter import SCATTERS
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.runtime.context import Context, start_call
from symfuse.runtime.repeat import repeatable
from symfuse.runtime.spanning import may_span
from symfuse.runtime.tape import off_tape


@repeatable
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
    factors = Factors(x, x_scales, weight, weight_scale, bias, out_dtype)
    with start_call(ctx, "all_gather_matmul") as call:
        job = GatherCall(call, factors, sizes, out)
        algorithm = choose_algorithm(call.comm, algorithm, job.shards, gather=True)
        agreed, result = {**job.agreed, "matmul": algorithm}, as_matrix(job.result.buffer)
        GATHERS[algorithm](call, job.own, job.product, result, job.shards, agreed)
        call.record(algorithm, job.gathered[0].nbytes)
    return deliver_gathered(job, ctx, return_gathered)


@repeatable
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
    factors = Factors(x, x_scales, weight, weight_scale, bias, out_dtype)
    norm = NormOptions(norm_weight, residual, eps, quant, residual_out, weight_offset, keep_normed)
    with start_call(ctx, "matmul_reduce_scatter") as call:
        job = ScatterCall(call, ctx, factors, sizes, out, norm)
        algorithm = choose_algorithm(call.comm, algorithm, job.shards, gather=False)
        agreed, result = {**job.agreed, "matmul": algorithm}, as_matrix(job.result.buffer)
        SCATTERS[algorithm](call, job.product, result, job.shards, agreed)
        call.record(algorithm, job.nbytes)
        if job.norm:
            job.norm.launch_on(job.result.buffer, call.comm.arch)
            return job.norm.deliver()
    return deliver_scattered(job, ctx)


def deliver_gathered(job: GatherCall, ctx: Context, return_gathered: bool) -> Any:
    given, y, gathered = job.given, job.result.deliver(), job.gathered
    if job.tracked:
        off_tape()
        done = _Forward((y, *gathered), ctx, job.sizes)
        y, gathered[0] = _Gathered.apply(given.x, given.weight, given.bias, done)
    if not return_gathered:
        return y
    return y, gathered[0] if given.x_scales is None else tuple(gathered)


def deliver_scattered(job: ScatterCall, ctx: Context) -> Tensor:
    given, y = job.given, job.result.deliver()
    if not job.tracked:
        return y
    off_tape()
    return _Scattered.apply(given.x, given.weight, given.bias, _Forward((y,), ctx, job.sizes))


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
