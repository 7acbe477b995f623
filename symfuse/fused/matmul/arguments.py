"""The two products' checked arguments and their outputs, on one host or on several."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from symfuse.comms.arguments import Output, gather_sizes, overlap, shard_sizes, split_sizes
from symfuse.comms.schedule import Parts
from symfuse.fused.matmul.local import Product, as_matrix, check_gemm, planes_of
from symfuse.fused.norm.rmsnorm import NormCall
from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.rows import check_rows
from symfuse.runtime.call import Call
from symfuse.runtime.context import Context
from symfuse.runtime.tape import scratch, unread


class Factors(NamedTuple):
    """A product as its caller gave it."""

    x: Tensor
    x_scales: Tensor | None
    weight: Tensor
    weight_scale: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype | None


class NormOptions(NamedTuple):
    weight: Tensor | None
    residual: Tensor | None
    eps: float
    quant: QuantLike | None
    residual_out: Tensor | None
    weight_offset: float
    keep_normed: bool


class GatherCall:
    """`product` multiplies the `gathered` planes, of which this rank has its `own` rows."""

    def __init__(
        self, call: Call, given: Factors, sizes: Sequence[int] | None, out: Tensor | None
    ) -> None:
        self.given, x, weight = given, given.x, given.weight
        product, dtype = check_gemm(call.comm, *given)
        self.tracked = is_tracked(x, weight, given.bias, out=out, x_scales=given.x_scales)
        self.sizes = gather_sizes(call, sizes, len(x))
        self.shards, leading = _row_shards(x, self.sizes), (sum(self.sizes), *x.shape[1:-1])
        self.result = _output(out, (*leading, len(weight)), dtype, product)
        self.own = planes_of(product.x)
        self.gathered = [scratch(plane.new_empty(*leading, plane.shape[1])) for plane in self.own]
        values, scales = as_matrix(self.gathered[0]), as_matrix(self.gathered[-1])
        self.product = product._replace(x=product.x._replace(data=values, scales=scales))
        self.agreed: dict[str, Any] = {
            "shapes": tuple((*plane.shape,) for plane in self.gathered),
            "dtype": x.dtype,
            "sizes": self.sizes,
        }


class ScatterCall:
    """`result` takes this rank's rows of the sum, from which `norm` goes on if there is one."""

    def __init__(
        self,
        call: Call,
        ctx: Context,
        given: Factors,
        sizes: Sequence[int] | None,
        out: OutLike,
        norm: NormOptions,
    ) -> None:
        self.given, x, weight, bias = given, given.x, given.weight, given.bias
        product, dtype = check_gemm(call.comm, *given)
        self.tracked = is_tracked(
            *(x, weight, bias),
            out=out,
            x_scales=given.x_scales,
            norm_weight=norm.weight,
            residual=norm.residual,
        )
        sizes = shard_sizes(len(x), ctx.world_size) if sizes is None else sizes
        self.sizes = split_sizes("sizes", sizes, len(x), ctx.world_size)
        self.shards = _row_shards(x, self.sizes)
        shape = (self.sizes[ctx.rank], *x.shape[1:-1], len(weight))
        self.result = _output(out if norm.weight is None else None, shape, dtype, product)
        self.norm = _norm_of(call, self.result.buffer, norm, out)
        if self.norm:
            scratch(self.result.buffer)
        self.product = product
        if bias is not None and ctx.rank:  # It counts once.
            self.product = product._replace(bias=None)
            unread(bias)
        self.nbytes = len(product.x.data) * len(weight) * dtype.itemsize
        self.agreed: dict[str, Any] = {
            **(self.norm.agreed if self.norm else {}),
            "shape": (len(x), *shape[1:]),
            "dtype": (x.dtype, dtype),
            "sizes": self.sizes,
            "bias": bias is not None,
        }


def is_tracked(*inputs: Tensor | None, **obstacles: object) -> bool:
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


def _row_shards(x: Tensor, sizes: Sequence[int]) -> Parts:
    return Parts.adjacent([size * math.prod(x.shape[1:-1]) for size in sizes])


def _output(out: Any, shape: Sequence[int], dtype: torch.dtype, product: Product) -> Output:
    result = Output("out", out, shape, dtype, product.x.data.device)
    if out is not None and any(overlap(result.buffer, read) for read in product.tensors()):
        raise ValueError("out shares memory with an input, which the product still has to read")
    return result


def _norm_of(call: Call, total: Tensor, norm: NormOptions, out: OutLike) -> NormCall | None:
    if norm.weight is None:
        given = any(option is not None for option in (norm.residual, norm.quant, norm.residual_out))
        if given or norm.weight_offset or norm.keep_normed:
            raise ValueError("residual, quant and the norm's other options need a norm_weight")
        return None
    check_rows("the product", total, call.comm.device)
    return NormCall(
        *(call, total, norm.weight),
        residual=norm.residual,
        residual_out=norm.residual_out,
        residual_shape=(*total.shape,),
        out=out,
        out_leading=(*total.shape[:-1],),
        eps=norm.eps,
        weight_offset=norm.weight_offset,
        quant=norm.quant,
        keep_normed=norm.keep_normed,
    )
