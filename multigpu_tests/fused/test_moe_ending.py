"""Tensor-parallel MoE: the fused ending, bit for bit, and the whole layer."""

import re

import pytest
import torch

import symfuse
from multigpu_tests.helpers import delay, mine, on
from multigpu_tests.nodes import spanning
from multigpu_tests.runtime.test_faults import assert_faults, assert_poisoned
from tests.experts import normal
from tests.reference import routing
from tests.reference.experts import Weights, each_expert
from tests.samples import tensors_of
from tests.tensors import assert_same_bits


class Ending:
    """This rank's rows, of which each rank has another number, and its choices among them."""

    def __init__(self, ctx, tokens, hidden=72, top_k=3, dtype=torch.bfloat16, seed=0):
        seed, height, self.ctx = 100 * seed + ctx.rank, 5 + ctx.rank, ctx
        dice, shape = torch.Generator().manual_seed(seed), (tokens, top_k)
        rows = torch.randint(-1, height, shape, generator=dice, dtype=torch.int32)
        y, weights = normal((height, hidden), dtype, seed), torch.rand(shape, generator=dice)
        shared = normal((tokens, hidden), dtype, seed + 50)
        self.inputs = [it.to(ctx.device) for it in (y, rows, weights)]
        self.shared = shared.to(ctx.device) if ctx.rank != 1 else None
        self.weight = normal(hidden, dtype).to(ctx.device)
        self.residual = normal((tokens, hidden), dtype, 7).to(ctx.device)

    def __call__(self, **options):
        options = {"shared_output": self.shared, "residual": self.residual} | options
        return symfuse.moe_all_reduce_rmsnorm(
            *self.inputs, self.weight, self.ctx, routed_scale=2.5, **options
        )

    def unfused(self, **options):
        shared = None if self.shared is None else self.shared.cpu()
        term = routing.weighted_sum(*(it.cpu() for it in self.inputs), 2.5, shared)
        return symfuse.all_reduce_rmsnorm(
            term.to(self.ctx.device), self.weight, self.ctx, residual=self.residual, **options
        )


def assert_same_results(actual, expected):
    for pair in zip(tensors_of(actual), tensors_of(expected), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize(
    ("tokens", "algorithm", "sizes", "options"),
    [
        on(1, 0, None, {}, {}),
        on(2, 1, "packets", {"hidden": 1100, "top_k": 9}, {"quant": "fp8_per_token"}),
        on(2, 5, "packets", {"dtype": torch.float32, "hidden": 37}, {}),
        on(2, 3, "streamed", {"hidden": 8200, "top_k": 1}, {"weight_offset": 1.0}),
        on(3, 2, "relayed", {"dtype": torch.float16}, {"quant": "mxfp8", "keep_normed": True}),
        on(3, 1, "packets", {}, {}),
        on(2, 3, "one_shot", {}, {}),
        on(2, 2, "relayed", {"hidden": 1100}, {"quant": "fp8_per_token"}),
        on(4, 1, "relayed", {"dtype": torch.float32, "hidden": 601}, {}),
    ],
)
def test_it_has_the_bits_of_its_steps(ctx, tokens, algorithm, sizes, options):
    ending = Ending(ctx, tokens, **sizes)
    assert_same_results(ending(algorithm=algorithm, **options), ending.unfused(**options))


@pytest.mark.gpu
@pytest.mark.ranks(2, 4, 8)
@pytest.mark.parametrize("tokens", [1, 2, 8, 32, 128, 1000])
@pytest.mark.parametrize("hidden", [2880, 7168])
def test_a_graph_replays_at_a_models_sizes(ctx, tokens, hidden):
    ending, graph = Ending(ctx, tokens, hidden, top_k=8), torch.cuda.CUDAGraph()
    ending(quant="fp8_per_token")
    with torch.cuda.graph(graph):
        result = ending(quant="fp8_per_token")
    for seed in range(1, 4):
        for pair in zip(
            ending.inputs, Ending(ctx, tokens, hidden, 8, seed=seed).inputs, strict=True
        ):
            torch.Tensor.copy_(*pair)
        delay(ctx, seed % ctx.world_size == ctx.rank)
        graph.replay()
        assert_same_results(result, ending.unfused(quant="fp8_per_token"))


@pytest.mark.ranks(2)
def test_across_nodes(new_context):
    ending = Ending(spanning(new_context, "ab"), 2)
    assert_same_results(ending(), ending.unfused())


@pytest.mark.ranks(2)
def test_results_may_take_the_place_of_inputs(ctx):
    ending = Ending(ctx, 2)
    expected, places = ending.unfused(), {"out": ending.inputs[0][1:3]}
    assert_same_results(ending(**places, residual_out=ending.residual), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("algorithm", "stray"), [("packets", 6), ("relayed", 7), ("streamed", -2)])
def test_a_row_out_of_range_fails_every_rank(new_context, algorithm, stray):
    ending = Ending(ctx := new_context(), 1)
    ending.inputs[1][0, 2], out = stray if ctx.rank else 0, torch.ones_like(ending.residual)
    message = assert_faults(ctx, symfuse.SymfuseError, lambda: ending(algorithm=algorithm, out=out))
    assert f"rank 1's topk_rows has the row {stray}," in message
    assert_poisoned([out])


@pytest.mark.ranks(1)
def test_bad_arguments(ctx):
    ending = Ending(ctx, 2)
    y, rows, weights = ending.inputs
    for kind, text, ending.inputs, options in [
        (ValueError, "got [1, 5, 72] and [2, 3]", [y[None], rows, weights], {}),
        (TypeError, "topk_rows has dtype", [y, weights, weights], {}),
        (ValueError, "topk_weights has shape", [y, rows, weights[:1]], {}),
        (ValueError, "shared_output has shape", [y, rows, weights], {"shared_output": y}),
        (ValueError, "residual has shape", [y, rows, weights], {"residual": y}),
    ]:
        with pytest.raises(kind, match=re.escape(text)):
            ending(**options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", ["channels", "experts"])
def test_the_layer_is_the_same_however_it_is_split(ctx, split):
    x, ids = normal((3, 32), torch.float32), torch.tensor([[0, 3], [2, 2], [1, -1]])
    weights, norm = normal((3, 2), torch.float32), torch.ones(32, device=ctx.device)
    gate, up, down = (normal((4, 32, 32), torch.float32, seed) / 6 for seed in range(3))
    if split == "channels":
        parts = [it.chunk(2, dim) for it, dim in zip((gate, up, down), (1, 1, 2), strict=True)]
    else:
        parts = [it.chunk(2) for it in (gate, up, down)]
    experts = symfuse.Experts.from_parts(*(mine(ctx, part) for part in parts))
    inputs = [it.to(ctx.device) for it in (x, ids, weights)]
    first = 2 * ctx.rank * (split == "experts")
    y, rows = symfuse.routed_experts(*inputs, experts, first_expert=first, finalize=False)
    total = symfuse.moe_all_reduce_rmsnorm(y, rows, inputs[2], norm, ctx).residual
    whole = each_expert(x, Weights(torch.cat([gate, up], 1)), Weights(down), "silu", x.dtype)
    torch.testing.assert_close(total.cpu(), routing.mixture(whole, ids, weights).float())
    term = symfuse.routed_experts(*inputs, experts, first_expert=first)
    assert_same_bits(symfuse.all_reduce(term, ctx), total)
