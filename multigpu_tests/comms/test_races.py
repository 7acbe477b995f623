"""Calls back to back with ranks out of step. Nothing is checked until all have been queued."""

import random

import pytest
import torch

import symfuse
from multigpu_tests.calls import PATHS, Call
from multigpu_tests.helpers import delay, on
from tests.tensors import assert_same_bits, junk


def repeats(ctx):
    """A GPU can afford more attempts, and only there can a fence be missed."""
    return 10 if ctx.device.type == "cuda" else 1


def run_out_of_step(ctx, calls):
    own = random.Random(ctx.rank)
    results = []
    for call in calls:
        if own.random() < 0.3:
            delay(ctx, own.random())
        results.append([result.clone() for result in call()])
        # A peer that still reads this input, or still writes this output, now shows.
        for tensor in (call.x, *call.outs):
            tensor.view(torch.uint8).fill_(0x33)
    for call, result in zip(calls, results, strict=True):
        call.check(result)


@pytest.mark.parametrize("count", [on(2, 20), on(3, 16), on(4, 10, slow=True), on(8, 4)])
def test_any_call_may_follow_any_other(ctx, count):
    shared = random.Random(ctx.world_size)
    calls = []
    for seed in range(count * repeats(ctx)):
        name, algorithm = shared.choice(PATHS)
        rows = shared.choice([1, 2, 7] if algorithm in ("packets", "relayed") else [1, 7, 70])
        calls.append(Call(ctx, name, algorithm, rows=rows, seed=seed))
    run_out_of_step(ctx, calls)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "reduce_scatter_rmsnorm"])
def test_small_calls_between_large_ones(new_context, name):
    ctx = new_context(heap_size="2MiB", programs=3)
    sizes = [(300, "streamed"), (1, "streamed"), (1, None), (40, "streamed"), (2, None)]
    sizes *= repeats(ctx)
    calls = [
        Call(ctx, name, algorithm, rows=rows, seed=seed)
        for seed, (rows, algorithm) in enumerate(sizes)
    ]
    run_out_of_step(ctx, calls)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["packets", "streamed"])
def test_a_source_cannot_run_ahead_of_a_slow_receiver(ctx, algorithm):
    calls = [Call(ctx, "broadcast", algorithm, seed=seed) for seed in range(5 * repeats(ctx))]
    for call in calls:
        if ctx.rank == 0:
            delay(ctx)
        call()
    for call in calls:
        call.check(call.outs)


@pytest.mark.ranks(3)
def test_the_first_call_may_come_at_once(new_context):
    for algorithm in ("packets", "streamed") * 2:
        with new_context(heap_size="4MiB") as ctx:
            call = Call(ctx, "all_reduce", algorithm)
            call.check(call())


@pytest.mark.gpu
@pytest.mark.ranks(2, 4, 8)
def test_thousands_of_small_reductions_with_a_delayed_rank(ctx):
    count = 2000
    # Small integers, whose sum is exact, made alike on every rank's device.
    generator = torch.Generator(ctx.device).manual_seed(0)
    shape = (ctx.world_size, count, 1, 4096)
    data = torch.randint(-16, 16, shape, generator=generator, device=ctx.device, dtype=torch.int8)
    xs = data[ctx.rank].bfloat16().unbind()
    outs = junk(shape[1:], torch.bfloat16, ctx.device)
    shared = random.Random(0)
    for step, (x, out) in enumerate(zip(xs, outs.unbind(), strict=True)):
        if step % 200 == 0:
            # The host is slower than these kernels. Let a queue build up, so that they touch.
            delay(ctx, 50)
        if shared.randrange(4 * ctx.world_size) == ctx.rank:
            delay(ctx, 0.1)
        symfuse.all_reduce(x, ctx, out=out)
    assert_same_bits(outs, data.sum(0, dtype=torch.int16).bfloat16())
