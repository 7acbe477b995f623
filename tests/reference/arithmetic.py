"""Correctly rounded fp32 steps, which PyTorch's own kernels do not always give.

float64 has more than twice fp32's precision, so rounding its quotient or root again is exact.
"""

import torch


def divide(numerator, denominator):
    return (_widen(numerator) / _widen(denominator)).float()


def sqrt(value):
    return _widen(value).sqrt().float()


def _widen(value):
    return torch.as_tensor(value, dtype=torch.float32).double()
