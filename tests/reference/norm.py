"""Residual add and RMSNorm of an already reduced tensor."""

import torch
import torch.nn.functional as F

from tests.reference.arithmetic import divide, sqrt


def rmsnorm(x, weight, residual=None, eps=1e-6, weight_offset=0.0):
    """The norm and the new residual, with every rounding where the specification puts it."""
    h = x + 0.0 if residual is None else (x.float() + residual.float()).to(residual.dtype)
    hidden = h.shape[-1]
    total = F.pad(h.float() * h.float(), (0, 2 ** (hidden - 1).bit_length() - hidden))
    while total.shape[-1] > 1:
        total = total[..., 0::2] + total[..., 1::2]
    r = divide(1, sqrt(divide(total, hidden) + torch.tensor(eps, dtype=torch.float32)))
    return ((h.float() * r) * (weight.float() + weight_offset)).to(x.dtype), h


def rmsnorm_float64(h, weight, eps=1e-6, weight_offset=0.0):
    """The textbook formula, which knows nothing of the order of summation."""
    h = h.double()
    return (
        h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps) * (weight.double() + weight_offset)
    )
