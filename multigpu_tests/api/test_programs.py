"""Seeded random programs give the references' bits. A failure lists the calls that led to it."""

import pytest

from multigpu_tests.helpers import on, spread
from multigpu_tests.programs import FEW_VARIANTS, Palette, Program


def run_program(new_context, seed, length):
    ctx = new_context(heap_size="64MiB", programs=1 + seed % 3)
    if ctx.device.type == "cuda":
        Program(ctx, seed, 4 * length, FEW_VARIANTS).run_and_check()
    else:
        Program(ctx, seed, length, Palette()).run_and_check()


@pytest.mark.parametrize("seed", [on(2, 0), on(2, 1), on(3, 2)])
def test_a_short_program(new_context, seed):
    run_program(new_context, seed, 8)


@pytest.mark.slow
@pytest.mark.parametrize("seed", spread(range(100, 116), over=(2, 3, 1, 2, 4, 2, 3, 8)))
def test_a_long_program(new_context, seed):
    run_program(new_context, seed, 30)
