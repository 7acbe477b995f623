"""Collectives, as functions of the list of all ranks' inputs."""

import functools
import math

import torch

from tests.reference.arithmetic import divide
from tests.reference.quant import dequantize, quantize

COMBINE = {"sum": torch.add, "avg": torch.add, "min": torch.minimum, "max": torch.maximum}


def shard_sizes(rows, world_size):
    each = math.ceil(rows / world_size)
    return [len(range(rows)[rank * each : (rank + 1) * each]) for rank in range(world_size)]


def reduce(xs, op="sum"):
    """In rank order, with one rounding."""
    dtype = xs[0].dtype
    narrow = dtype.is_floating_point and dtype != torch.float64
    total = functools.reduce(COMBINE[op], [x.float() if narrow else x.clone() for x in xs])
    if op == "avg" and narrow:
        total = divide(total, len(xs))
    elif op == "avg":
        rounding = None if dtype.is_floating_point else "trunc"
        total = torch.div(total, torch.full_like(total, len(xs)), rounding_mode=rounding)
    return total.to(dtype, copy=True)


def quantized_reduce(xs, quant, op="sum"):
    """Quantised on the way to the sum, and again on the way back."""

    def through_wire(x):
        chunks = x.split(8192, -1) if x.shape[-1] > 32768 else [x]
        return torch.cat([dequantize(*quantize(chunk, quant), quant) for chunk in chunks], -1)

    return through_wire(reduce([through_wire(x) for x in xs], op)).to(xs[0].dtype)


def all_to_all(xs, rank, sizes=None, dim=0):
    """What `rank` receives, when `sizes[source][target]` go from each source to each target."""
    sizes = sizes or [[x.shape[dim] // len(xs)] * len(xs) for x in xs]
    return torch.cat([x.split(row, dim)[rank] for x, row in zip(xs, sizes, strict=True)], dim)
