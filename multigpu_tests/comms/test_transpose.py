"""`all_to_all` with `concat_dim`."""

import random as dice
import re

import pytest
import torch

import symfuse
from multigpu_tests.helpers import guarded, on
from multigpu_tests.nodes import on_nodes, spanning
from multigpu_tests.runtime.test_faults import assert_faults
from tests.tensors import assert_same_bits, random


def check(ctx, shape, dim, concat_dim, dtype=torch.bfloat16, sends=None, receives=None):
    """The inputs are shards of one tensor along one dimension, and the results along another."""
    whole, world = random(shape, dtype), ctx.world_size
    x = whole.split(receives or shape[concat_dim] // world, concat_dim)[ctx.rank]
    expected = whole.split(sends or shape[dim] // world, dim)[ctx.rank]
    options = {"dim": dim, "concat_dim": concat_dim, "send_sizes": sends, "recv_sizes": receives}
    with guarded(ctx, expected.contiguous()) as out:
        symfuse.all_to_all(x.contiguous().to(ctx.device), ctx, out=out, **options)
    assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("shape", "dim", "concat_dim", "dtype"),
    [
        on(2, (2, 6, 4, 8), 2, 1, torch.bfloat16),
        on(2, (3, 200, 4, 40), 1, -2, torch.float32),  # Several programs, and runs that they cut.
        on(3, (6, 9), -1, 0, torch.int8),
        on(1, (2, 3), 0, 1, torch.float64),
    ],
)
def test_equal_parts(ctx, shape, dim, concat_dim, dtype):
    check(ctx, shape, dim, concat_dim, dtype)


@pytest.mark.parametrize("layout", [on_nodes("aaa"), on_nodes("ab")])
def test_any_shapes_and_sizes(new_context, layout):
    ctx, draw = spanning(new_context, layout), dice.Random(0)
    for _ in range(5):
        shape = [draw.choice([1, 2, 3, 8]) for _ in range(draw.randint(2, 4))]
        dims = draw.sample(range(len(shape)), 2)
        sizes = [[draw.choice([0, 1, 2, 4, 8]) for _ in layout] for _ in dims]
        for dim, each in zip(dims, sizes, strict=True):
            shape[dim] = sum(each)
        check(ctx, shape, *dims, torch.float16, *sizes)


@pytest.mark.gpu
@pytest.mark.ranks(2, 8)
@pytest.mark.parametrize("dims", [(1, 2), (2, 1)])
def test_a_long_sequence(ctx, dims):
    check(ctx, (2, 16384, 32, 128), *dims)


@pytest.mark.ranks(2)
def test_it_copies_nothing_but_may_overwrite_x(ctx):
    x = torch.arange(8.0, device=ctx.device).view(2, 4) + 8 * ctx.rank
    expected = torch.arange(16.0).view(4, 4).chunk(2, 1)[ctx.rank]
    with torch.profiler.profile() as profile:
        symfuse.all_to_all(x, ctx, dim=1, concat_dim=0)
    assert "aten::copy_" not in [event.name for event in profile.events()]
    assert_same_bits(symfuse.all_to_all(x, ctx, dim=1, concat_dim=0, out=x.view(4, 2)), expected)


@pytest.mark.ranks(2)
def test_bad_arguments(new_context):
    x = torch.ones(2, 4, device=(ctx := new_context()).device)
    for text, options in [
        ("concat_dim=2 is out of range", {"concat_dim": 2}),
        ("4 along concat_dim", {"send_sizes": [1, 1], "recv_sizes": [3, 3]}),
        ("it has 'streamed'", {"algorithm": "packets"}),
    ]:
        with pytest.raises(ValueError, match=re.escape(text)):
            symfuse.all_to_all(x, ctx, **{"concat_dim": 1} | options)
    sizes = {"send_sizes": [ctx.rank, 2 - ctx.rank], "recv_sizes": [4, 4]}
    call = lambda: symfuse.all_to_all(x, ctx, concat_dim=1, **sizes)  # noqa: E731
    assert "sizes=" in assert_faults(ctx, symfuse.MismatchError, call)
