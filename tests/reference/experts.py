"""Expert MLPs in float64. Inputs of a GEMM are rounded where the specification says so."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.reference import quant

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x) ** 2,
}


class Weights(NamedTuple):
    """One GEMM's weights `[E, N, K]`, as `symfuse.Experts` is given them."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    smooth: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def apply(self, x):
        return x @ self.exact().mT + (0 if self.bias is None else self.bias.double()[:, None])

    @property
    def in_blocks(self):
        return self.scales.dim() == 3 and self.scales.shape[1] != self.values.shape[1]

    def exact(self):
        values, scales = self.values, self.scales
        if scales is None:
            return values.double()
        if values.dtype == torch.uint8:
            return quant.dequantize(values, scales, quant.Format("mxfp4")).double()
        if self.in_blocks:
            scales = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            scales = scales[:, : values.shape[1], : values.shape[2]]
        return values.double() * (scales if scales.dim() == 3 else scales[:, None, None])

    def rounded_input(self, x, dtype, given=None):
        """`x [E, M, K]` as this GEMM sees it. `given` is the 8-bit type that it came in."""
        if self.smooth is not None:
            x = x * self.smooth.double()
        elif given == self.values.dtype:
            return x
        if self.scales is None or self.values.dtype == torch.uint8:
            return x.to(dtype).double()
        form = quant.Format("int8_per_token")
        if self.values.dtype != torch.int8:
            name = "fp8_per_group" if self.in_blocks else "fp8_per_token"
            form = quant.Format(name, dtype=self.values.dtype)
        return quant.dequantize(*quant.quantize(x, form), form).double()


def activations(x, w1, w2, activation, dtype, given=None):
    """`[E, M, I]`, from `x [M, D]` or `[E, M, D]`."""
    x = w1.rounded_input(x.double().expand(len(w1.values), -1, -1), dtype, given)
    h, inner = w1.apply(x), w2.exact().shape[2]
    value = h[..., inner:] if h.shape[2] > inner else 1
    return (ACTIVATIONS[activation](h[..., :inner]) * value).to(dtype).double()


def each_expert(x, w1, w2, activation, dtype, given=None):
    """`[E, M, D]`."""
    h = activations(x, w1, w2, activation, dtype, given)
    return w2.apply(w2.rounded_input(h, dtype))
