"""`symfuse.autograd`, against float64 autograd on all ranks' tensors at once."""

import warnings
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import symfuse
from multigpu_tests.helpers import on
from multigpu_tests.nodes import on_nodes, spanning
from multigpu_tests.runtime.test_faults import assert_faults
from symfuse import autograd
from tests.experts import normal
from tests.reference.norm import rmsnorm_float64
from tests.tensors import assert_same_bits

BF16, FP32 = torch.bfloat16, torch.float32


def gradients(outputs, rank):
    """Of a loss that differs between ranks, and between outputs."""
    return [normal(it.shape, BF16, 50 + 10 * i + rank).to(it) for i, it in enumerate(outputs)]


def check(ctx, ours, model, inputs):
    """`inputs[rank]` are its leaves. `model` takes all ranks', and gives all ranks' outputs."""
    exact = [[it.double().requires_grad_() for it in own] for own in inputs]
    outputs = model(*zip(*exact, strict=True))
    pairs = [
        pair
        for rank, own in enumerate(outputs)
        for pair in zip(own, gradients(own, rank), strict=True)
    ]
    expected = torch.autograd.grad(sum((y * dy).sum() for y, dy in pairs), exact[ctx.rank])

    leaves = [it.to(ctx.device).requires_grad_() for it in inputs[ctx.rank]]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no gradient")
        results = ours(*leaves)
        found = torch.autograd.grad(results, leaves, gradients(results, ctx.rank))
    # Up to four roundings to the type of x, each of half an eps of the largest term.
    allowed = max(2 * torch.finfo(leaves[0].dtype).eps, 2**-20)
    for actual, wanted, leaf in zip(found, expected, leaves, strict=True):
        assert (actual.shape, actual.dtype) == (leaf.shape, leaf.dtype)
        if leaf.numel():
            assert (actual.cpu() - wanted).abs().max() <= allowed * wanted.abs().max()
    return found


def collective(ctx, name):
    """Ours, its model, and each rank's shape. Shards are uneven, and the last one is empty."""
    world, ranks = ctx.world_size, range(ctx.world_size)
    sizes = [*range(world - 1, -1, -1)] if world > 1 else [2]
    others = [size + 1 for size in sizes]

    def transposed(xs):
        return torch.cat(xs, 0).split(others, 1)

    def exchanged(xs):
        return [torch.cat([x.split(sizes)[rank] for x in xs]) for rank in ranks]

    own = [sizes[ctx.rank]] * world
    ours, model, shapes = {
        "all_reduce": (autograd.all_reduce, lambda xs: [sum(xs)] * world, [(3, 5)] * world),
        "average": (
            partial(autograd.all_reduce, op="avg"),
            lambda xs: [sum(xs) / world] * world,
            [(3, 5)] * world,
        ),
        "reduce_scatter": (
            partial(autograd.reduce_scatter, op="avg", dim=-1),
            lambda xs: [
                sum(xs)[:, slice(*symfuse.shard_range(1, world, r))] / world for r in ranks
            ],
            [(3, 1)] * world,
        ),
        "all_gather": (
            partial(autograd.all_gather, dim=1, sizes=sizes),
            lambda xs: [torch.cat(xs, 1)] * world,
            [(2, size) for size in sizes],
        ),
        "all_to_all": (
            partial(autograd.all_to_all, send_sizes=sizes, recv_sizes=own),
            exchanged,
            [(sum(sizes), 4)] * world,
        ),
        "ulysses": (
            partial(autograd.all_to_all, dim=1, concat_dim=0, send_sizes=others, recv_sizes=sizes),
            transposed,
            [(size, sum(others), 4) for size in sizes],
        ),
    }[name]
    inputs = [[normal(shape, FP32, rank)] for rank, shape in enumerate(shapes)]
    return lambda x: [ours(x, ctx)], lambda xs: [[y] for y in model(xs)], inputs


COLLECTIVES = ["all_reduce", "average", "reduce_scatter", "all_gather", "all_to_all", "ulysses"]
NORMS = ["all_reduce", "reduce_scatter", "gather"]


