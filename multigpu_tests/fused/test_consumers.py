"""Quantised results go straight into PyTorch's GEMMs."""

import pytest
import torch

import symfuse
from multigpu_tests.calls import HIDDEN
from multigpu_tests.helpers import mine, per_rank, place
from tests import reference
from tests.formats import PER_TOKEN, STATIC, as_quant
from tests.reference import Format
from tests.tensors import assert_same_bits, random

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]

ROWS, FEATURES = 128, 256
PER_GROUP = Format("fp8_per_group", layout="column_major")


def normed(ctx, fmt, hidden):
    """The fused norm's values and scales, and the reference's."""
    xs, weight = per_rank(ctx, (ROWS, hidden)), random((hidden,), seed=98)
    result = symfuse.reduce_scatter_rmsnorm(
        mine(ctx, xs), place(ctx, weight), ctx, quant=as_quant(fmt, ctx.device), gather=True
    )
    y, _ = reference.rmsnorm(reference.reduce(xs), weight)
    return (result.values, result.scales), reference.quantize(y, fmt)


@pytest.mark.parametrize("fmt", [PER_TOKEN, STATIC, PER_GROUP], ids=str)
def test_fp8_feeds_scaled_mm(ctx, fmt):
    hidden = 1024 if fmt == PER_GROUP else HIDDEN
    if fmt == PER_GROUP:
        toolkit = tuple(map(int, (torch.version.cuda or "0").split(".")))
        if torch.cuda.get_device_capability() != (9, 0) or toolkit < (12, 9):
            pytest.skip("PyTorch's 1x128 scaling needs sm_90 and CUDA 12.9")
    (values, scales), expected = normed(ctx, fmt, hidden)
    weight = reference.quantize(random((FEATURES, hidden), seed=97), fmt)
    weight_values, weight_scales = (part.to(ctx.device) for part in weight)
    product = torch._scaled_mm(
        values, weight_values.t(), scales, weight_scales.t(), out_dtype=torch.bfloat16
    )
    left, right = (reference.dequantize(*parts, fmt).double() for parts in (expected, weight))
    exact = left @ right.T
    # The result is rounded to bf16, and fp8 tensor cores keep fewer bits than fp32 as they add.
    bound = 2**-8 * exact.abs() + 2**-9 * (left.abs() @ right.abs().T)
    assert ((product.cpu().double() - exact).abs() <= bound).all()


def test_int8_feeds_int_mm(ctx):
    (values, scales), expected = normed(ctx, Format("int8_per_token"), HIDDEN)
    weight = random((FEATURES, HIDDEN), torch.int8)
    product = torch._int_mm(values, place(ctx, weight).t())
    exact = (expected[0].double() @ weight.double().T).int()
    assert_same_bits(product, exact)
    assert_same_bits(product.float() * scales, exact.float() * expected[1])
