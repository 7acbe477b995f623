"""reduce_scatter_rmsnorm, all_reduce_rmsnorm and all_gather_quant."""

import contextlib
from unittest import mock

import pytest
import torch

import symfuse
from multigpu_tests.calls import ALL, HIDDEN, own_rows
from multigpu_tests.helpers import mine, on, output, per_rank, place, spread
from symfuse.runtime.launch import kernels
from tests import reference
from tests.formats import FORMATS, PER_TOKEN, STATIC, as_quant, assert_same_quantized
from tests.reference import Format
from tests.tensors import assert_same_bits, random

# reduce_scatter_rmsnorm without and with its gather, and all_reduce_rmsnorm
NORMS = ["scatter", "gather", "all_reduce"]


def check_norm(
    ctx, norm, xs, *, fmt=None, weight=None, residual="random", in_place=False, **options
):
    """Run a fused norm, and compare all its results with the reference's. Returns them."""
    total = reference.reduce(xs)
    weight = random(total.shape[-1:], total.dtype, seed=98) if weight is None else weight
    if isinstance(residual, str):
        residual = random(total.shape, total.dtype, seed=99)
    formula = {key: options[key] for key in ("eps", "weight_offset") if key in options}
    y, h = reference.rmsnorm(total, weight, residual, **formula)
    textbook = reference.rmsnorm_float64(h, weight, **formula)
    # Half a unit for the last rounding, and a few of fp32's for the steps before it.
    info = torch.finfo(y.dtype)
    assert (
        (y - textbook).abs() <= textbook.abs().clamp(min=info.tiny) * (info.eps / 2 + 2**-21)
    ).all()

    function = symfuse.all_reduce_rmsnorm
    if norm != "all_reduce":
        function, options["gather"] = symfuse.reduce_scatter_rmsnorm, norm == "gather"
        y, h = y if norm == "gather" else own_rows(ctx, y), own_rows(ctx, h)
        residual = None if residual is None else own_rows(ctx, residual)
    given = None if residual is None else place(ctx, residual)
    direct = options.get("algorithm") == "direct"
    expected = reference.quantize(y, fmt) if fmt else y
    if direct:
        options["out"] = heap_outputs(ctx, expected) if fmt else output(ctx, y, heap=True)
    result = function(
        mine(ctx, xs, heap=direct),
        place(ctx, weight),
        ctx,
        residual=given,
        residual_out=given if in_place else None,
        quant=as_quant(fmt, ctx.device),
        **options,
    )

    assert_same_bits(result.residual, h)
    if in_place:
        assert result.residual is given
    elif given is not None:
        assert_same_bits(given, residual)
    if options.get("keep_normed"):
        assert_same_bits(result.normed, y)
    else:
        assert result.normed is None
    if fmt:
        assert_same_quantized((result.values, result.scales), expected)
    else:
        assert_same_bits(result.values, y)
        assert result.scales is None
    return result


