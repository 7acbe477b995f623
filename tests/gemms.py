"""Operands whose GEMMs are exact in fp32 in any order, so that results compare bit for bit."""

from typing import NamedTuple

import torch

FP8 = torch.float8_e4m3fn


def whole_numbers(shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-7, 8, shape, generator=generator).to(dtype)


class Scaled(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None
    exact: torch.Tensor


def matrix(shape, dtype=torch.bfloat16, scaling=None, seed=0):
    """`scaling` makes it fp8, with a scale for the "tensor" or each "row", "group" or "block"."""
    values = whole_numbers(shape, torch.float64, seed)
    if scaling is None:
        return Scaled(values.to(dtype), None, values)
    values = (values / 2).trunc()  # Hopper's fp8 units keep only 14 bits of a sum
    *leading, width = shape
    groups = -(-width // 128)
    scale_shape = {
        "tensor": (1,),
        "row": (*leading, 1),
        "group": (*leading, groups),
        "block": (-(-shape[0] // 128), groups),
    }[scaling]
    scales = spread = 2.0 ** (whole_numbers(scale_shape, torch.float32, seed + 1) % 3 - 1)
    if scaling in ("group", "block"):
        spread = spread.repeat_interleave(128, -1)[..., :width]
    if scaling == "block":
        spread = spread.repeat_interleave(128, 0)[: shape[0]]
    return Scaled(values.to(FP8), scales, values * spread)


def linear(x, weight, bias, dtype):
    """Rounded once."""
    return (x @ weight.T + (0 if bias is None else bias.double())).to(dtype)
