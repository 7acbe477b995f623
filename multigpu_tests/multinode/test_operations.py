"""Every operation on a group that spans nodes, bit for bit."""

import contextlib
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.backends import calls, symfuse_group
from multigpu_tests.fused.test_dispatch import Traffic, stand_in
from multigpu_tests.fused.test_moe import Layer
from multigpu_tests.gemms import Everywhere, Gather, Scatter
from multigpu_tests.helpers import guarded, mine, paths, per_rank, place
from multigpu_tests.nodes import on_nodes, spanning
from symfuse.multinode import stages
from symfuse.runtime.memory.cpu import CpuProvider
from symfuse.runtime.memory.gpu import GpuProvider
from tests import reference
from tests.experts import normal, random_model
from tests.formats import FORMATS, PER_TOKEN, as_quant, assert_same_quantized
from tests.gemms import whole_numbers
from tests.reference import Format, routing
from tests.reference.nodes import combine_across, quantized_reduce_across, reduce_across
from tests.tensors import assert_same_bits, random, random_bits

BF16 = torch.bfloat16


def two_trips():
    """As large messages go."""
    return mock.patch.object(stages, "_ONE_TRIP_BYTES", -1)


@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "op"),
    [
        on_nodes("ab", (3, 64), BF16, "avg", slow=True),
        on_nodes("aab", (5, 7), BF16, "sum"),
        on_nodes("aab", (0, 7), torch.float32, "sum", slow=True),
        on_nodes("aba", (), torch.float64, "avg", slow=True),
        on_nodes("abb", (70,), torch.int8, "avg", slow=True),
        on_nodes("abc", (9, 8), torch.float16, "min", slow=True),
        on_nodes("abab", (4, 64), BF16, "sum"),
        on_nodes("aabb", (33,), BF16, "max", slow=True),
        on_nodes("aabb", (70, 1024), torch.float32, "avg", slow=True),
        on_nodes("abcaabca", (3, 100), BF16, "sum", slow=True),
        on_nodes("ab" * 8 + "a", (3, 100), BF16, "avg", slow=True),  # Under --ranks 17.
    ],
)
def test_all_reduce_has_the_same_bits_by_one_trip_or_two(new_context, layout, shape, dtype, op):
    ctx = spanning(new_context, layout)
    xs = per_rank(ctx, shape, dtype)
    expected, x = reduce_across(xs, layout, op), mine(ctx, xs)
    with guarded(ctx, expected, misaligned=True) as out:
        assert symfuse.all_reduce(x, ctx, op=op, out=out) is out
        assert_same_bits(out, expected)
    assert_same_bits(x, xs[ctx.rank])
    with two_trips():
        assert_same_bits(symfuse.all_reduce(x, ctx, op=op, out=x), expected)


@pytest.mark.parametrize(
    ("layout", "fmt", "shape", "op"),
    [
        on_nodes("ab", PER_TOKEN, (4, 40), "avg"),
        on_nodes("aab", PER_TOKEN, (4, 40), "avg", slow=True),
        on_nodes("abab", Format("mxfp8"), (2, 3, 72), "sum", slow=True),
        on_nodes("ab", Format("int8_per_token"), (1, 40000), "sum", slow=True),
        on_nodes("ab", Format("fp8_per_group"), (0, 8), "sum", slow=True),
    ],
)
def test_quantised_all_reduce(new_context, layout, fmt, shape, op):
    ctx = spanning(new_context, layout)
    xs = per_rank(ctx, shape)
    result = symfuse.all_reduce(mine(ctx, xs), ctx, op=op, quant=as_quant(fmt, ctx.device))
    assert_same_bits(result, quantized_reduce_across(xs, layout, fmt, op))


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        on_nodes("aab", [2, 0, 3]),
        on_nodes("aabb", [2, 2, 1, 0], slow=True),
        on_nodes("abab", [1, 1, 1, 1], slow=True),
        on_nodes("ab", [0, 0], slow=True),
    ],
)
def test_scatter_and_gather_along_an_inner_dimension(new_context, layout, sizes):
    ctx = spanning(new_context, layout)
    xs = per_rank(ctx, (3, sum(sizes), 10))
    expected = reduce_across(xs, layout)[..., ::2]
    own = symfuse.reduce_scatter(mine(ctx, xs)[..., ::2], ctx, dim=1, sizes=sizes)
    assert_same_bits(own, expected.split(sizes, 1)[ctx.rank])
    assert_same_bits(symfuse.all_gather(own, ctx, dim=-2, sizes=sizes), expected)
    assert paths(ctx, "all_gather") == {
        "two-level" if len(layout) > 2 else ctx._executor.nodes.backend: 1
    }
    assert ctx.stats()["reduce_scatter"]["bytes"] == expected.numel() * 2


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        on_nodes("aba", torch.float8_e4m3fn),
        on_nodes("aabb", torch.complex64, slow=True),
        on_nodes("ab", torch.bool, slow=True),
    ],
)
def test_all_to_all_broadcast_and_barrier(new_context, layout, dtype):
    ctx, world = spanning(new_context, layout), len(layout)
    xs = per_rank(ctx, (2 * world, 3), dtype, make=random_bits)
    x = mine(ctx, xs)
    assert_same_bits(symfuse.all_to_all(x, ctx, out=x), reference.all_to_all(xs, ctx.rank))

    sizes = [[(source + 2 * target) % 3 for target in range(world)] for source in range(world)]
    xs = [random_bits((2, sum(row)), dtype, seed) for seed, row in enumerate(sizes)]
    pair = {"send_sizes": sizes[ctx.rank], "recv_sizes": [row[ctx.rank] for row in sizes]}
    result = symfuse.all_to_all(mine(ctx, xs), ctx, dim=1, **pair)
    assert_same_bits(result, reference.all_to_all(xs, ctx.rank, sizes, dim=1))

    symfuse.barrier(ctx)
    xs = per_rank(ctx, (5, 7), dtype, make=random_bits)
    x = mine(ctx, xs).T
    assert symfuse.broadcast(x, ctx, src=world - 1) is x
    assert_same_bits(x, xs[-1].T)


