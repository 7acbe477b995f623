"""Sums across nodes. `layout` has a letter for each rank, which names its node."""

import functools

import torch

from tests.reference.arithmetic import divide
from tests.reference.collectives import reduce
from tests.reference.quant import dequantize, quantize


def ranks_by_node(layout):
    return [[r for r, h in enumerate(layout) if h == node] for node in dict.fromkeys(layout)]


def _parts(xs, layout):
    wide = torch.float64 if xs[0].dtype == torch.float64 else torch.float32
    return [reduce([xs[rank].to(wide) for rank in ranks]) for ranks in ranks_by_node(layout)]


def _total(parts, op, count):
    total = functools.reduce(torch.add, parts)
    if op == "sum":
        return total
    return total / torch.full_like(total, count) if total.itemsize == 8 else divide(total, count)


def reduce_across(xs, layout, op="sum"):
    """In rank order on each node, then in node order, with one rounding."""
    if op in ("min", "max") or not xs[0].is_floating_point():
        return reduce(xs, op)
    return _total(_parts(xs, layout), op, len(xs)).to(xs[0].dtype)


def quantized_reduce_across(xs, layout, quant, op="sum"):
    def through_wire(x):
        chunks = x.split(8192, -1) if x.shape[-1] > 32768 else [x]
        return torch.cat([dequantize(*quantize(chunk, quant), quant) for chunk in chunks], -1)

    parts = [through_wire(part) for part in _parts(xs, layout)]
    return through_wire(_total(parts, op, len(xs))).to(xs[0].dtype)


def combine_across(part_on, layout, scale=1.0, residual=None):
    """`part_on(ranks)` is the rounded sum over the experts of those ranks."""
    parts = [part_on(ranks) for ranks in ranks_by_node(layout)]
    total = reduce([part.float() for part in parts]) * scale
    return (total if residual is None else total + residual.float()).to(parts[0].dtype)
