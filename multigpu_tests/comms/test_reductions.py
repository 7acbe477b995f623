"""all_reduce and reduce_scatter: operators, dtypes, dimensions, and quantisation on the wire."""

import pytest
import torch

import symfuse
from multigpu_tests.calls import ALL, ALL_REDUCES, HIDDEN, own_rows
from multigpu_tests.helpers import mine, on, output, per_rank
from tests import reference
from tests.formats import as_quant
from tests.reference import Format
from tests.tensors import assert_same_bits, random

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize(
    ("dtype", "op"),
    # A division by 3 is the one that has to round, and a sum of 3 the first to depend on order.
    [on(3, dtype, "avg") for dtype in FLOATS + INTEGERS]
    + [on(4, dtype, "sum") for dtype in FLOATS + INTEGERS]
    + [on(8, dtype, ("min", "max")[index % 2]) for index, dtype in enumerate(INTEGERS)],
    ids=str,
)
def test_operators_and_dtypes(ctx, dtype, op):
    xs = per_rank(ctx, (3, HIDDEN), dtype)  # integers take their whole range, so sums wrap
    expected = reference.reduce(xs, op)
    for algorithm in ("packets", "streamed"):
        result = symfuse.all_reduce(mine(ctx, xs), ctx, op=op, algorithm=algorithm)
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("dtype", "op", "algorithm"),
    [
        on(2, torch.bfloat16, "sum", "packets"),
        on(2, torch.bfloat16, "sum", "direct"),
        on(2, torch.bfloat16, "min", "packets"),
        on(2, torch.float16, "max", "streamed"),
        on(2, torch.float32, "min", "direct"),
        on(2, torch.float32, "avg", "packets"),
        on(2, torch.float64, "max", "packets"),
        on(2, torch.float64, "avg", "relayed"),
    ],
    ids=str,
)
def test_every_pair_of_special_values(ctx, dtype, op, algorithm):
    info = torch.finfo(dtype)
    values = [0.0, 1.0, info.eps / 2, info.max, info.tiny, info.tiny / 4, torch.inf, torch.nan]
    values = torch.tensor(values + [-value for value in values], dtype=torch.float64).to(dtype)
    xs = list(torch.cartesian_prod(values, values).T)
    result = symfuse.all_reduce(
        mine(ctx, xs, algorithm == "direct"), ctx, op=op, algorithm=algorithm
    )
    expected = reference.reduce(xs, op)
    if op in ("min", "max"):  # either zero may win
        result, expected = result.cpu() + 0.0, expected + 0.0
    assert_same_bits(result, expected, any_nan=True)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("algorithm", ALL_REDUCES)
def test_sums_run_in_rank_order_and_round_once(ctx, algorithm):
    # Another order changes the first column; rounding after each step changes the second.
    columns = torch.tensor([[2.0**24, 256], [1, 1], [-(2.0**24), 1], [0.5, 0]])
    xs = list(columns.bfloat16().repeat(1, 2 * HIDDEN))
    result = symfuse.all_reduce(mine(ctx, xs, algorithm == "direct"), ctx, algorithm=algorithm)
    assert result.tolist() == [0.5, 258] * 2 * HIDDEN


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("algorithm", ALL_REDUCES)
def test_all_reduce_in_place(ctx, algorithm):
    xs = per_rank(ctx, (7, HIDDEN))
    x = mine(ctx, xs, algorithm == "direct")
    assert symfuse.all_reduce(x, ctx, out=x, algorithm=algorithm) is x
    assert_same_bits(x, reference.reduce(xs))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("algorithm", "rows"), [(None, 601), ("packets", 65), ("relayed", 129)])
def test_all_reduce_in_place_over_many_rounds(new_context, algorithm, rows):
    ctx = new_context(heap_size="1MiB", programs=2)
    for seed in range(2 if algorithm else 1):  # the second repeats the first one's launches
        xs = per_rank(ctx, (rows, HIDDEN), seed=seed)
        x = mine(ctx, xs)
        result = symfuse.all_reduce(x, ctx, out=x, algorithm=algorithm)
        assert_same_bits(result, reference.reduce(xs))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ALL)
