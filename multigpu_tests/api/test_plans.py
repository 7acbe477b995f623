"""A call with a key that has been seen skips its planning. Nothing but speed may show that."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import symfuse
from multigpu_tests.calls import HIDDEN, PATHS, Call
from multigpu_tests.gemms import WIDTH, Gather, Scatter, need_fp8
from multigpu_tests.helpers import mine, output, paths, per_rank, place, spread
from symfuse.runtime.launch import kernels
from tests import reference
from tests.reference import Format
from tests.tensors import assert_same_bits, junk, random


def unplanned():
    return mock.patch.object(kernels, "bind", side_effect=AssertionError("planned again"))


@pytest.mark.parametrize(("name", "algorithm"), spread(PATHS, over=(2,)))
def test_other_tensors_of_the_same_key(ctx, name, algorithm):
    on_heap = algorithm == "direct"  # where the place is part of the key
    first = Call(ctx, name, algorithm, seed=1)
    earlier = first(fresh=not on_heap)
    first.check(earlier)
    second = first if on_heap else Call(ctx, name, algorithm)
    second.refill(2)
    before = paths(ctx, second.op)[algorithm]
    with unplanned():
        second.check(second(fresh=not on_heap))
    assert paths(ctx, second.op)[algorithm] == before + 1
    if not on_heap:
        first.check(earlier)


@pytest.mark.ranks(2)
def test_overlap_and_alignment_are_part_of_the_key(ctx):
    size = 5 * HIDDEN
    room = output(ctx, junk((3 * size,), torch.bfloat16))
    for seed, out_at in enumerate([2 * size, 0, 512, size + 1] * 2):
        xs = per_rank(ctx, (size,), seed=seed)
        x, out = room[:size].copy_(xs[ctx.rank]), room[out_at:][:size]
        assert symfuse.all_reduce(x, ctx, out=out) is out
        assert_same_bits(out, reference.reduce(xs))


@pytest.mark.ranks(1)
def test_an_empty_out_is_returned_whichever_it_is(ctx):
    x, other = (torch.empty(0, device=ctx.device) for _ in range(2))
    for out in (x, other, x):
        assert symfuse.all_reduce(x, ctx, out=out) is out


@pytest.mark.ranks(2)
def test_only_some_ranks_have_seen_the_key(ctx):
    for seed in range(3):
        xs = per_rank(ctx, (4, HIDDEN), seed=seed)
        x = place(ctx, xs[ctx.rank].T).T if ctx.rank == seed else mine(ctx, xs)
        assert_same_bits(symfuse.all_reduce(x, ctx), reference.reduce(xs))


@pytest.mark.ranks(2)
def test_values_that_are_equal_or_live_in_a_tensor(ctx):
    xs = per_rank(ctx, (4, HIDDEN))
    sizes = torch.tensor([1, 3])
    for _ in range(2):
        result = symfuse.reduce_scatter(mine(ctx, xs), ctx, sizes=sizes)
        assert_same_bits(result, reference.reduce(xs).split(sizes.tolist())[ctx.rank])
        sizes.copy_(sizes.flip(0))
    symfuse.reduce_scatter(mine(ctx, xs), ctx, dim=0)
    with pytest.raises(TypeError):
        symfuse.reduce_scatter(mine(ctx, xs), ctx, dim=0.0)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("shape", [None, (), (1,)], ids=str)
def test_a_static_scale_is_read_afresh(ctx, shape):
    x, weight = random((2, HIDDEN)), random((HIDDEN,), seed=1)
    for value in (0.5, 0.5, 0.25):
        with torch.inference_mode():
            scale = value if shape is None else torch.full(shape, value, device=ctx.device)
            quant = symfuse.Quant("fp8_static", scale)
            result = symfuse.all_reduce_rmsnorm(place(ctx, x), place(ctx, weight), ctx, quant=quant)
        y, _ = reference.rmsnorm(x, weight)
        expected = reference.quantize(y, Format("fp8_static", scale=value))
        assert_same_bits(result.values, expected[0])
        assert_same_bits(result.scales, expected[1])


@pytest.mark.ranks(1)
def test_the_padding_of_swizzled_scales_is_zeroed_every_time(ctx):
    x, fmt = random((3, HIDDEN)), Format("mxfp8", layout="swizzled")
    for _ in range(2):
        quant = symfuse.Quant("mxfp8", layout="swizzled")
        _, scales = symfuse.all_gather_quant(place(ctx, x), ctx, quant=quant)
        assert_same_bits(scales, reference.quantize(x, fmt)[1])


def two_of_a_key(kind, *args, **options):
    first, second = (kind(*args, **options, seed=seed) for seed in (1, 2))
    second.plans = first.plans
    return first, second


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "algorithm", "options"),
    [
        (Gather, "sequential", {"middle": (2,)}),
        (Gather, "staged", {}),
        (Scatter, "sequential", {}),
        (Scatter, "staged", {"middle": (2,)}),
        (Scatter, "overlapped", {}),
    ],
)
def test_other_gemms_of_the_same_key(ctx, kind, algorithm, options):
    first, second = two_of_a_key(kind, ctx, algorithm, [3, 2], bias=True, **options)
    with torch.inference_mode():
        earlier = first()
    with unplanned():
        second.check(second())
    first.check(earlier)


@pytest.mark.ranks(2)
def test_a_repeated_gather_returns_rows_of_its_own(ctx):
    calls = two_of_a_key(Gather, ctx, "staged", [3, 2])
    results = [calls[0](return_gathered=True)]
    with unplanned():
        results.append(calls[1](return_gathered=True))
    for call, (y, gathered) in zip(calls, results, strict=True):
        call.check(y)
        assert_same_bits(gathered, torch.cat([x.values for x in call.xs]))


@pytest.mark.ranks(2)
def test_a_repeated_gemm_ends_in_the_norm(ctx):
    first, second = two_of_a_key(Scatter, ctx, "sequential", [3, 2])
    weight = random((WIDTH,))
    first(norm_weight=place(ctx, weight))
    with unplanned():
        result = second(norm_weight=place(ctx, weight))
    assert_same_bits(result.values, reference.rmsnorm(second.expected, weight)[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "algorithm", "sizes", "options"),
    [
        (Gather, "overlapped", [3, 2], {}),
        (Gather, "staged", [3, 0], {}),
        pytest.param(Gather, "staged", [64, 64], {"depth": 256}, marks=pytest.mark.gpu),
        pytest.param(Scatter, "staged", [64, 64], {"depth": 256}, marks=pytest.mark.gpu),
    ],
)
def test_gemms_that_cannot_be_repeated(ctx, kind, algorithm, sizes, options):
    """They have counters, no rows, or on Hopper the tensor descriptors of an fp8 GEMM."""
    if options:
        need_fp8(ctx)
        options = {**options, "width": 256, "scaling": ("row", "row")}
    for call in two_of_a_key(kind, ctx, algorithm, sizes, **options):
        call.check(call())


@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", [Gather, Scatter])
def test_a_repeated_gemm_loses_no_gradient(ctx, kind):
    call = kind(ctx, "sequential", [3])
    call.weight = torch.nn.Parameter(call.weight)
    with torch.no_grad():
        call()
        with unplanned():
            call.check(call())
    for _ in range(2):
        (slope,) = torch.autograd.grad(call().sum(), call.weight)
        assert torch.equal(slope, call.x.sum(0).expand_as(slope))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_static_scale_replaces_the_scale_of_an_input(ctx, as_tensor):
    need_fp8(ctx)
    call = Scatter(ctx, "sequential", [1], scaling=("tensor", "row"))
    weight, scales = place(ctx, random((WIDTH,))), call.options["x_scales"]
    quant = symfuse.Quant("fp8_static", scales.new_full([1], 0.5) if as_tensor else 0.5)
    values = torch.empty(1, WIDTH, dtype=call.x.dtype, device=ctx.device)
    for _ in range(2):
        scales.fill_(2)
        assert call(norm_weight=weight, quant=quant, out=(values, scales)).scales.item() == 0.5


@pytest.mark.ranks(1)
def test_selective_checkpointing_of_a_new_key(new_context):
    ctx = new_context()
    x = torch.ones(2, 8, device=ctx.device)
    weight = torch.zeros_like(x, requires_grad=True)
    y = checkpoint(
        lambda: (symfuse.all_reduce(x, ctx) * weight).sin(),
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([]),
    )
    assert torch.equal(torch.autograd.grad(y.sum(), weight)[0], x)
