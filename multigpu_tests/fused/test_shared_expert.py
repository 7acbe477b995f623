"""shared_expert on several ranks."""

import pytest
import torch

import symfuse
from multigpu_tests.helpers import delay, guarded, on, paths, place
from multigpu_tests.runtime.test_faults import assert_faults, assert_poisoned
from tests.experts import normal, random_model
from tests.tensors import assert_same_bits

HIDDEN = 160
LARGE = [pytest.mark.gpu, pytest.mark.ranks(1, 2, 3, 8)]


def small_model(ctx, quant=None, **options):
    return random_model(ctx.device, quant, **{"hidden": HIDDEN, "inner": 32} | options)


def own_rows(ctx, rows):
    return slice(*symfuse.shard_range(rows, ctx.world_size, ctx.rank))


@pytest.mark.parametrize("rows", [on(1, 3), on(2, 0), on(3, 7), on(4, 2)])
def test_a_sum_over_ranks_counts_each_row_once(ctx, rows):
    model, x = small_model(ctx), normal((rows, HIDDEN))
    part = symfuse.shared_expert(place(ctx, x), model.experts, ctx)
    assert part.count_nonzero() == part[own_rows(ctx, rows)].count_nonzero()
    model.assert_close(symfuse.all_reduce(part, ctx), model.exact(x).sum(0))
    assert paths(ctx, "shared_expert")["local"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("misaligned", [False, True])
def test_it_adds_into_its_own_rows_of_out(ctx, misaligned):
    model = small_model(ctx, hidden=37)
    x, routed, own = normal((5, 37)), normal((5, 37), seed=1), own_rows(ctx, 5)
    with guarded(ctx, routed, misaligned=misaligned) as out:
        out.copy_(routed)
        strided = place(ctx, x.T).T
        assert symfuse.shared_expert(strided, model.experts, ctx, out=out) is out
    model.assert_close(out[own], (routed + model.exact(x).sum(0))[own])
    routed[own] = out[own]
    assert_same_bits(out, routed)


@pytest.mark.parametrize(
    ("rows", "hidden", "quant"),
    [
        on(1, 3, 160, None),
        on(2, 0, 160, None),
        on(2, 131, 264, None),
        on(3, 7, 160, "fp8_per_block"),
        on(8, 3, 37, None),
        *(pytest.param(1100, 2880, q, marks=LARGE) for q in (None, "fp8_per_channel")),
    ],
)
def test_gather_adds_all_rows_on_every_rank(ctx, rows, hidden, quant):
    model, x = small_model(ctx, quant, hidden=hidden), normal((rows, hidden))
    routed = normal(x.shape, seed=1) / 64
    delay(ctx, ctx.rank == 1)
    with guarded(ctx, routed) as out:
        symfuse.shared_expert(place(ctx, x), model.experts, ctx, out=out.copy_(routed), gather=True)
    if quant == "fp8_per_channel":
        model.check_in_stages(x, out, routed)
    else:
        model.assert_close(out, routed + model.exact(x).sum(0))
    assert_same_bits(symfuse.broadcast(out.clone(), ctx), out.cpu())


@pytest.mark.ranks(2)
def test_gather_fits_its_tiles_to_a_small_workspace(new_context):
    ctx = new_context(heap_size="1MiB", programs=8)  # Staging buffers of 8 KiB.
    model, x = small_model(ctx, count=1, dtype=torch.float32), normal((40, HIDDEN), torch.float32)
    result = symfuse.shared_expert(place(ctx, x), model.experts, ctx, gather=True)
    model.assert_close(result, model.exact(x).sum(0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("quant", "weights", "smooth"),
    [
        ("fp8_per_token", "fp8_per_channel", False),
        (symfuse.Quant("fp8_per_group", layout="column_major"), "fp8_per_block", False),
        ("fp8_per_group", "fp8_per_channel", False),
        (symfuse.Quant("fp8_static", 0.02), "fp8_per_tensor", False),
        ("int8_per_token", "int8_per_channel", True),
        ("int8_per_token", None, False),
    ],
)
def test_it_takes_what_the_fused_norm_leaves(ctx, quant, weights, smooth):
    model = small_model(ctx, weights, smooth=smooth)
    x, gain = place(ctx, normal((3, HIDDEN))), place(ctx, normal((HIDDEN,), seed=1))
    normed = symfuse.all_reduce_rmsnorm(x, gain, ctx, quant=quant)
    result = symfuse.shared_expert(normed.values, model.experts, ctx, x_scales=normed.scales)
    meant, own = symfuse.dequantize(normed.values, normed.scales, quant).cpu(), own_rows(ctx, 3)
    model.assert_close(result[own], model.exact(meant, normed.values.dtype).sum(0)[own])


@pytest.mark.ranks(2)
def test_bad_arguments_leave_the_context_usable(ctx):
    model, x = small_model(ctx), place(ctx, normal((4, HIDDEN)))
    values, scales = symfuse.quantize(x, "int8_per_token")
    for changes, error, message in [
        ({"x": x[:, 1:]}, ValueError, r"must be \[M, 160\]"),
        ({"x": x.half()}, TypeError, "bfloat16 weights, but the activations are torch.float16"),
        ({"experts": (x, x)}, TypeError, "must be a symfuse.Experts"),
        ({"out": x[1:]}, ValueError, "out has shape"),
        ({"out": x.float()}, TypeError, "out has dtype"),
        ({"x_scales": scales}, ValueError, "takes no x_scales"),
        ({"x": values}, ValueError, "needs x_scales"),
        ({"x": values, "x_scales": scales[1:]}, ValueError, r"must be \[1\] or \[4, 1\]$"),
    ]:
        with pytest.raises(error, match=message):
            symfuse.shared_expert(**{"x": x, "experts": model.experts} | changes, ctx=ctx)
    exact = x.cpu() + model.exact(x.cpu()).sum(0)
    model.assert_close(symfuse.shared_expert(x, model.experts, ctx, out=x, gather=True), exact)


@pytest.mark.ranks(2)
def test_ranks_that_disagree_on_a_gather_get_nan(new_context):
    ctx = new_context()
    experts, x = small_model(ctx).experts, place(ctx, normal((3 + ctx.rank, HIDDEN)))
    out = torch.zeros_like(x)
    message = assert_faults(
        ctx,
        symfuse.MismatchError,
        lambda: symfuse.shared_expert(x, experts, ctx, out=out, gather=True),
    )
    assert "shared_expert" in message
    assert_poisoned([out])


@pytest.mark.gpu
@pytest.mark.ranks(2, 8)
def test_a_graph_replays_with_new_rows(ctx):
    model, x = small_model(ctx, "fp8_per_block"), place(ctx, normal((20, HIDDEN)))
    symfuse.shared_expert(x, model.experts, ctx, gather=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = symfuse.shared_expert(x, model.experts, ctx, gather=True)
    for seed in range(1, 4):
        x.copy_(normal(x.shape, seed=seed))
        graph.replay()
        model.assert_close(result, model.exact(x.cpu()).sum(0))