def heap_outputs(ctx, quantized):
    """Junk on the heap, laid out as the reference's values and scales are."""
    values, scales = quantized
    span = scales.new_empty(scales.untyped_storage().nbytes() // scales.element_size())
    room = output(ctx, span, heap=True)
    return output(ctx, values, heap=True), room.as_strided(scales.shape, scales.stride())


@pytest.mark.parametrize("fmt", spread(FORMATS, over=(2, 3, 4)), ids=str)
def test_reduce_scatter_rmsnorm_in_every_format(ctx, fmt):
    xs = per_rank(ctx, (7, HIDDEN))
    for algorithm in ("streamed", "direct"):
        check_norm(ctx, "gather", xs, fmt=fmt, algorithm=algorithm)
    check_norm(ctx, "gather", [x[:3] for x in xs], fmt=fmt, algorithm="packets")


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.ranks(1)
def test_every_format_without_the_gather(ctx, fmt):
    check_norm(ctx, "scatter", per_rank(ctx, (3, HIDDEN)), fmt=fmt)


@pytest.mark.parametrize("fmt", spread(FORMATS, over=(4, 2, 3)), ids=str)
def test_all_reduce_rmsnorm_in_every_format(ctx, new_context, fmt):
    for rows, algorithm in ((2, "packets"), (2, "relayed"), (3, "streamed"), (3, "one_shot")):
        check_norm(ctx, "all_reduce", per_rank(ctx, (rows, HIDDEN)), fmt=fmt, algorithm=algorithm)
    xs = per_rank(ctx, (3, HIDDEN))
    with one_two_shot_kernel():
        check_norm(new_context(programs=1), "all_reduce", xs, fmt=fmt, algorithm="streamed")


@contextlib.contextmanager
def one_two_shot_kernel():
    """`all_reduce_rmsnorm` must be one kernel."""
    with mock.patch.object(kernels, "bind", wraps=kernels.bind) as launch:
        yield
    names = [call.args[0].__name__ for call in launch.call_args_list]
    assert [name for name in names if name != "_meet_kernel"] == ["_two_shot_norm_kernel"]


@pytest.mark.parametrize(
    ("algorithm", "rows", "hidden", "fmt"),
    [
        on((2, 8), "direct", 15, 7168, STATIC),  # the last chunk is a row short
        on(3, "streamed", 11, 7168, PER_TOKEN),
        on((2, 4), "streamed", 71, 2880, None),  # a chunk ends in mid-tile
        on(4, "streamed", 1, 5, None),  # a rank has nothing to sum
        on(2, "streamed", 3, 16384, PER_TOKEN),  # registers hold one row
        on(3, "direct", 170, 1001, Format("fp8_per_group", layout="column_major")),
    ],
    ids=str,
)
def test_many_rows_are_normalised_from_the_staging_buffers(
    new_context, algorithm, rows, hidden, fmt
):
    ctx = new_context(programs=2, heap_size="4MiB")  # so that a shard takes several rounds
    options = {"fmt": fmt, "in_place": True, "keep_normed": True, "algorithm": algorithm}
    with one_two_shot_kernel():
        check_norm(ctx, "all_reduce", per_rank(ctx, (rows, hidden)), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "fmt"),
    [
        *spread([(2880, fmt) for fmt in (None, *FORMATS)], over=(2,)),
        on((1, 4, 8), 7168, PER_TOKEN),
        on(8, 2881, None),
        on(2, 16384, STATIC),
    ],
    ids=str,
)
def test_a_decode_row_is_split_among_programs(new_context, hidden, fmt):
    ctx = new_context(programs=8)
    for seed, rows in enumerate([1, 1, 2]):
        xs = per_rank(ctx, (rows, hidden), seed=seed)
        for algorithm in ("packets", "relayed"):
            check_norm(ctx, "all_reduce", xs, fmt=fmt, in_place=True, algorithm=algorithm)
        xs = per_rank(ctx, (max(rows * ctx.world_size - 1, 1), hidden), seed=seed)
        check_norm(ctx, "gather", xs, fmt=fmt, in_place=True, algorithm="packets")


@pytest.mark.parametrize("fmt", spread(FORMATS, over=(3, 4, 2)), ids=str)
def test_all_gather_quant_in_every_format(ctx, fmt):
    sizes = [1, 5, 0, 1][: ctx.world_size]
    whole = random((sum(sizes), HIDDEN))
    x, quant = mine(ctx, whole.split(sizes)), as_quant(fmt, ctx.device)
    expected = reference.quantize(whole, fmt)
    assert_same_quantized(symfuse.all_gather_quant(x, ctx, quant=quant, sizes=sizes), expected)
    out = heap_outputs(ctx, expected)
    symfuse.all_gather_quant(x, ctx, quant=quant, sizes=sizes, out=out, algorithm="direct")
    assert_same_quantized(out, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fmt",
    [Format("mxfp4", layout="swizzled"), Format("fp8_per_group", layout="column_major")],
    ids=str,
)
def test_a_scale_layout_spans_the_rows_of_all_ranks(ctx, fmt):
    xs = per_rank(ctx, (3, 23, HIDDEN))  # two ranks' rows overflow a tile of 128
    result = symfuse.all_gather_quant(mine(ctx, xs), ctx, quant=as_quant(fmt, ctx.device))
    assert_same_quantized(result, reference.quantize(torch.cat(xs), fmt))
    check_norm(ctx, "gather", per_rank(ctx, (6, 23, HIDDEN)), fmt=fmt)
    check_norm(ctx, "scatter", per_rank(ctx, (7, HIDDEN)), fmt=fmt)


