"""`symfuse bench soak` passes the real kernels, and catches what is wrong."""

import re
from unittest import mock

import pytest
import torch

import symfuse
from symfuse.bench import rank
from symfuse.bench.options import FLAWS, Options
from symfuse.bench.soak.run import soak
from symfuse.bench.soak.sequence import HEAP_SIZE, Rig, Sequence, Step
from symfuse.bench.soak.variants import VARIANTS, broken_variant
from symfuse.bench.team import Team


def outcome_of(ctx, variants, calls):
    *_, last = soak(ctx, Team(ctx), variants, calls, seed=0)
    return last


def command(ctx, **options):
    """The exit status, and what this rank printed."""
    with mock.patch("builtins.print") as printed:
        status = rank.main(Options(operations=["soak"], device=str(ctx.device), **options))
    return status, "\n".join(line for call in printed.call_args_list for line in call.args)


@pytest.mark.ranks(2)
def test_every_variant_passes(ctx):
    calls = 5000 if ctx.device.type == "cuda" else len(VARIANTS)
    status, text = command(ctx, total_calls=calls)
    assert status == 0
    assert ctx.rank or re.search(rf"\n{calls:,} calls .*: 0 wrong results$", text)


@pytest.mark.slow
@pytest.mark.ranks(1, 3)
def test_every_size_passes(new_context):
    calls = sum(len(variant.sizes) for variant in VARIANTS) + 10
    assert outcome_of(new_context(heap_size=HEAP_SIZE), VARIANTS, calls) == (calls, 0, 0, "")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("flaw", FLAWS)
def test_a_missing_barrier_is_caught(new_context, flaw):
    ctx = new_context(heap_size=HEAP_SIZE)
    outcome = outcome_of(ctx, (broken_variant(flaw),), 5000 if ctx.device.type == "cuda" else 100)
    assert outcome.wrong
    assert f"all_reduce ({flaw})" in outcome.first_wrong


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_broken_kernel_is_right_with_both_barriers(new_context):
    with (
        mock.patch("symfuse.bench.soak.sequence.FLAWS", ["intact"]),
        mock.patch("symfuse.bench.soak.variants.FLAWS", ["intact"]),
    ):
        outcome = outcome_of(new_context(heap_size=HEAP_SIZE), (broken_variant("intact"),), 20)
    assert outcome == (20, 0, 0, "")


@pytest.mark.ranks(2)
def test_one_wrong_bit_on_one_rank_fails_the_command_on_all(ctx):
    real = symfuse.all_reduce

    def all_reduce(x, ctx, out, algorithm):
        real(x, ctx, out=out, algorithm=algorithm)
        if ctx.rank == 1 and algorithm == "relayed":
            out.view(torch.int16)[-1, -1] ^= 1

    with mock.patch.object(symfuse, "all_reduce", all_reduce):
        status, text = command(ctx, total_calls=3)
    assert status == 1
    report = ": 1 wrong results\nThe first was call 2 on rank 1: all_reduce (relayed) of 1 row."
    assert ctx.rank or text.endswith(report)


@pytest.mark.ranks(1)
def test_a_result_left_from_the_run_before_is_wrong(new_context):
    rig = Rig(new_context(heap_size=HEAP_SIZE), seed=0)
    results = []

    def all_reduce(x, ctx, out, algorithm):
        results.append(x.clone())
        out.copy_(results[0])

    with mock.patch.object(symfuse, "all_reduce", all_reduce):
        sequence = Sequence(rig, [Step(VARIANTS[0], 1)] * 2)
    assert [sequence.run().tolist() for _ in range(2)] == [[False, True], [True, True]]
