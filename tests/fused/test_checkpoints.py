"""Experts as models and their checkpoints have them: activations, biases, parts and formats."""

import math
import warnings
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import symfuse
from symfuse import Activation, Experts
from symfuse.api.op_arguments import CODECS
from tests.experts import normal, random_model, run_shared, uneven
from tests.reference import quant
from tests.tensors import assert_same_bits, junk

BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
slow = pytest.mark.slow


def total(x, experts):
    out = junk(x.shape, x.dtype, experts.device)
    run_shared(x.to(experts.device), experts, out, accumulate=False)
    return out.cpu()


def clamped(g, u, limit, alpha=1.0, beta=0.0):
    g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return g * (alpha * g).sigmoid() * (u + beta)


FORMULAS = {
    "deepseek-v4": (Activation(limit=10), lambda g, u: clamped(g, u, 10)),
    "gpt-oss": (
        SimpleNamespace(limit=7, alpha=1.702, beta=1),
        lambda g, u: clamped(g, u, 7, 1.702, 1),
    ),
    "step-3": (
        Activation(limit=2, limit_after=True),
        lambda g, u: (g * g.sigmoid()).clamp(max=2) * u.clamp(-2, 2),
    ),
    "situ": (
        Activation(gate_cap=4, up_cap=25),
        lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    ),
    "relu2": ("relu2", lambda g, u: g.relu() ** 2 * u),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_activations_from_near_zero_to_past_their_limits(device, name):
    activation, formula = FORMULAS[name]
    sizes = torch.logspace(-4, 2, 24)
    x = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).view(-1, 32, 2).mT.flatten(1)
    x[0, 0] = math.nan
    picks = torch.eye(64, device=device)[None]  # The gate is a row's first half, and up its second.
    result = total(x, Experts(picks, picks[..., :32].clone(), activation=activation))[:, :32]
    assert result[0].isnan().all()
    expected = formula(*x.double().chunk(2, 1))
    torch.testing.assert_close(result[1:].double(), expected[1:], rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "count"), [(None, 1), ("mxfp4", 3), pytest.param("fp8_per_channel", 2, marks=slow)]
)
def test_each_expert_adds_its_own_biases(device, weights, count):
    model = random_model(device, weights, count=count, hidden=96, inner=64, bias=True)
    x = normal((40, 96))
    model.assert_close(total(x, model.experts), model.exact(x).sum(0))
    ids = torch.arange(count, device=device).repeat(3, 1)
    y, _ = symfuse.routed_experts(x[:3].to(device), ids, ids.float(), model.experts, finalize=False)
    model.assert_close(y.view(count, 3, 96), model.exact(x[:3]))


def test_gate_and_up_scaled_apart(device):
    like = {"device": device}
    gate, down = torch.ones(1, 80, 128, **like).to(FP8), torch.ones(1, 128, 80, **like).to(FP8)
    one, x = torch.ones(1, 1, 1, **like), torch.ones(1, 128, dtype=BF16)
    apart = Experts.from_parts(gate, gate, down, gate_scale=one, up_scale=3 * one, down_scale=one)
    assert total(x, apart).tolist() == [[3932160] * 128]
    codec = CODECS[Experts]  # As a compiled graph passes them.
    assert codec.decode(*codec.encode(apart))._up.weights.storage == apart._up.weights.storage
    with pytest.warns(UserWarning, match="from_parts") as caught:
        joint = Experts(
            *(torch.cat([gate, gate], 1), down),
            w1_scale=torch.cat([one, 3 * one], 1),
            w2_scale=one,
        )
    assert caught[0].filename == __file__
    assert total(x, joint).tolist() == [[2326528] * 128]


