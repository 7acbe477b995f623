"""The whole layer, against float64 and against Transformers."""

import pytest
import torch

import symfuse
from multigpu_tests.fused.test_dispatch import Traffic
from multigpu_tests.helpers import delay, on
from multigpu_tests.runtime.test_faults import assert_faults, assert_poisoned
from tests import reference
from tests.experts import random_model
from tests.formats import as_quant
from tests.reference import Format, routing
from tests.reference.experts import Weights, each_expert
from tests.tensors import assert_same_bits

HIDDEN, INNER = 72, 40


class Layer:
    """Random routed and shared experts, and this rank's share of them."""

    def __init__(self, traffic, shared_count):
        self.traffic, self.ctx, self.dtype = traffic, traffic.ctx, traffic.dtype
        self.routed, self.shared = self._draw(traffic.num_experts, 1), self._draw(shared_count, 2)
        self.own = self._place(w[list(traffic.own_experts)] for w in self.routed)
        self.replicated = self._place(self.shared) if shared_count else None

    def _draw(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = (count, 2 * INNER, HIDDEN), (count, HIDDEN, INNER)
        return [(torch.randn(s, generator=generator) / s[2] ** 0.5).to(self.dtype) for s in shapes]

    def _place(self, weights):
        return symfuse.Experts(*(weight.to(self.ctx.device) for weight in weights))

    def __call__(self, inputs=None, **options):
        options = {"max_tokens": self.traffic.max_tokens, "shared": self.replicated} | options
        return symfuse.moe(*(inputs or self.traffic.inputs()), self.own, self.ctx, **options)

    def check(self, result, scale=1.0, fmt=None):
        traffic, rank = self.traffic, self.ctx.rank
        x = sent = traffic.x[rank]
        if fmt:
            sent = reference.dequantize(*reference.quantize(x, fmt), fmt)
        routed = each_expert(sent, *map(Weights, self.routed), "silu", self.dtype)
        shared = each_expert(x, *map(Weights, self.shared), "silu", self.dtype).sum(0)
        choices = traffic.ids[rank], traffic.weights[rank]
        exact = scale * routing.mixture(routed, *choices) + shared
        # Three roundings of half an eps follow the GEMMs, each of at most the terms' size.
        size = scale * routing.mixture(routed.abs(), *choices) + shared.abs()
        allowed = 2 * torch.finfo(self.dtype).eps * size.amax(1, keepdim=True)
        assert (result.shape, result.dtype) == (x.shape, x.dtype)
        assert ((result.cpu().double() - exact).abs() <= allowed).all()


@pytest.mark.parametrize(
    ("tokens", "shared_count", "dtype", "fmt"),
    [
        on(1, (3,), 0, torch.float16, None),
        on(1, (2,), 1, torch.bfloat16, Format("fp8_per_group")),
        on(2, (5, 2), 2, torch.bfloat16, Format("fp8_per_token")),
        on(4, (0, 5, 0, 1), 1, torch.bfloat16, None),
    ],
)
def test_against_float64(ctx, tokens, shared_count, dtype, fmt):
    layer = Layer(Traffic(ctx, tokens, per_rank=2, dtype=dtype), shared_count)
    layer.check(layer(routed_scale=2.5, quant=as_quant(fmt, ctx.device)), 2.5, fmt)


@pytest.mark.ranks(4)
def test_the_shared_expert_counts_once_and_unscaled(ctx):
    layer = Layer(Traffic(ctx, (1, 1, 1, 1), per_rank=1, max_tokens=1), 1)
    layer.traffic.weights = [torch.zeros(1, 3)] * 4
    layer.check(layer(routed_scale=2.5), scale=0.0)


@pytest.mark.ranks(1, 2)
def test_a_stray_id_fails_every_rank(new_context):
    ctx, results = new_context(), []
    layer = Layer(Traffic(ctx, (2,) * ctx.world_size, per_rank=2 // ctx.world_size), 0)
    layer.traffic.ids[0][1, 0] = 2
    message = assert_faults(layer.ctx, symfuse.SymfuseError, lambda: results.append(layer()))
    assert "the id 2," in message
    assert "moe(" in message and "num_experts=2" in message
    assert_poisoned(results)  # On a GPU the call returns before its kernels fail.


@pytest.mark.ranks(2)
@pytest.mark.parametrize("smooth", [False, True])
def test_tokens_that_land_once_meet_quantised_experts(ctx, smooth):
    """With all choices on one rank, it has the bits of that rank's experts alone."""
    experts = random_model(
        ctx.device, "int8_per_channel", hidden=72, inner=8, smooth=smooth
    ).experts
    traffic = Traffic(ctx, (3, 1), per_rank=2)
    traffic.ids = [ids.masked_fill(ids < 2, -1) for ids in traffic.ids]
    result = symfuse.moe(*traffic.inputs(), experts, ctx, max_tokens=5)
    assert result.any()
    assert_same_bits(result, symfuse.routed_experts(*traffic.inputs(), experts, first_expert=2))


@pytest.mark.ranks(1)
def test_bad_arguments(ctx):
    layer = Layer(Traffic(ctx, (2,)), 1)
    x, ids, weights = layer.traffic.inputs()
    with pytest.raises(ValueError, match="experts takes rows of 72"):
        layer([x[:, :64], ids, weights])
    with pytest.raises(TypeError, match="shared must be"):
        layer(shared=x)
    with pytest.raises(ValueError, match="max_tokens is 1"):
        layer(max_tokens=1)
    with pytest.raises(ValueError, match="routed_scale must be finite"):
        layer(routed_scale=float("nan"))
    with pytest.raises(TypeError, match=r"DeepseekV3MoE.*got Linear"):
        symfuse.MoE.from_transformers(torch.nn.Linear(1, 1), ctx, max_tokens=1)


@pytest.mark.gpu
@pytest.mark.ranks(1, 2, 8)
def test_a_graph_replays_with_new_routing(ctx):
    layer, graph = Layer(Traffic(ctx, (5,) * ctx.world_size), 1), torch.cuda.CUDAGraph()
    inputs = layer.traffic.inputs()
    layer.check(layer(inputs))
    with torch.cuda.graph(graph):
        result = layer(inputs)
    for seed in range(1, 10):
        layer.traffic = Traffic(ctx, layer.traffic.tokens, seed=seed)
        for captured, new in zip(inputs, layer.traffic.inputs(), strict=True):
            captured.copy_(new)
        delay(ctx, seed % ctx.world_size == ctx.rank)
        graph.replay()
        layer.check(result)
        assert_same_bits(layer(), result)


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
def test_layers_back_to_back_with_busy_shared_experts_and_late_ranks(ctx):
    tokens = (64, 3, 0, 50)[: ctx.world_size]
    layers = [Layer(Traffic(ctx, tokens, max_tokens=64, seed=seed), 512) for seed in range(3)]
    inputs, results = [layer.traffic.inputs() for layer in layers], []
    delay(ctx, 100)  # The host is slower than these kernels. Let a queue build up.
    for step in range(60):
        delay(ctx, 0.2 * (step % 5 == ctx.rank))
        results.append(layers[step % 3](inputs[step % 3]))
    for layer, result in zip(layers, results, strict=False):
        layer.check(result)
    for step, result in enumerate(results):
        assert_same_bits(result, results[step % 3])


def transformers_block(model, name, **options):
    """An MoE block of 8 experts with random weights, the same on all ranks."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        model, hidden_size=64, num_attention_heads=4, num_experts_per_tok=3, **options
    )
    block = getattr(pytest.importorskip(f"transformers.models.{model}.modeling_{model}"), name)
    block, generator = block(config).eval(), torch.Generator().manual_seed(0)
    for tensor in block.state_dict().values():
        tensor.normal_(std=0.15, generator=generator)
    return block


DEEPSEEK = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 24}
DEEPSEEK |= {"n_shared_experts": 2, "routed_scaling_factor": 2.5}
PLAIN = {"num_local_experts": 8, "intermediate_size": 24}
QWEN = {"num_experts": 8, "moe_intermediate_size": 24}


@pytest.mark.tooling
@pytest.mark.parametrize(
    ("model", "name", "options"),
    [
        on(2, "deepseek_v3", "DeepseekV3MoE", DEEPSEEK),
        on(1, "granitemoe", "GraniteMoeMoE", PLAIN),
        on(1, "mixtral", "MixtralSparseMoeBlock", PLAIN | {"hidden_act": "gelu"}),
        on(1, "qwen3_moe", "Qwen3MoeSparseMoeBlock", QWEN),
    ],
)
def test_against_transformers(ctx, model, name, options):
    block = transformers_block(model, name, **options)
    layer = symfuse.MoE.from_transformers(block, ctx, max_tokens=4)
    x = torch.randn(2, 2, 64, generator=torch.Generator().manual_seed(ctx.rank))
    torch.testing.assert_close(layer(x.to(ctx.device)).cpu(), block(x))
    if model == "deepseek_v3":
        x = x[:, : ctx.rank]
        assert layer(x.to(ctx.device)).shape == x.shape


@pytest.mark.tooling
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("weights", "quant", "error"),
    # Four operands, each off by under 1% of its own size in int8, and by under 3% in e4m3.
    [("int8_per_channel", None, 0.03), ("fp8_per_block", "fp8_per_group", 0.12)],
)
def test_a_block_with_quantised_weights(ctx, weights, quant, error):
    block = transformers_block("deepseek_v3", "DeepseekV3MoE", **DEEPSEEK)
    layer = symfuse.MoE.from_transformers(
        block, ctx, max_tokens=2, quant=quant, weight_quant=weights
    )
    x = torch.randn(1, 2, 64, generator=torch.Generator().manual_seed(0))
    assert layer.experts.dtype == layer.shared.dtype
    assert layer.experts.dtype.itemsize == 1
    assert torch.dist(layer(x.to(ctx.device)).cpu(), block(x)) < error * block(x).norm()