@pytest.mark.parametrize("layout", [on_nodes("ab"), on_nodes("aab", slow=True)])
def test_heap_tensors(new_context, layout):
    ctx = spanning(new_context, layout)
    xs = per_rank(ctx, (4, 32), torch.float32)
    x = mine(ctx, xs, heap=True)
    assert_same_bits(symfuse.all_reduce(x, ctx, out=x), reduce_across(xs, layout))
    assert_same_bits(symfuse.broadcast(x.copy_(xs[ctx.rank]), ctx, src=1), xs[1])
    spare = ctx.zeros(5)
    ctx.free(spare)
    assert spare.numel() == 0
    with pytest.raises(symfuse.HeapExhaustedError):
        ctx.empty(1 << 30)
    ctx.close()
    assert_same_bits(x, xs[1])
    with pytest.raises(symfuse.SymfuseError, match="closed"):
        symfuse.barrier(ctx)


def check_norm(result, expected, fmt):
    if fmt:
        assert_same_quantized((result.values, result.scales), reference.quantize(expected, fmt))
    assert_same_bits(result.normed, expected)


@pytest.mark.parametrize(
    ("layout", "fmt", "gather"),
    [
        on_nodes("aabb", PER_TOKEN, True, slow=True),
        on_nodes("ab", FORMATS[-1], True),
        on_nodes("ab", None, False, slow=True),
        on_nodes("aab", None, True, slow=True),
        on_nodes("abb", FORMATS[-2], False, slow=True),
        *(on_nodes("aba", fmt, True, slow=True) for fmt in FORMATS),
    ],
)
def test_reduce_scatter_rmsnorm(new_context, layout, fmt, gather):
    ctx = spanning(new_context, layout)
    xs, weight, residual = per_rank(ctx, (5, 160)), random((160,), seed=7), random((5, 160), seed=8)
    own = slice(*symfuse.shard_range(5, ctx.world_size, ctx.rank))
    normed, hidden = reference.rmsnorm(reduce_across(xs, layout), weight, residual)
    kept = place(ctx, residual[own])
    result = symfuse.reduce_scatter_rmsnorm(
        *(mine(ctx, xs), place(ctx, weight), ctx),
        residual=kept,
        residual_out=kept,
        quant=as_quant(fmt, ctx.device),
        gather=gather,
        keep_normed=True,
    )
    assert result.residual is kept
    assert_same_bits(kept, hidden[own])
    check_norm(result, normed if gather else normed[own], fmt)


@pytest.mark.parametrize(
    ("layout", "fmt"), [on_nodes("ab", PER_TOKEN), on_nodes("aab", None, slow=True)]
)
def test_all_reduce_rmsnorm(new_context, layout, fmt):
    ctx = spanning(new_context, layout)
    xs, weight, residual = per_rank(ctx, (2, 2, 40)), random((40,), seed=7), random((2, 2, 40))
    normed, hidden = reference.rmsnorm(reduce_across(xs, layout), weight, residual, 1e-5, 1.0)
    result = symfuse.all_reduce_rmsnorm(
        *(mine(ctx, xs), place(ctx, weight), ctx),
        residual=place(ctx, residual),
        eps=1e-5,
        weight_offset=1.0,
        quant=as_quant(fmt, ctx.device),
        keep_normed=True,
    )
    assert_same_bits(result.residual, hidden)
    check_norm(result, normed, fmt)