def packed(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def shipped(kind, rows, width, seed):
    """A projection's tensors by their suffix in a checkpoint, and the weight that they mean."""
    weight = uneven((1, rows, width), FP32, seed) * (1 + seed % 3)
    if kind.startswith("fp8"):
        values, scales = (t[0] for t in symfuse.quantize_experts(weight, kind))
        spread = (
            scales.repeat_interleave(128, 0).repeat_interleave(128, 1) if scales.dim() else None
        )
        steps = scales if spread is None else spread[:rows, :width]
        return {"": values, "_scale": scales}, values.double() * steps
    if kind.startswith("int4"):
        group, generator = int(kind[5:]), torch.Generator().manual_seed(seed)
        codes = torch.randint(16, (rows, width), generator=generator)
        scales = (weight[0, :, ::group].abs() / 4 + 1e-3).to(BF16)
        exact = ((codes - 8) * scales.float().repeat_interleave(group, 1)).to(BF16).double()
        return {"": packed(codes).view(torch.int32), "_scale": scales}, exact
    g = 448 * 6 / weight.abs().max()
    form = quant.Format(kind, scale=g.item()) if kind == "nvfp4" else quant.Format(kind)
    values, scales = quant.quantize(weight[0], form)
    tensors = {"": values, "_scale": scales} | ({"_global_scale": g} if kind == "nvfp4" else {})
    return tensors, quant.dequantize(values, scales, form).double()


@pytest.mark.parametrize(
    ("kind", "inner"),
    [
        ("fp8_per_block", 160),
        pytest.param("fp8_per_block", 80, marks=slow),
        pytest.param("fp8_per_tensor", 80, marks=slow),
        pytest.param("mxfp4", 96, marks=slow),
        ("nvfp4", 80),
        ("int4_32", 96),
        pytest.param("int4_128", 128, marks=slow),
    ],
)
def test_a_rank_loads_its_own_experts_from_safetensors(device, tmp_path, kind, inner):
    shapes, saved, exact = {"gate": (inner, 256), "up": (inner, 256), "down": (256, inner)}, {}, {}
    for expert in range(4):
        for place, (part, shape) in enumerate(shapes.items()):
            tensors, exact[expert, part] = shipped(kind, *shape, seed=4 * expert + place)
            saved |= {f"{expert}.{part}{suffix}": t.contiguous() for suffix, t in tensors.items()}
    save_file(saved, tmp_path / "model.safetensors")

    own, names = (2, 3), [name[2:] for name in saved if name.startswith("0.")]
    with safe_open(tmp_path / "model.safetensors", "pt") as file, warnings.catch_warnings():
        warnings.simplefilter("error")
        parts = {name: [file.get_tensor(f"{expert}.{name}") for expert in own] for name in names}
        experts = Experts.from_parts(**parts, device=device)
    held = experts._up.weights.data.nbytes + experts._down.weights.data.nbytes
    assert held == sum(t.nbytes for part in shapes for t in parts[part])

    x, expected = normal((5, 256)), 0
    for expert in own:
        g, u = (x.double() @ exact[expert, part].T for part in ("gate", "up"))
        expected += (g * g.sigmoid() * u) @ exact[expert, "down"].T
    # Three inputs are rounded to e4m3 or to bf16, and the result to bf16.
    limit = 2**-4 if kind.startswith("fp8") else 2**-7
    assert ((total(x, experts) - expected).norm(dim=1) <= limit * expected.norm(dim=1)).all()


def test_weights_that_are_not_contiguous_follow_their_updates(device):
    w1, w2 = (uneven(shape, FP32).to(device) for shape in [(1, 32, 48), (1, 32, 24)])
    with pytest.warns(UserWarning, match="w1 .* each call copies it"):
        experts = Experts(w1.mT, w2)
    x = normal((2, 32), FP32)
    before = total(x, experts)
    w1.data *= 2
    assert_same_bits(total(x, experts), total(x, Experts(w1.mT.contiguous(), w2)))
    assert not torch.equal(total(x, experts), before)


GATE, DOWN, BYTES = torch.ones(2, 32, 64), torch.ones(2, 64, 32), torch.ones(2, 64, 32).byte()
NVFP4 = {"w1_scale": torch.ones(2, 64, 4).to(FP8), "w2_scale": torch.ones(2, 64, 4).to(FP8)}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Activation(limit=0), ValueError, "limit must be finite and positive"),
        (lambda: Activation(beta="1"), TypeError, "beta must be a number"),
        (lambda: Activation("gelu", alpha=2), ValueError, "alpha is for silu"),
        (lambda: Experts(GATE, DOWN, activation=Activation(limit=7)), ValueError, "needs a gate"),
        (lambda: Experts(GATE, DOWN, w2_bias=GATE[..., 0]), ValueError, "w2_bias has shape"),
        (lambda: Experts(BYTES, BYTES, **NVFP4), ValueError, "needs w1_global_scale"),
        (lambda: Experts(GATE, DOWN, w1_global_scale=torch.ones(2)), ValueError, "not nvfp4"),
        (lambda: Experts.from_parts(GATE, GATE[:1], DOWN), ValueError, "but up has 1"),
        (lambda: Experts.from_parts(GATE, [GATE[0], DOWN[0]], DOWN), ValueError, r"up\[1\]"),
        (lambda: Experts.from_parts([], GATE, DOWN), ValueError, "gate has no experts"),
        (lambda: Experts.from_parts(GATE, 1, DOWN), TypeError, "up must be a stack or a list"),
        (lambda: Experts.from_parts(GATE, GATE, DOWN, up_bias=GATE), ValueError, "gate_bias must"),
        (lambda: Experts.from_parts(*[GATE[:, :16]] * 2, DOWN), ValueError, "I is 32"),
    ],
    ids=range(13),
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
