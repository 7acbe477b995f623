"""Experts' weights in any format: the tensors that hold them, and the values that they mean."""

import torch

import symfuse
from symfuse.bench.formats import decode
from symfuse.bench.slots import Slot, Spec
from symfuse.runtime.sizes import ceil_div


def specs(name: str, plain: Spec, quant: str | None, device: torch.device) -> dict[str, Spec]:
    if quant is None:
        return {name: plain}
    count, rows, width = plain.shape
    sample = torch.ones(1, 1, width, dtype=plain.dtype, device=device)
    values, scales = symfuse.quantize_experts(sample, quant)
    scale_rows = ceil_div(rows, 128) if quant == "fp8_per_block" else rows
    scale_shape = (count, scale_rows, scales.shape[2]) if scales.dim() > 1 else (count,)
    return {
        name: Spec((count, rows, values.shape[2]), values.dtype),
        f"{name}_scale": Spec(scale_shape, scales.dtype),
    }


def encoded(name: str, plain: torch.Tensor, quant: str | None) -> Slot:
    if quant is None:
        return {name: plain}
    values, scales = symfuse.quantize_experts(plain, quant)
    return {name: values, f"{name}_scale": scales}


def exact(tensors: Slot, name: str, expert: int, quant: str | None) -> torch.Tensor:
    """One expert's matrix, in fp32."""
    values = tensors[name][expert]
    if quant is None:
        return values.float()
    scales = tensors[f"{name}_scale"][expert]
    if quant == "mxfp4":
        return decode(values, scales, quant)
    if quant == "fp8_per_block":
        return decode(values, scales.repeat_interleave(128, 0)[: len(values)], "fp8_per_group")
    return values.float() * scales


def tolerance(quant: str | None) -> float:
    """Of a row's largest value. Contenders round at different places, some of them to 8 bits."""
    return 2**-5 if quant in (None, "mxfp4") else 2**-3
