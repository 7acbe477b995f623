"""The quantisation reference itself, against PyTorch's casts and cases worked out on paper."""

import pytest
import torch

from tests import reference
from tests.reference import Format
from tests.tensors import assert_same_bits, bits, random


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_fp8_rounding_is_pytorchs(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    x = x[x.isfinite()].float()
    values, _ = reference.quantize(x, Format("fp8_static", 1.0, dtype=dtype))
    top = torch.finfo(dtype).max
    assert_same_bits(values, x.clamp(-top, top).to(dtype))


def test_fp4_rounds_ties_to_even_and_packs_the_first_value_low():
    x = torch.tensor([[12, -1, 0.5, 1.5, 5, 7, 10, -0.0]])
    values, scales = reference.quantize(x, Format("mxfp4"))
    assert bits(scales).tolist() == [[128]]
    assert values.tolist() == [[0x97, 0x20, 0x64, 0x86]]


def test_ue8m0_rounds_up_and_packs_the_first_group_low():
    x = 448 * torch.tensor([1, 1.01, 0.25, 4, 8]).repeat_interleave(128)[None]
    _, scales = reference.quantize(x, Format("fp8_per_group", ue8m0=True))
    assert scales.tolist() == [[0x817D807F - 2**32, 0x82]]


def test_swizzling_is_a_permutation_of_128_by_4_tiles():
    x = random((256, 8 * 32))
    linear = bits(reference.quantize(x, Format("mxfp8"))[1])
    swizzled = bits(reference.quantize(x, Format("mxfp8", layout="swizzled"))[1])
    assert torch.equal(swizzled.flatten(), linear.view(2, 4, 32, 2, 4).transpose(1, 3).flatten())
