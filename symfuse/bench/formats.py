"""Quantisation formats as a consumer reads them, in plain PyTorch, to check any contender."""

from typing import NamedTuple

import torch

STATIC_SCALE = 0.02

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Format(NamedTuple):
    """A right value is within `relative` of itself plus `of_largest` of its row's largest."""

    group: int | None  # values to a scale; None for the whole row
    relative: float  # half a step of the mantissa
    of_largest: float  # half a step near zero


FORMATS = {
    "fp8_per_token": Format(None, 2**-4, 2**-14),
    "fp8_per_group": Format(128, 2**-4, 2**-14),
    "fp8_static": Format(None, 2**-4, 2**-14),
    "int8_per_token": Format(None, 0.0, 1 / 250),
    "mxfp8": Format(32, 2**-4, 2**-14),
    "mxfp4": Format(32, 1 / 5, 1 / 12),
    "nvfp4": Format(16, 1 / 5, 1 / 12),
}
UNQUANTISED = Format(None, 0.0, 2**-20)


def decode(values: torch.Tensor, scales: torch.Tensor | None, quant: str | None) -> torch.Tensor:
    if quant is None:
        return values.float()
    if quant == "fp8_static":
        return values.float() * STATIC_SCALE
    assert scales is not None
    if quant.endswith("fp4"):
        table = torch.tensor([*_E2M1, *(-step for step in _E2M1)], device=values.device)
        values = table[torch.stack([values & 15, values >> 4], dim=-1).flatten(-2).int()]
    steps = scales.float()
    if group := FORMATS[quant].group:
        steps = steps.repeat_interleave(group, dim=-1)[..., : values.shape[-1]]
    return values.float() * steps


def count_wrong(
    got: torch.Tensor, exact: torch.Tensor, quant: str | None, dtype: torch.dtype
) -> int:
    """Values of `got` further from `exact` than rounding to `dtype`, then to `quant`, explains."""
    _, relative, of_largest = FORMATS[quant] if quant else UNQUANTISED
    # fp32 sums of squares in another order move the last few bits.
    rounding = max(torch.finfo(dtype).eps, 2**-18)
    allowed = exact.abs()
    largest = allowed.amax(dim=-1, keepdim=True)
    allowed.mul_(relative + rounding).add_(largest * of_largest)
    return exact.numel() - int(((got - exact).abs_() <= allowed).sum())  # so NaN is wrong


def count_far(got: torch.Tensor, exact: torch.Tensor, share: float = 2**-5) -> int:
    """Values off by over that share of their row's largest. Contenders round at other places."""
    if not exact.numel():
        return got.numel()
    allowed = share * exact.abs().amax(-1, keepdim=True)
    return exact.numel() - int(((got - exact).abs() <= allowed).sum())