@pytest.mark.parametrize(
    ("norm", "hidden", "dtype", "fmt"),
    [
        on(1, "gather", 1, torch.float32, PER_TOKEN),
        on(3, "all_reduce", 1, torch.bfloat16, None),
        on(4, "scatter", 1001, torch.float16, Format("fp8_per_group")),
        on(1, "all_reduce", 1001, torch.float32, None),
        on((3, 6), "gather", 2880, torch.bfloat16, Format("mxfp4")),
        on(3, "all_reduce", 2880, torch.float16, PER_TOKEN),
        on((2, 4, 8), "gather", 7168, torch.bfloat16, PER_TOKEN),
        on((2, 4, 8), "all_reduce", 7168, torch.bfloat16, STATIC),
        on(8, "scatter", 7168, torch.float32, None),
        on(2, "gather", 32768, torch.bfloat16, None),
        on(4, "all_reduce", 32768, torch.float16, PER_TOKEN),
    ],
    ids=str,
)
def test_hidden_sizes_and_dtypes(ctx, norm, hidden, dtype, fmt):
    check_norm(ctx, norm, per_rank(ctx, (3, hidden), dtype), fmt=fmt)


@pytest.mark.parametrize("norm", spread(NORMS, over=(3, 2, 2)))
@pytest.mark.parametrize("shape", [(HIDDEN,), (2, 1, 3, HIDDEN), (2, 0, HIDDEN)], ids=str)
def test_leading_dimensions(ctx, norm, shape):
    check_norm(ctx, norm, per_rank(ctx, shape), fmt=PER_TOKEN)


@pytest.mark.parametrize("norm", spread(NORMS, over=(8, 4, 8)))
def test_gemma_with_an_fp32_weight(ctx, norm):
    weight = random((HIDDEN,), torch.float32) / 64  # 1 + weight would lose these bits in bf16
    xs = per_rank(ctx, (3, HIDDEN))
    check_norm(ctx, norm, xs, fmt=PER_TOKEN, weight=weight, weight_offset=1.0, eps=0.25)


@pytest.mark.ranks(1)
def test_gemma_adds_its_one_in_fp32(ctx):
    weight = random((HIDDEN,)) / 64
    check_norm(ctx, "all_reduce", per_rank(ctx, (3, HIDDEN)), weight=weight, weight_offset=1.0)


NORM_PATHS = [(norm, algorithm) for norm in NORMS for algorithm in ALL[norm == "gather" :]]


@pytest.mark.parametrize(("norm", "algorithm"), spread(NORM_PATHS, over=(4, 3)))
def test_residual_in_place_and_the_unquantized_norm(ctx, norm, algorithm):
    xs = per_rank(ctx, (5, HIDDEN))
    check_norm(ctx, norm, xs, fmt=PER_TOKEN, in_place=True, keep_normed=True, algorithm=algorithm)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("norm", NORMS)
def test_no_residual_is_a_zero_residual(ctx, norm):
    xs = per_rank(ctx, (5, HIDDEN))
    without = check_norm(ctx, norm, xs, residual=None, keep_normed=True)
    with_zeros = check_norm(ctx, norm, xs, residual=torch.zeros_like(xs[0]))
    assert_same_bits(without.values, with_zeros.values)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("algorithm", "rows"), [*((name, 5) for name in ALL), ("direct", 125), ("streamed", 125)]
)
def test_the_norm_may_overwrite_its_input(new_context, algorithm, rows):
    ctx, shape = new_context(programs=2, heap_size="1MiB"), (rows, HIDDEN)
    xs, weight, residual = per_rank(ctx, shape), random((HIDDEN,)), random(shape)
    x, h = mine(ctx, xs, algorithm == "direct"), place(ctx, residual)
    symfuse.all_reduce_rmsnorm(
        x, place(ctx, weight), ctx, residual=h, residual_out=h, out=x, algorithm=algorithm
    )
    expected = reference.rmsnorm(reference.reduce(xs), weight, residual)
    assert_same_bits(x, expected[0])
    assert_same_bits(h, expected[1])