@pytest.mark.parametrize(
    ("layout", "fmt"),
    [
        on_nodes("ab", FORMATS[-4], slow=True),
        *(on_nodes("aab", fmt, slow=True) for fmt in FORMATS[2::3]),
    ],
)
def test_all_gather_quant(new_context, layout, fmt):
    ctx, sizes = spanning(new_context, layout), [2, 1, 0][: len(layout)]
    x = random((3, 2, 160))
    own, quant = place(ctx, x.split(sizes)[ctx.rank]), as_quant(fmt, ctx.device)
    result = symfuse.all_gather_quant(own, ctx, quant=quant, sizes=sizes)
    assert_same_quantized(result, reference.quantize(x, fmt))


@pytest.mark.parametrize("kind", [Gather, Scatter, Everywhere])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        on_nodes("ab", {"bias": True, "middle": (2,)}, slow=True),
        on_nodes("aab", {"scaling": ("row", "row")}, slow=True),
    ],
)
def test_gemms(new_context, layout, options, kind):
    ctx = spanning(new_context, layout)
    product = kind(ctx, "overlapped", [3, 1, 0][: len(layout)], **options)
    product.check(product())


@pytest.mark.parametrize("layout", [on_nodes("ab"), on_nodes("abab", slow=True)])
def test_parallel_layers_have_the_gradients_of_whole_ones(new_context, layout):
    ctx = spanning(new_context, layout)
    whole = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 6))
    for seed, parameter in enumerate(whole.parameters()):
        parameter.data = whole_numbers(parameter.shape, torch.float32, seed)
    up = symfuse.ColumnParallelLinear.from_linear(whole[0], ctx)
    down = symfuse.RowParallelLinear.from_linear(whole[1], ctx)
    x = whole_numbers((8, 6), torch.float32, 9).requires_grad_()
    own = slice(*symfuse.shard_range(8, ctx.world_size, ctx.rank))
    rows = place(ctx, x.detach()[own]).requires_grad_()
    y, expected = down(up(rows)), whole(x)
    y.sum().backward()
    expected.sum().backward()
    assert torch.equal(y.cpu(), expected[own])
    assert torch.equal(rows.grad.cpu(), x.grad[own])
    assert torch.equal(up.weight.grad.cpu(), whole[0].weight.grad[own])
    assert torch.equal(down.weight.grad.cpu(), whole[1].weight.grad[:, own])


@pytest.mark.parametrize("layout", [on_nodes("ab", slow=True)])
@pytest.mark.parametrize("kind", [Scatter, Everywhere])
def test_a_gemm_goes_on_to_the_norm(new_context, layout, kind):
    ctx = spanning(new_context, layout)
    product, weight = kind(ctx, "sequential", [2, 1]), random((40,))
    result = product(norm_weight=place(ctx, weight))
    assert_same_bits(result.values + 0.0, reference.rmsnorm(product.expected, weight)[0] + 0.0)


@pytest.mark.parametrize("layout", [on_nodes("ab", slow=True), on_nodes("aab", slow=True)])
def test_shared_expert(new_context, layout):
    ctx = spanning(new_context, layout)
    model, x = random_model(ctx.device, count=1, hidden=32, inner=16), normal((5, 32))
    own = slice(*symfuse.shard_range(5, ctx.world_size, ctx.rank))
    alone = symfuse.shared_expert(place(ctx, x), model.experts, ctx)
    gathered = symfuse.shared_expert(place(ctx, x), model.experts, ctx, gather=True)
    model.assert_close(gathered, model.exact(x).sum(0))
    assert_same_bits(alone[own], gathered[own])
    assert alone.count_nonzero() == alone[own].count_nonzero()