def test_reduce_scatter_into_its_own_shard(ctx, algorithm):
    xs = per_rank(ctx, (6, HIDDEN))
    x = mine(ctx, xs, algorithm == "direct")
    result = symfuse.reduce_scatter(x, ctx, out=own_rows(ctx, x), algorithm=algorithm)
    assert_same_bits(result, own_rows(ctx, reference.reduce(xs)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shape", [(), (1,), (2, 0, 3), (2, 3, 5, 7)], ids=str)
def test_all_reduce_keeps_any_shape(ctx, shape):
    xs = per_rank(ctx, shape)
    assert_same_bits(symfuse.all_reduce(mine(ctx, xs), ctx), reference.reduce(xs))


@pytest.mark.ranks(2)
def test_an_expanded_input_and_one_that_requires_grad(ctx):
    xs = per_rank(ctx, (1, HIDDEN))
    x = mine(ctx, xs).requires_grad_().expand(4, -1)
    assert_same_bits(symfuse.all_reduce(x, ctx).detach(), reference.reduce(xs).expand(4, -1))


@pytest.mark.parametrize(
    ("shape", "dim", "sizes", "op"),
    [
        on(2, (33,), 0, None, "sum"),
        on(2, (3, 5, 16), 1, None, "max"),
        on(3, (2, 3, 7), -1, None, "sum"),
        on(3, (2, 6, 16), 1, [1, 0, 5], "avg"),
        on(4, (6, HIDDEN), 0, [0, 5, 0, 1], "sum"),
    ],
    ids=str,
)
def test_reduce_scatter_along_any_dim(ctx, shape, dim, sizes, op):
    xs = per_rank(ctx, shape)
    shards = sizes or reference.shard_sizes(shape[dim], ctx.world_size)
    expected = reference.reduce(xs, op).split(shards, dim)[ctx.rank]
    for algorithm in ALL:
        x = mine(ctx, xs, algorithm == "direct")
        if algorithm == "direct" and dim != 0:
            algorithm = None  # a heap tensor may have to be transposed, and so copied
        result = symfuse.reduce_scatter(x, ctx, op=op, dim=dim, sizes=sizes, algorithm=algorithm)
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "op"),
    [
        on(1, "fp8_per_token", (3, HIDDEN), torch.bfloat16, "sum"),
        on(8, "fp8_per_token", (2, 5, HIDDEN), torch.bfloat16, "sum"),
        on(3, "fp8_per_group", (7, 330), torch.float16, "avg"),
        on(4, "int8_per_token", (1, 7168), torch.float32, "sum"),
        on(4, "mxfp8", (5, HIDDEN), torch.bfloat16, "avg"),
        on(2, "int8_per_token", (32768 + 77,), torch.bfloat16, "sum"),
        on(2, "fp8_per_group", (2, 40000), torch.bfloat16, "sum"),
    ],
    ids=str,
)
def test_quantized_all_reduce(ctx, name, shape, dtype, op):
    fmt = Format(name)
    xs = per_rank(ctx, shape, dtype)
    x = mine(ctx, xs)
    result = symfuse.all_reduce(x, ctx, op=op, quant=as_quant(fmt, ctx.device), out=x).cpu()
    assert_same_bits(result, reference.quantized_reduce(xs, fmt, op))

    def wire_error(magnitude):
        """The most that one quantisation moves an element of at most this magnitude."""
        amax = magnitude.amax(-1, keepdim=True)
        if name == "int8_per_token":
            return (amax / 254).expand_as(magnitude)
        return torch.maximum(magnitude / 16, amax / 448 / 512)

    divisor = ctx.world_size if op == "avg" else 1
    exact = sum(x.double() for x in xs) / divisor
    bound = sum(wire_error(x.double().abs()) for x in xs) / divisor  # on the way to the sum,
    bound = bound + wire_error(exact.abs() + bound)  # on the way back,
    bound = bound + torch.finfo(dtype).eps * (exact.abs() + bound)  # and into x's dtype
    assert ((result - exact).abs() <= bound).all()


@pytest.mark.ranks(2)
def test_quantized_all_reduce_passes_nan_on(ctx):
    xs = [random((3, HIDDEN), seed=rank) for rank in range(2)]
    expected = reference.quantized_reduce(xs, Format("int8_per_token"))
    xs[1][0, 9] = torch.nan
    out = output(ctx, expected)
    symfuse.all_reduce(mine(ctx, xs), ctx, quant="int8_per_token", out=out)
    assert not out[0].isfinite().any()
    assert_same_bits(out[1:], expected[1:])
