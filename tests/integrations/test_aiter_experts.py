"""The AITER adapter's shared experts, which need no other rank."""

import pytest
import torch

import symfuse
from symfuse.integrations.aiter import (
    ActivationType,
    QuantType,
    fused_moe_dp_share_expert,
    get_dp_shared_expert_token_range,
)
from tests.experts import normal, random_model

pytestmark = pytest.mark.tooling

SIZES = {"hidden": 64, "inner": 32}


def test_a_keyword_states_the_layout_that_a_parameter_has_lost(device):
    x, w1, w2 = (normal(shape).to(device) for shape in [(2, 32), (1, 32, 32), (1, 32, 16)])
    wrapped = [torch.nn.Parameter(shuffled(weight), False) for weight in (w1, w2)]
    assert not hasattr(wrapped[0], "is_shuffled")
    result = fused_moe_dp_share_expert(x, *wrapped, is_shuffled=True)
    assert torch.equal(result, fused_moe_dp_share_expert(x, w1, w2))


def shuffled(weight):
    rows, width = weight.shape[1:]
    n, k, run = torch.arange(rows)[:, None], torch.arange(width), 16 // weight.itemsize
    places = n // 16 * 16 * width + k // run * 16 * run + n % 16 * run + k % run
    result = weight.flatten(1)[:, places.flatten().argsort()].view(weight.shape)
    result.is_shuffled = True
    return result


def arguments_of(model, device):
    tensors = {"w1": model.w1.values, "w1_scale": model.w1.scales, "a1_scale": model.w1.smooth}
    tensors |= {"w2": model.w2.values, "w2_scale": model.w2.scales, "a2_scale": model.w2.smooth}
    return {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}


@pytest.mark.parametrize(
    ("quant_type", "weights", "options"),
    [
        (QuantType.No, None, {"activation": "gelu", "gated": False}),
        (QuantType.per_Tensor, "fp8_per_tensor", {}),
        (QuantType.per_Token, "int8_per_channel", {"smooth": True}),
        (QuantType.per_128x128, "fp8_per_block", {}),
        (QuantType.per_1x32, "mxfp4", {}),
    ],
)
def test_a_rank_computes_its_own_rows(device, quant_type, weights, options):
    model, x = random_model(device, weights, **SIZES, **options), normal((5, 64))
    arguments = arguments_of(model, device)
    if quant_type in (QuantType.No, QuantType.per_Token):
        arguments |= {name: shuffled(arguments[name]) for name in ("w1", "w2")}
    activation = ActivationType[options.get("activation", "silu").title()]
    out = fused_moe_dp_share_expert(
        x.to(device),
        **arguments,
        activation=activation,
        quant_type=quant_type,
        dp_size=2,
        dp_rank=1,
    )
    assert get_dp_shared_expert_token_range(5, 2, 1) == (3, 5) and not out[:3].any()
    model.assert_close(out[3:], model.exact(x[3:]).sum(0))


def test_quantised_tokens_keep_their_scales_and_add_into_the_buffer(device):
    model = random_model(device, "int8_per_channel", **SIZES)
    x = normal((4, 64)) * torch.tensor([[1], [9], [3], [0.5]], dtype=torch.bfloat16)
    values, scales = symfuse.quantize(x.to(device), "int8_per_token")
    arguments = arguments_of(model, device) | {"quant_type": QuantType.per_Token, "dp_size": 2}
    routed = normal((64, 4), seed=1).T
    buffer = routed.to(device, copy=True)
    out = fused_moe_dp_share_expert(values, **arguments, a1_scale=scales, dp_rank=1, moe_buf=buffer)
    assert out is buffer and torch.equal(out[:2].cpu(), routed[:2])
    model.assert_close(out[2:], model.exact(x[2:]).sum(0) + routed[2:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expert_mask": torch.ones(2)}, "expert_mask is not supported"),
        ({"num_local_tokens": torch.ones(1)}, "num_local_tokens is not supported"),
        ({"a1_scale": torch.ones(1)}, "no static scale"),
        ({"quant_type": QuantType.per_Token}, "w1 must be"),
        ({"quant_type": 9}, "not a valid QuantType"),
        ({"dtype": torch.float16}, "the activations are"),
        ({"moe_buf": torch.zeros(1, 64)}, "activations are|moe_buf"),
        ({"dp_rank": 1}, "rank < world_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused(device, change, message):
    arguments = arguments_of(random_model(device, **SIZES), device) | change
    with pytest.raises((TypeError, ValueError), match=message):
        fused_moe_dp_share_expert(normal((2, 64)).to(device), **arguments)
