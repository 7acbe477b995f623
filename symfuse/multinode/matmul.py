"""The sequence-parallel products across nodes: a collective and a whole GEMM, in turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse.fused.matmul.arguments import Factors, GatherCall, NormOptions, ScatterCall
from symfuse.fused.matmul.choice import MATMUL_ALGORITHMS
from symfuse.fused.matmul.local import as_matrix, multiply
from symfuse.fused.matmul.operations import deliver_gathered, deliver_scattered
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.multinode import stages
from symfuse.multinode.context import SpanningCall, SpanningContext
from symfuse.runtime.spanning import across_nodes


@across_nodes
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
    factors = Factors(x, x_scales, weight, weight_scale, bias, out_dtype)
    with SpanningCall(ctx, "all_gather_matmul") as call:
        job = GatherCall(call, factors, sizes, out)
        call.check_algorithm(algorithm, MATMUL_ALGORITHMS)
        call.agree(**job.agreed)
        planes = [as_matrix(plane) for plane in job.gathered]
        stages.gather(call, job.own, dict(enumerate(job.shards.counts)), planes)
        multiply(job.product, as_matrix(job.result.buffer), call.comm.arch)
        call.seal(job.result.buffer, *job.gathered)
        call.record_two_level(job.gathered[0].nbytes)
    return deliver_gathered(job, ctx, return_gathered)


@across_nodes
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
    factors = Factors(x, x_scales, weight, weight_scale, bias, out_dtype)
    norm = NormOptions(norm_weight, residual, eps, quant, residual_out, weight_offset, keep_normed)
    with SpanningCall(ctx, "matmul_reduce_scatter") as call:
        job = ScatterCall(call, ctx, factors, sizes, out, norm)
        call.check_algorithm(algorithm, MATMUL_ALGORITHMS)
        call.agree(**job.agreed)
        total = job.result.buffer
        term = total.new_empty(len(job.product.x.data), len(weight))
        multiply(job.product, term, call.comm.arch)
        stages.scatter_sum(call, term, dict(enumerate(job.shards.counts)), "sum", total)
        call.record_two_level(job.nbytes)
        if job.norm:
            job.norm.launch_on(total, call.comm.arch)
            call.seal(*job.norm.results)
            return job.norm.deliver()
        call.seal(total)
    return deliver_scattered(job, ctx)
