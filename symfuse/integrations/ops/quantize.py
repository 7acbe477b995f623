"""Quantising, dequantising and the quantised gather."""

import torch
from torch import Tensor

from symfuse.fused.outputs import OutLike
from symfuse.fused.quant.all_gather import all_gather_quant
from symfuse.fused.quant.formats import QuantLike
from symfuse.fused.quant.local import dequantize, quantize
from symfuse.integrations.ops.collectives import Sizes, gathered_size
from symfuse.integrations.ops.formats import (
    decode,
    deliver_planes,
    encode,
    fake_planes,
    form_of,
    planes,
)
from symfuse.integrations.ops.library import context, define, ops, stands_in_for
from symfuse.runtime.context import Context


@define(lambda x, quant, *_: fake_planes(x, x.shape[:-1], quant))
def _quantize(
    x: Tensor, quant: str, scale: Tensor | None, fixed_scale: float | None
) -> list[Tensor]:
    return planes(*quantize(x, decode(quant, scale, fixed_scale)), quant)


@stands_in_for(quantize)
def _trace_quantize(x: Tensor, quant: QuantLike) -> tuple[Tensor, Tensor]:
    return deliver_planes(ops.quantize(x.detach(), *encode(quant)), quant, None)


def _fake_dequantize(values: Tensor, scales: Tensor, quant: str, *_: object) -> Tensor:
    hidden = values.shape[-1] * (8 // form_of(quant, values.device).element.bits)
    return values.new_empty((*values.shape[:-1], hidden), dtype=torch.float32)


@define(_fake_dequantize)
def _dequantize(
    values: Tensor, scales: Tensor, quant: str, scale: Tensor | None, fixed_scale: float | None
) -> Tensor:
    return dequantize(values, scales, decode(quant, scale, fixed_scale))


@stands_in_for(dequantize)
def _trace_dequantize(values: Tensor, scales: Tensor, quant: QuantLike) -> Tensor:
    return ops.dequantize(values.detach(), scales.detach(), *encode(quant))


def _fake_all_gather_quant(
    x: Tensor, ctx: str, sizes: Sizes, quant: str, *_: object
) -> list[Tensor]:
    return fake_planes(x, (gathered_size(x.shape[0], ctx, sizes), *x.shape[1:-1]), quant)


@define(_fake_all_gather_quant)
def _all_gather_quant(
    x: Tensor,
    ctx: str,
    sizes: Sizes,
    quant: str,
    scale: Tensor | None,
    fixed_scale: float | None,
    algorithm: str | None,
) -> list[Tensor]:
    options = decode(quant, scale, fixed_scale)
    result = all_gather_quant(x, context(ctx), quant=options, sizes=sizes, algorithm=algorithm)
    return planes(*result, quant)


@stands_in_for(all_gather_quant)
def _trace_all_gather_quant(
    x: Tensor,
    ctx: Context,
    *,
    quant: QuantLike,
    sizes: Sizes = None,
    out: OutLike = None,
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor]:
    results = ops.all_gather_quant(x.detach(), ctx.name, sizes, *encode(quant), algorithm)
    return deliver_planes(results, quant, out)