def norm(ctx, kind, shape=(3, 40), dtype=BF16, residual_dtype=BF16, eps=1e-6):
    world, hidden, options = ctx.world_size, shape[-1], {"eps": eps, "weight_offset": 1.0}
    rows = torch.Size(shape[:-1]).numel()
    own = [slice(*symfuse.shard_range(rows, world, rank)) for rank in range(world)]

    def ours(x, weight, residual=None):
        if kind == "all_reduce":
            result = autograd.all_reduce_rmsnorm(x, weight, ctx, residual=residual, **options)
        else:
            result = autograd.reduce_scatter_rmsnorm(
                x, weight, ctx, residual=residual, gather=kind == "gather", **options
            )
        return [result.values, result.residual]

    def model(xs, weights, residuals=(0,) * world):
        sums = [sum(xs) if kind == "all_reduce" else sum(xs).view(-1, hidden)[it] for it in own]
        hs = [*map(torch.add, sums, residuals)]
        ys = [rmsnorm_float64(h, weight, **options) for h, weight in zip(hs, weights, strict=True)]
        ys = [torch.cat(ys).view(shape)] * world if kind == "gather" else ys
        return [*zip(ys, hs, strict=True)]

    inputs = [[normal(shape, dtype, r), normal(hidden, FP32, 20 + r) / 4] for r in range(world)]
    for rank, it in enumerate(own if residual_dtype else ()):
        like = shape if kind == "all_reduce" else (it.stop - it.start, hidden)
        inputs[rank].append(normal(like, residual_dtype, 30 + rank))
    return ours, model, inputs


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives(ctx, name):
    check(ctx, *collective(ctx, name))


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize(
    "options",
    [
        on(2, {"shape": (1, 37), "dtype": FP32, "residual_dtype": FP32, "eps": 0.0}),
        on(3, {"shape": (2, 2, 40), "residual_dtype": FP32}),
        pytest.param({"residual_dtype": None}, marks=[pytest.mark.ranks(1, 4), pytest.mark.slow]),
        pytest.param({"shape": (21, 4100)}, marks=[pytest.mark.ranks(2), pytest.mark.slow]),
    ],
)
def test_norms(ctx, kind, options):
    check(ctx, *norm(ctx, kind, **options))


@pytest.mark.gpu
@pytest.mark.ranks(2, 8)
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("shape", [(8, 7168), (1000, 7168), (2, 2048, 576), (40, 32768)])
def test_norms_at_a_models_sizes_give_the_same_bits_each_time(ctx, kind, shape):
    first, second = (check(ctx, *norm(ctx, kind, shape, residual_dtype=FP32)) for _ in range(2))
    for pair in zip(first, second, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("layout", [on_nodes("ab"), on_nodes("aab", slow=True)])
def test_across_nodes(new_context, layout):
    ctx = spanning(new_context, layout)
    for kind in NORMS:
        check(ctx, *norm(ctx, kind))
    check(ctx, *collective(ctx, "ulysses"))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", NORMS)
def test_a_small_heap_takes_several_rounds_or_pools_channels(new_context, kind):
    ctx = new_context(heap_size="1MiB", programs=2)
    check(ctx, *norm(ctx, kind, (5, 8200), FP32, FP32))


@pytest.mark.tooling
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
)
def test_compiled(ctx, compiler):
    cases = [norm(ctx, "gather"), *(collective(ctx, it) for it in ("reduce_scatter", "ulysses"))]
    for ours, *rest in cases:
        torch.compiler.reset()
        check(ctx, torch.compile(ours, fullgraph=True, backend=compiler), *rest)


@pytest.mark.ranks(2)
def test_checkpointed_and_under_autocast(ctx):
    ours, model, inputs = norm(ctx, "gather", residual_dtype=FP32)
    expected = check(ctx, ours, model, inputs)
    with torch.autocast(ctx.device.type, BF16):
        found = check(ctx, partial(checkpoint, ours, use_reentrant=False), model, inputs)
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.ranks(1)
def test_the_norm_saves_only_its_new_residual_and_its_weight(ctx):
    ours, _, [inputs] = norm(ctx, "all_reduce")
    leaves, saved = [it.to(ctx.device).requires_grad_() for it in inputs], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        _, residual = ours(*leaves)
    assert [it.data_ptr() for it in saved] == [residual.data_ptr(), leaves[1].data_ptr()]


@pytest.mark.ranks(2)
def test_a_collective_has_a_second_derivative(ctx):
    x = torch.full((2,), 1.0 + ctx.rank, device=ctx.device, requires_grad=True)
    [first] = torch.autograd.grad(autograd.all_reduce(x, ctx).square().sum(), x, create_graph=True)
    assert first.tolist() == [12, 12]
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [8, 8]


@pytest.mark.ranks(2)
def test_what_has_no_gradient_is_refused_unless_none_is_needed(ctx):
    x, int8 = torch.ones(2, 32, device=ctx.device, requires_grad=True), "int8_per_token"
    for option, call in [
        ("quant", partial(autograd.all_reduce_rmsnorm, x.detach(), x[0], ctx, quant=int8)),
        ("quant", partial(autograd.all_reduce, x, ctx, quant=int8)),
        ("op='max'", partial(autograd.reduce_scatter, x, ctx, op="max")),
    ]:
        with pytest.raises(ValueError, match=f"no gradient with {option}"):
            call()
        with torch.no_grad():
            call()


@pytest.mark.ranks(2)
def test_a_rank_that_skips_the_backward_pass_is_named(new_context):
    ctx = new_context()
    x = torch.ones(2, 8, device=ctx.device, requires_grad=True)
    y = autograd.all_reduce_rmsnorm(x, x[0], ctx).values
    step = y.sum().backward if ctx.rank else partial(symfuse.barrier, ctx)
    assert "rmsnorm_backward" in assert_faults(ctx, symfuse.MismatchError, step)
