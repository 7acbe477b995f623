"""The operands that all fused GEMMs take."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch

from symfuse.comms.schedule import Parts
from symfuse.fused.gemm import BLOCK
from symfuse.fused.matmul.local import Gemm, operand_of
from symfuse.fused.quant.formats import E4M3FN, E4M3FNUZ
from symfuse.fused.rows import FLOATS
from symfuse.runtime.calls import Buffer, Planner, Request, check_tensor
from symfuse.runtime.errors import UnsupportedDeviceError
from symfuse.runtime.sizes import ceil_div

GEMM_DTYPES = (*FLOATS, E4M3FN.dtype, E4M3FNUZ.dtype)


class GemmRequest(Request):
    differentiable = ("x", "weight", "bias")
    without_gradient: ClassVar[tuple[str, ...]] = ("out", "x_scales")
    """The arguments with which a call has no gradient."""

    x: Buffer
    weight: Buffer
    bias: Buffer | None = None
    x_scales: Buffer | None = None
    weight_scale: Buffer | None = None
    out_dtype: torch.dtype | None = None
    algorithm: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        """Of the result."""
        usual = self.x.dtype if self.x.dtype in FLOATS else torch.bfloat16
        return usual if self.out_dtype is None else self.out_dtype

    def check(self) -> None:
        x, weight, arch = self.x, self.weight, self.group.arch
        check_tensor("x", x, None, dtypes=GEMM_DTYPES)
        check_tensor("weight", weight, None, dtypes=[x.dtype])
        if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"x must be [rows, ..., K] and weight [N, K], "
                f"got shapes {list(x.shape)} and {list(weight.shape)}"
            )
        if x.dtype not in (*FLOATS, arch.fp8):
            raise UnsupportedDeviceError(
                f"{arch.name} cannot multiply {x.dtype}: its fp8 is {arch.fp8}"
            )
        results = [x.dtype] if x.dtype in FLOATS else FLOATS
        if not any(self.dtype is dtype for dtype in results):
            raise TypeError(
                f"out_dtype is {self.dtype}, but {x.dtype} gives {' or '.join(map(str, results))}"
            )
        if self.bias is not None:
            check_tensor("bias", self.bias, None, dtypes=[self.dtype], shape=weight.shape[:1])
        leading, groups = x.shape[:-1], ceil_div(x.shape[-1], BLOCK)
        _check_scales("x_scales", x, self.x_scales, [(*leading, 1), (*leading, groups)])
        blocks = (ceil_div(len(weight), BLOCK), groups)
        _check_scales("weight_scale", weight, self.weight_scale, [(len(weight), 1), blocks])
        self.check_gradient()

    def check_gradient(self) -> None:
        options = [(name, getattr(self, name)) for name in self.without_gradient]
        inputs = [self.x, self.weight, self.bias, *[value for _, value in options]]
        if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in inputs):
            for name, value in options:
                if value is not None:
                    raise ValueError(
                        f"an input requires a gradient, but a call with {name} has none: "
                        "leave it out, or use torch.no_grad()"
                    )

    def terms(self) -> dict[str, object]:
        return {**super().terms(), "out_dtype": self.dtype}

    def row_shards(self, sizes: Sequence[int]) -> Parts:
        return Parts.adjacent([size * math.prod(self.x.shape[1:-1]) for size in sizes])

    def gemm(self, plan: Planner, out: Buffer) -> Gemm:
        """The operands as kernels take them, with a row of scales for each row of `x`."""
        x, weight, x_scales = plan.dense(self.x).as_matrix(), self.weight, self.x_scales
        if x_scales is not None:
            x_scales = plan.dense(
                x_scales.expand(*self.x.shape[:-1], x_scales.shape[-1])
            ).as_matrix()
        # PyTorch's GEMM reads a transposed weight as it lies, and a backward pass brings one.
        if weight.lazy or not weight.to_front(1).is_contiguous():
            weight = plan.dense(weight)
        scale, bias = (t if t is None else plan.dense(t) for t in (self.weight_scale, self.bias))
        gemm = Gemm(operand_of(x, x_scales), operand_of(weight, scale), bias)
        if any(map(out.overlaps, gemm.buffers())):
            raise ValueError("out shares memory with an input, which the GEMM still has to read")
        return gemm


def _check_scales(
    name: str, values: Buffer, scales: Buffer | None, shapes: list[tuple[int, ...]]
) -> None:
    if (values.dtype in FLOATS) != (scales is None):
        verb = "needs" if scales is None else "takes no"
        raise ValueError(f"a GEMM in {values.dtype} {verb} {name}")
    if scales is not None:
        check_tensor(name, scales, None, dtypes=[torch.float32])
        if scales.shape not in (shapes := list(dict.fromkeys([(1,), *shapes]))):
            allowed = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"{name} has shape {list(scales.shape)}, but must be {allowed}")
