"""What a peer runs between its collectives: residual, RMSNorm and quantisation in one kernel.

It shares nothing with symfuse's kernels. It promises no exact bits, so it takes every short cut.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from symfuse.bench.case import Call
from symfuse.bench.formats import FORMATS, STATIC_SCALE
from symfuse.bench.fusions import EPS, Norm, Rowwise
from symfuse.bench.slots import Slot
from symfuse.bench.team import UnavailableError

_FORMATS = (None, "fp8_per_token", "fp8_per_group", "fp8_static", "int8_per_token")


@triton.jit
def norm_quant_kernel(  # type: ignore[no-untyped-def]
    x,
    residual,
    weight,
    residual_out,
    values,
    scales,
    values_stride,
    scales_stride,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    LARGEST: tl.constexpr,
    STATIC: tl.constexpr,
    EPS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    here = row * HIDDEN + columns
    y = tl.load(x + here, inside, other=0.0).to(tl.float32)
    if weight is not None:
        gain = tl.load(weight + columns, inside, other=0.0).to(tl.float32)
        y += tl.load(residual + here, inside, other=0.0).to(tl.float32)
        h = y.to(x.dtype.element_ty)
        tl.store(residual_out + here, h, inside)
        y = h.to(tl.float32)
        y = y * tl.rsqrt(tl.sum(y * y, 0) / HIDDEN + EPS) * gain
    if STATIC:
        y *= 1.0 / tl.load(scales)
    elif scales is not None:
        if GROUP == BLOCK:
            scale = tl.maximum(tl.max(tl.abs(y), 0), 1e-10) / LARGEST
            tl.store(scales + row * scales_stride, scale)
            y *= 1.0 / scale
        else:
            groups = tl.reshape(y, (BLOCK // GROUP, GROUP))
            steps = tl.maximum(tl.max(tl.abs(groups), 1), 1e-10) / LARGEST
            index = tl.arange(0, BLOCK // GROUP)
            tl.store(scales + row * scales_stride + index, steps, index * GROUP < HIDDEN)
            y = tl.reshape(groups * (1.0 / steps)[:, None], (BLOCK,))
        if values.dtype.element_ty == tl.int8:
            y = tl.floor(y + 0.5)
    tl.store(values + row * values_stride + columns, y.to(values.dtype.element_ty), inside)


def local_step(
    case: Rowwise, slot: Slot, x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor | None
) -> Call:
    """From the rows `x` to `values` and `scales`, which may have any row stride."""
    if case.quant not in _FORMATS:
        raise UnavailableError(f"its norm and quantisation kernel has no {case.quant}")
    tensors: dict[str, Any] = {
        "x": x,
        "residual": slot.get("residual"),
        "weight": case.weight if isinstance(case, Norm) else None,
        "residual_out": slot.get("residual_out"),
        "values": values,
        "scales": case.static_scale if case.quant == "fp8_static" else scales,
    }
    constants = kernel_constants(case.hidden, case.quant, values.dtype)
    if not x.is_cuda:
        return functools.partial(in_pytorch, **tensors, **constants)
    return functools.partial(
        norm_quant_kernel[(len(x),)],
        **tensors,
        values_stride=values.stride(0),
        scales_stride=0 if scales is None else scales.stride(0),
        **constants,
        num_warps=max(1, min(16, constants["BLOCK"] // 512)),
    )


def kernel_constants(hidden: int, quant: str | None, dtype: torch.dtype) -> dict[str, Any]:
    block = triton.next_power_of_2(hidden)
    return {
        "HIDDEN": hidden,
        "BLOCK": block,
        "GROUP": min(block, (quant and FORMATS[quant].group) or block),
        "LARGEST": 127.0 if dtype == torch.int8 else torch.finfo(dtype).max,
        "STATIC": quant == "fp8_static",
        "EPS": EPS,
    }


def in_pytorch(
    x: torch.Tensor,
    residual: Any,
    weight: torch.Tensor | None,
    residual_out: Any,
    values: torch.Tensor,
    scales: torch.Tensor | None,
    **constants: Any,
) -> None:
    """The same on the CPU, where PyTorch is far faster than Triton's interpreter."""
    hidden, group, largest = constants["HIDDEN"], constants["GROUP"], constants["LARGEST"]
    if weight is None:
        y = x.float()
    else:
        h = torch.add(x, residual, out=residual_out)
        y = torch.nn.functional.rms_norm(h.float(), (hidden,), weight.float(), EPS)
    if constants["STATIC"]:
        y = (y / STATIC_SCALE).clamp_(-largest, largest)
    elif scales is not None:
        groups = torch.nn.functional.pad(y, (0, -hidden % group)).unflatten(1, (-1, group))
        scales.copy_(groups.abs().amax(2).clamp_(min=1e-10) / largest)
        y = (groups / scales[..., None]).flatten(1)[:, :hidden]
    values.copy_(y.round() if values.dtype == torch.int8 else y)
