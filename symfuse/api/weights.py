"""Quantising plain expert weights."""

import torch
import torch.nn.functional as F

from symfuse.api.quant import quantize
from symfuse.fused.gemm import BLOCK
from symfuse.fused.quant.formats import Element, Quant, format_of
from symfuse.fused.rows import FLOATS
from symfuse.runtime.arch import arch_of
from symfuse.runtime.calls import check_tensor

WEIGHT_FORMATS = (
    "fp8_per_tensor",
    "fp8_per_channel",
    "fp8_per_block",
    "int8_per_tensor",
    "int8_per_channel",
    "mxfp4",
)


def quantize_experts(weight: torch.Tensor, quant: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise the plain weights of a stack of experts, for `Experts`.

    Args:
        weight: `[E, N, K]` in bf16, fp16 or fp32.
        quant: `"fp8_per_tensor"`, `"fp8_per_channel"`, `"fp8_per_block"`, `"int8_per_tensor"`,
            `"int8_per_channel"` or `"mxfp4"`. `Experts` describes these formats.

    Returns:
        `(values, scales)`, to be passed as `w1` and `w1_scale`, or as `w2` and `w2_scale`.

    Raises:
        UnsupportedDeviceError: The format is fp8, and the weight is on a GPU that has none.
    """
    check_tensor("weight", weight, None, dtypes=FLOATS)
    if weight.dim() != 3 or not weight.numel():
        raise ValueError(f"weight must be [E, N, K] and not empty, got shape {list(weight.shape)}")
    if quant not in WEIGHT_FORMATS:
        raise ValueError(f"unknown weight format {quant!r}: use one of {', '.join(WEIGHT_FORMATS)}")
    if quant == "mxfp4":
        return quantize(weight.detach(), quant)

    kind, _, scope = quant.split("_")
    element = format_of(Quant(f"{kind}_per_token"), arch_of(weight.device)).element
    count, rows, width = weight.shape
    block = {"tensor": (rows, width), "channel": (1, width), "block": (BLOCK, BLOCK)}[scope]
    values = torch.empty(weight.shape, dtype=element.dtype, device=weight.device)
    # An expert at a time, since all of them may not fit in fp32.
    scales = torch.stack(
        [_quantize_blocks(weight[e].detach(), values[e], block, element) for e in range(count)]
    )
    return values, scales.view(count) if scope == "tensor" else scales


def _quantize_blocks(
    matrix: torch.Tensor, values: torch.Tensor, block: tuple[int, int], element: Element
) -> torch.Tensor:
    (rows, width), (height, length) = matrix.shape, block
    padded = F.pad(matrix.float(), (0, -width % length, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, length)).unflatten(0, (-1, height))
    # The floor only keeps zeros finite. That of activations would cost small weights their range.
    scales = (blocks.abs().amax((1, 3), keepdim=True) / element.largest).clamp(min=2.0**-96)
    scaled = (blocks / scales).clamp(-element.largest, element.largest).reshape(padded.shape)
    values.copy_((scaled if element.mantissa else scaled.round())[:rows, :width])
    return scales[:, 0, :, 0]
