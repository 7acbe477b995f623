"""RMSNorm and fp8 quantisation as models write them, once PyTorch has decomposed them."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from symfuse.fused.quant.formats import Quant, format_of, is_supported
from symfuse.integrations.inductor.graphs import (
    CAST,
    VIEWS,
    aten,
    either_way,
    is_op,
    is_tensor,
    operands,
    same,
    uncast,
    unwrap,
    value,
    viewed_shape,
)
from symfuse.runtime.arch import arch_of


class Norm(NamedTuple):
    """`output = rms_norm(input) * weight`."""

    output: Node
    input: Node
    weight: Node
    eps: float
    opaque: tuple[Node, ...] = ()
    """The other library's op that does all this, if there is one."""


class Quantisation(NamedTuple):
    source: Node
    quant: str
    values: Node
    shape: list[Any] | None
    """Of `values`, if it views `source` in another."""
    scales: Node | None = None
    """If they are found from `source`."""
    given: Node | float | None = None


def _is_number(argument: object) -> bool:
    return isinstance(argument, int | float)


def _over_rows(node: Any, op: object) -> Any:
    """The input of a reduction over the last dimension alone, or None."""
    x, dims, *_ = (*operands(node, op), None, None)
    last = value(x).dim() - 1 if x else 0
    return x if dims in (-1, last, [-1], [last]) else None


def _squared(node: Any) -> Any:
    match operands(node, aten.pow), operands(node, aten.mul):
        case (x, 2), _:
            return x
        case _, (x, y) if x is y:
            return x
    return None


def _normalised(node: Any) -> tuple[Node, float] | None:
    """`x` and `eps` in `x * rsqrt(mean(x * x) + eps)`, or in the same with a division."""
    forms = [(x, operands(uncast(r), aten.rsqrt)) for x, r in either_way(node, aten.mul)]
    if pair := operands(node, aten.div):
        forms.append((pair[0], operands(uncast(pair[1]), aten.sqrt)))
    for x, root in forms:
        for mean, eps in either_way(root[0], aten.add) if root else ():
            squared = _squared(_over_rows(mean, aten.mean))
            if squared and uncast(squared) is uncast(x) and _is_number(eps):
                if value(mean).dim() == value(x).dim() and 0 <= eps < math.inf:
                    return x, float(eps)
    return None


def match_norm(node: Node) -> Norm | None:
    for scaled, weight in either_way(node, aten.mul):
        if is_tensor(weight) and (found := _normalised(uncast(scaled))):
            return Norm(node, found[0], weight, found[1])
    return None


def split_offset(weight: Node) -> tuple[Node, float]:
    """A norm's weight as it is stored, and what is added to it, as in Gemma's `1 + weight`."""
    offset = 0.0
    for stored, number in either_way(weight, aten.add):
        if _is_number(number) and math.isfinite(number) and value(weight).dtype == torch.float32:
            weight, offset = stored, float(number)
    widened = is_op(weight, CAST) and value(weight).dtype == torch.float32
    return weight.args[0] if widened and uncast(weight) is not weight else weight, offset  # type: ignore[return-value]


def _clamped(node: Any, limit: float) -> Any:
    match operands(uncast(node), aten.clamp_max):
        case (inner, high) if high == limit:
            match operands(inner, aten.clamp_min):
                case (x, low) if low == -limit:
                    return uncast(x)
    return None


def _quotient(node: Any) -> tuple[Any, ...]:
    """`x` and `scale` in `x / scale` or `x * (1 / scale)`."""
    for x, factor in either_way(node, aten.mul):
        if operands(factor, aten.mul)[1:] == (1,):
            factor = factor.args[0]
        if is_op(factor, aten.reciprocal):
            return x, factor.args[0]
    return operands(node, aten.div)


def _scaled_amax(scale: Any, limit: float, least: float) -> Any:
    """`x` in `max(amax(abs(x)) / limit, least)`, or None."""
    match operands(scale, aten.clamp_min):
        case (ratio, floor) if floor == least and operands(ratio, aten.div)[1:] == (limit,):
            amax = uncast(ratio.args[0])
            if is_op(amax, aten.unsqueeze):
                amax = uncast(amax.args[0])
            if operands(amax, operator.getitem)[1:] == (0,):
                magnitudes = _over_rows(amax.args[0], aten.max)
            else:
                magnitudes = _over_rows(amax, aten.amax)
            return next(iter(operands(uncast(magnitudes), aten.abs)), None)
    return None


def match_quantisation(node: Node) -> Quantisation | None:
    """`clamp(x / scale).to(fp8)`, with a given scale or with one that symfuse would find."""
    if not (is_op(node, CAST) and is_supported(value(node).device, "fp8_per_token")):
        return None
    fmt = format_of(Quant("fp8_per_token"), arch_of(value(node).device))
    limit = fmt.element.largest
    if value(node).dtype != fmt.element.dtype:
        return None
    x, scale = _quotient(_clamped(node.args[0], limit)) or (None, None)
    if not (is_tensor(x) and value(x).dim() and same(value(x).shape, value(node).shape)):
        return None
    chain = unwrap(x)
    static = Quantisation(chain[-1], "fp8_static", node, viewed_shape(chain[:-1]))
    if not is_tensor(scale):
        usable = _is_number(scale) and 2**-96 <= scale <= 2**96
        return static._replace(given=float(scale)) if usable else None
    if value(scale).dtype != torch.float32:
        return None

    measured = _scaled_amax(scale, limit, fmt.least_scale)
    if measured and unwrap(measured)[-1] is chain[-1]:
        if not same(value(scale).shape, (*value(x).shape[:-1], 1)):
            return None
        if not is_op(chain[-1], *VIEWS):
            return static._replace(quant="fp8_per_token", scales=scale)
        rows = chain[-1].args[0]
        if same(value(x).shape[-1], 128) and same(value(rows).shape[-1] % 128, 0):
            return Quantisation(unwrap(rows)[-1], "fp8_per_group", node, viewed_shape(chain), scale)
        return None
    while is_op(scale, aten.expand, aten.unsqueeze, *VIEWS):
        scale = scale.args[0]
    return static._replace(given=scale) if same(value(scale).numel(), 1) else None
