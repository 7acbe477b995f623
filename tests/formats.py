"""Every quantisation format with every scale layout."""

import pytest
import torch

import symfuse
from tests.reference import Format
from tests.tensors import assert_same_bits

PER_TOKEN = Format("fp8_per_token")
STATIC = Format("fp8_static", scale=0.013)
PLAIN_FORMATS = [
    PER_TOKEN,
    Format("fp8_per_group"),
    STATIC,
    Format("int8_per_token"),
    Format("mxfp8"),
    Format("mxfp4"),
    Format("nvfp4"),
]
FORMATS = [
    *PLAIN_FORMATS,
    Format("fp8_per_token", dtype=torch.float8_e4m3fnuz),
    Format("fp8_per_group", layout="column_major"),
    Format("fp8_per_group", ue8m0=True),
    Format("fp8_per_group", layout="column_major", ue8m0=True),
    Format("mxfp8", layout="swizzled"),
    Format("mxfp4", layout="swizzled"),
    Format("nvfp4", scale=37.3, layout="swizzled"),
    Format("nvfp4", layout="swizzled_8x4"),
    Format("fp8_per_group", layout="column_major", ue8m0=True, group=32),
]


def as_quant(fmt, device):
    """What symfuse calls `fmt`, with the fp8 that the reference assumes. Skips if unsupported."""
    if fmt is None:
        return None
    options = fmt._asdict()
    if fmt.name.startswith("fp8"):
        options["dtype"] = fmt.dtype or torch.float8_e4m3fn
    quant = symfuse.Quant(**options)
    if not symfuse.is_supported(device, quant):
        pytest.skip(f"{device} lacks {fmt}")
    return quant


def assert_same_quantized(actual, expected):
    """Values and scales agree in their bits, and the scales in their layout too."""
    scales, expected_scales = actual[1], expected[1]
    assert_same_bits(scales, expected_scales)
    assert_same_bits(actual[0], expected[0])
    if scales.numel():
        for dim, size in enumerate(scales.shape):
            assert size == 1 or scales.stride(dim) == expected_scales.stride(dim), scales.stride()