@pytest.mark.ranks(2)
def test_strided_weight_and_residual(ctx):
    xs, weight, residual = per_rank(ctx, (5, HIDDEN)), random((HIDDEN, 2)), random((HIDDEN, 5))
    h = place(ctx, residual).T
    result = symfuse.all_reduce_rmsnorm(
        mine(ctx, xs), place(ctx, weight)[:, 0], ctx, residual=h, residual_out=h
    )
    expected = reference.rmsnorm(reference.reduce(xs), weight[:, 0], residual.T)
    assert_same_bits(result.values, expected[0])
    assert_same_bits(h, expected[1])


@pytest.mark.ranks(2)
def test_two_ranks_take_many_heap_rows_in_pairs(new_context):
    ctx = new_context(programs=1)
    xs = per_rank(ctx, (9, 7168))  # a rank's last pair is half empty
    check_norm(ctx, "gather", xs, fmt=PER_TOKEN, algorithm="direct")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("norm", ["gather", "all_reduce"])
def test_a_rows_bits_do_not_depend_on_its_batch(ctx, norm):
    xs = per_rank(ctx, (150, HIDDEN), torch.float32)  # in fp32, no rounding hides a change of order
    whole = check_norm(ctx, norm, xs, residual=None).values
    for rows in (slice(149, 150), slice(3, 12)):
        part = check_norm(ctx, norm, [x[rows] for x in xs], residual=None).values
        assert_same_bits(part, whole[rows])


@pytest.mark.ranks(2)
def test_zero_rows_and_outlier_channels(ctx):
    xs = per_rank(ctx, (3, HIDDEN))
    for x in xs:
        x[0] = 0
        x[1:, ::100] *= 40
    result = check_norm(ctx, "gather", xs, fmt=PER_TOKEN, residual=torch.zeros_like(xs[0]))
    assert result.scales.isfinite().all()
    assert not result.values[0].float().any()


@pytest.mark.ranks(2)
def test_a_nan_spoils_its_own_row_only(ctx):
    xs, weight = per_rank(ctx, (3, HIDDEN)), random((HIDDEN,))
    xs[1][1, 9] = torch.nan
    result = symfuse.all_reduce_rmsnorm(mine(ctx, xs), place(ctx, weight), ctx)
    expected, _ = reference.rmsnorm(reference.reduce(xs), weight)
    assert_same_bits(result.values, expected, any_nan=True)


@pytest.mark.parametrize(
    ("norm", "algorithm", "shape", "fmt"),
    [
        on(2, "all_reduce", "packets", (2, 1100), PER_TOKEN),
        on(2, "all_reduce", "streamed", (9, 2100), None),  # One kernel.
        on(2, "all_reduce", "relayed", (3, 40), None),
        on(3, "all_reduce", "one_shot", (3, 40), None),
        on(2, "gather", "direct", (3, 40), PER_TOKEN),
        on(3, "gather", "packets", (2, 40), None),
    ],
)
def test_an_fp32_residual_stays_in_fp32(ctx, norm, algorithm, shape, fmt):
    options = {"residual": random(shape, torch.float32, 99), "algorithm": algorithm}
    result = check_norm(ctx, norm, per_rank(ctx, shape), fmt=fmt, in_place=True, **options)
    assert result.residual.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("group", [16, 64, 256])
@pytest.mark.parametrize(("norm", "algorithm"), [("gather", "packets"), ("gather", "streamed")])
def test_fp8_groups_of_other_sizes(ctx, norm, algorithm, group):
    fmt = Format("fp8_per_group", ue8m0=group == 256, group=group)
    check_norm(ctx, norm, per_rank(ctx, (3, 1100)), fmt=fmt, algorithm=algorithm)
