"""After `warm_up`, no row count needs another kernel."""

from unittest import mock

import pytest
import torch

import symfuse
from symfuse.runtime.launch import kernels
from symfuse.runtime.launch.parameters import flatten
from tests.offline import offline_context

MOST = 300


@pytest.mark.parametrize(
    ("world_size", "on_heap", "hidden", "gpu"),
    [
        (2, True, 7168, {}),
        (3, False, 7168, {}),
        (8, True, 7168, {}),
        (8, False, 7168, {}),
        (4, True, 5376, {"programs": 33, "sharing": 4}),  # Only 33 rows take one shot.
    ],
)
def test_no_row_count_needs_another_kernel(world_size, on_heap, hidden, gpu):
    variants, counts = set(), []

    def note(kernel, args, constants, arch, threads):
        variants.add((kernel, threads, flatten(args, [], []), *constants.items()))

    with (
        offline_context("sm_90", world_size, **gpu) as (ctx, _),
        mock.patch.object(kernels, "build", note),
    ):
        x = (ctx.empty if on_heap else torch.empty)((MOST, hidden), dtype=torch.bfloat16)
        weight = torch.empty(hidden, dtype=x.dtype)

        def step(rows):
            counts.append(rows)
            symfuse.all_reduce(x[:rows], ctx)
            symfuse.all_reduce_rmsnorm(x[:rows], weight, ctx, quant="fp8_per_group")
            symfuse.reduce_scatter_rmsnorm(
                x[:rows], weight, ctx, quant="fp8_per_token", gather=True
            )

        symfuse.warm_up(step, ctx, max_rows=MOST)
        assert max(counts) == MOST and len(counts) < MOST // 3
        loaded = set(variants)
        for rows in range(1, MOST + 1):
            step(rows)
    assert variants == loaded and 3 < len(loaded) <= 20


def test_bad_arguments():
    with offline_context("sm_90", 2) as (ctx, _):
        with pytest.raises(TypeError, match="function of the number of rows"):
            symfuse.warm_up(ctx, print, max_rows=1)
        with pytest.raises(TypeError, match="Context"):
            symfuse.warm_up(print, None, max_rows=1)
        with pytest.raises(ValueError, match="max_rows"):
            symfuse.warm_up(print, ctx, max_rows=0)