def check_round_trip(traffic, layout, sent, result, fmt=None, **options):
    ctx = traffic.ctx
    assert sent.tokens.shape == (traffic.per_rank, len(layout) * traffic.max_tokens, traffic.hidden)
    home = [rank for rank, node in enumerate(layout) if node == layout[ctx.rank]]

    def arrival(member):
        return layout[: member[0]].count(layout[member[0]]) % len(home), *member

    for index, expert in enumerate(traffic.own_experts):
        members = sorted(routing.members(traffic.ids, expert), key=arrival)
        assert sent.counts[index] == len(members)
        if members:
            rows = torch.stack([traffic.x[rank][token] for rank, token in members])
            planes = reference.quantize(rows, fmt) if fmt else [rows]
            for actual, expected in zip(sent, planes, strict=False):
                assert_same_bits(actual[index, : len(rows)], expected)
    x, ids, weights = (each[ctx.rank] for each in (traffic.x, traffic.ids, traffic.weights))

    def part_on(ranks):
        here = torch.isin(ids // traffic.per_rank, torch.tensor(ranks))
        return routing.combine(stand_in, x, ids.where(here, -1), weights, traffic.per_rank)

    if result is not None:
        assert_same_bits(result, combine_across(part_on, layout, **options))


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [
        on_nodes("aab", (2, 0, 1)),
        on_nodes("abab", (3, 1, 0, 2), slow=True),
        on_nodes("abc", (1, 3, 2), slow=True),
    ],
)
def test_dispatch_and_combine(new_context, layout, tokens):
    ctx = spanning(new_context, layout)
    traffic = Traffic(ctx, tokens, per_rank=1, max_tokens=max(tokens))
    sent, residual = traffic.dispatch(), random((tokens[ctx.rank], 72), seed=9)
    y = traffic.run_experts(sent.tokens)
    result = symfuse.combine(y, sent.handle, ctx, scale=1.7, residual=place(ctx, residual))
    check_round_trip(traffic, layout, sent, result, scale=1.7, residual=residual)


@pytest.mark.parametrize("layout", [on_nodes("aba", slow=True)])
def test_quantised_dispatch(new_context, layout):
    traffic = Traffic(spanning(new_context, layout), (2, 1, 2), max_tokens=2)
    sent = traffic.dispatch(quant=as_quant(PER_TOKEN, traffic.ctx.device))
    check_round_trip(traffic, layout, sent, None, PER_TOKEN)


@pytest.mark.parametrize(
    ("layout", "tokens"), [on_nodes("ab", (2, 1)), on_nodes("aabb", (2, 0, 1, 2), slow=True)]
)
def test_moe(new_context, layout, tokens):
    layer = Layer(Traffic(spanning(new_context, layout), tokens, per_rank=2, max_tokens=2), 1)
    layer.check(layer(routed_scale=2.5), 2.5)


@pytest.mark.parametrize("layout", [on_nodes("aab", slow=True)])
def test_compiled_graphs(new_context, layout):
    ctx = spanning(new_context, layout)
    traffic = Traffic(ctx, (2, 2, 2), per_rank=1, max_tokens=2)

    def step(x, ids, weights):
        sent = symfuse.dispatch(x, ids, weights, ctx, num_experts=3, max_tokens=2)
        return symfuse.all_reduce(symfuse.combine(sent.tokens * 2, sent.handle, ctx), ctx)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*traffic.inputs()), step(*traffic.inputs()))


@pytest.mark.parametrize("layout", [on_nodes("aab", slow=True)])
def test_warm_up(new_context, layout):
    ctx = spanning(new_context, layout)
    symfuse.warm_up(
        lambda rows: symfuse.all_reduce(place(ctx, random((rows, 32))), ctx), ctx, max_rows=3
    )
    assert paths(ctx, "all_reduce") == {"two-level": 3}


@pytest.mark.ranks(3)
def test_a_subgroup_needs_only_its_own_ranks(new_context):
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        with spanning(new_context, "ab", group) as ctx:
            xs = per_rank(ctx, (8,))
            assert_same_bits(symfuse.all_reduce(mine(ctx, xs), ctx), reference.reduce(xs))
        dist.destroy_process_group(group)


@contextlib.contextmanager
def without_peer_access():
    def can_reach(self, identity):
        return dist.get_rank() == 0

    with (
        mock.patch.object(CpuProvider, "can_reach", can_reach),
        mock.patch.object(GpuProvider, "can_reach", can_reach),
    ):
        yield


@pytest.mark.ranks(2)
def test_gpus_without_peer_access_use_the_group_and_say_so_once(new_context):
    logger = logging.getLogger("symfuse.hosts")
    with without_peer_access(), mock.patch.object(logger, "warning") as warning:
        ctx = new_context(heap_size="1MiB")
        xs = per_rank(ctx, (2, 8))
        for _ in range(2):
            assert_same_bits(symfuse.all_gather(mine(ctx, xs), ctx), torch.cat(xs))
    assert paths(ctx, "all_gather") == {ctx._executor.nodes.backend: 2}
    assert sum("lack peer access" in call.args[1] for call in warning.mock_calls) == (ctx.rank == 0)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_backend_leaves_gpus_without_peer_access_to_its_fallback(ctx):
    with without_peer_access(), symfuse_group(ctx) as group:
        x = torch.ones(4, device=ctx.device)
        if x.is_cuda and ctx._ranks_per_gpu > 1:
            pytest.skip("its fallback is NCCL, which refuses ranks that share a GPU")
        dist.all_reduce(x, group=group)
        assert x.tolist() == [2] * 4 and calls(group) == ({}, {"all_reduce": 1})
