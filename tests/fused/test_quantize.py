"""quantize and dequantize against the reference, bit for bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import symfuse
from tests import reference
from tests.formats import FORMATS, PLAIN_FORMATS, STATIC, as_quant, assert_same_quantized
from tests.reference import Format
from tests.reference.quant import GROUP_WIDTHS, steps
from tests.tensors import assert_same_bits, random

WIDTH = 1024  # most tests share it, and so share their compiled kernels
FNUZ = Format("fp8_per_token", dtype=torch.float8_e4m3fnuz)
DYNAMIC_FORMATS = [fmt for fmt in PLAIN_FORMATS if fmt != STATIC]


def check(x, fmt, device):
    quant = as_quant(fmt, device)
    expected = reference.quantize(x.cpu(), fmt)
    values, scales = symfuse.quantize(x.to(device), quant)
    assert_same_quantized((values, scales), expected)
    restored = symfuse.dequantize(values, scales, quant)
    assert_same_bits(restored, reference.dequantize(*expected, fmt))
    return restored.cpu(), steps(expected[1], fmt, x.shape)


def assert_within_a_step(restored, x, step, fmt):
    """Half a unit in the last place of the value's own format."""
    if fmt.name == "int8_per_token":
        bound = step * (0.5 + 2**-16)
    elif fmt.is_fp4:
        bound = torch.maximum(step / 4, x.abs() / 4)
    else:
        # A tie between subnormals is a whole half step off, and fp32 then rounds twice more.
        bound = torch.maximum(step * 2**-10 + x.abs().float() * 2**-23, x.abs() / 16)
    assert ((restored - x.float()).abs() <= bound).all()


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_format_and_layout(device, fmt):
    check(random((3, 43, 330)), fmt, device)  # two tiles of rows, and a short last group


@pytest.mark.parametrize("fmt", [*PLAIN_FORMATS, FNUZ, Format("fp8_static", 1.0)], ids=str)
def test_every_finite_bfloat16(device, fmt):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    x = torch.where(x.isfinite(), x, 0)
    # In order, a group holds neighbours; transposed, it spans many binades.
    check(torch.cat([x.view(-1, WIDTH), x.view(WIDTH, -1).T]), fmt, device)


@pytest.mark.parametrize("fmt", [*DYNAMIC_FORMATS, FNUZ, Format("fp8_static", 1.0)], ids=str)
def test_ties_and_their_neighbours(device, fmt):
    if fmt.is_fp4:
        grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    elif fmt.name == "int8_per_token":
        grid = torch.arange(128.0)
    else:
        grid = torch.arange(128, dtype=torch.uint8).view(fmt.dtype or torch.float8_e4m3fn).float()
        grid = grid[grid.isfinite()]
    ties = (grid[:-1] + grid[1:]) / 2
    near = torch.cat([ties, ties.nextafter(grid[:-1]), ties.nextafter(grid[1:])])
    x = grid[-1].repeat(2, WIDTH)  # the format's largest value in every group makes the scale 1
    x[:, 1 : 2 * len(near) : 2] = torch.stack([near, -near])
    _, step = check(x, fmt, device)
    assert (step == 1).all()


@pytest.mark.parametrize("fmt", DYNAMIC_FORMATS, ids=str)
def test_zero_rows_and_outlier_channels(device, fmt):
    x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0], x[1] = 0.0, -0.0
    x[2:, ::100] *= 40
    restored, step = check(x, fmt, device)
    assert step.isfinite().all()
    assert_within_a_step(restored, x, step, fmt)


@pytest.mark.parametrize(
    ("fmt", "shape", "dtype"),
    [
        (FORMATS[0], (2, 1), torch.float16),
        (FORMATS[0], (2, 32768), torch.bfloat16),
        (FORMATS[1], (129,), torch.float32),
        (FORMATS[3], (3, 7), torch.float16),
        (FORMATS[4], (2, 33), torch.float16),
        (FORMATS[5], (3, 2), torch.bfloat16),
        (FORMATS[6], (2, 7168), torch.float16),
    ],
    ids=str,
)
def test_extreme_widths(device, fmt, shape, dtype):
    check(random(shape, dtype), fmt, device)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_no_rows(device, fmt):
    check(random((0, WIDTH)), fmt, device)


def test_strided_and_misaligned_input(device):
    check(random((WIDTH, 3)).to(device).T, FORMATS[0], device)
    check(random((3, 2 * WIDTH)).to(device)[:, :WIDTH], FORMATS[0], device)
    check(random((3 * WIDTH + 1,)).to(device)[1:].view(3, WIDTH), FORMATS[0], device)


@pytest.mark.parametrize("fmt", DYNAMIC_FORMATS, ids=str)
def test_a_non_finite_value_spoils_its_own_group_only(device, fmt):
    quant = as_quant(fmt, device)
    clean = random((3, WIDTH))
    x = clean.clone()
    x[:, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    restored = symfuse.dequantize(*symfuse.quantize(x.to(device), quant), quant).cpu()
    width = GROUP_WIDTHS.get(fmt.name, WIDTH)
    assert not restored[:, :width].isfinite().any()
    expected = reference.dequantize(*reference.quantize(clean, fmt), fmt)
    assert_same_bits(restored[:, width:], expected[:, width:])


def test_a_static_scale_saturates_infinity_and_keeps_nan(device):
    x = torch.zeros(1, WIDTH, dtype=torch.bfloat16)
    x[0, :4] = torch.tensor([torch.inf, -torch.inf, 1e30, torch.nan])
    values, _ = symfuse.quantize(x.to(device), as_quant(STATIC, device))
    assert values.cpu().float()[0, :3].tolist() == [448, -448, 448]
    assert values.cpu().float()[0, 3].isnan()


@pytest.mark.parametrize("fmt", [STATIC, Format("nvfp4", 37.3)], ids=str)
def test_a_scale_tensor_is_read_at_each_call(device, fmt):
    x, scale = random((3, WIDTH)), torch.ones(1, device=device)
    quant = as_quant(fmt._replace(scale=scale), device)
    for value in (fmt.scale, 3 * fmt.scale):
        scale.fill_(value)
        expected = reference.quantize(x, fmt._replace(scale=value))
        assert_same_quantized(symfuse.quantize(x.to(device), quant), expected)


def test_a_name_stands_for_its_defaults(device):
    x = random((3, WIDTH))
    expected = reference.quantize(x, Format("int8_per_token"))
    assert_same_quantized(symfuse.quantize(x.to(device), "int8_per_token"), expected)


@pytest.mark.parametrize("fmt", DYNAMIC_FORMATS, ids=str)
@given(
    shape=st.tuples(st.integers(1, 4), st.sampled_from([2, 130, WIDTH])),
    magnitude=st.integers(-140, 115),
    planted=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=2),
    seed=st.integers(0, 2**16),
)
def test_any_magnitude_matches_the_reference(device, fmt, shape, magnitude, planted, seed):
    x = (random(shape, torch.float64, seed) * 2.0**magnitude).float()
    x[0, : len(planted)] = torch.tensor(planted)
    check(x, fmt, device)


@pytest.mark.parametrize("fmt", DYNAMIC_FORMATS, ids=str)
@given(seed=st.integers(0, 2**16))
def test_a_round_trip_stays_within_a_step(device, fmt, seed):
    quant = as_quant(fmt, device)
    x = random((2, WIDTH), seed=seed)
    values, scales = symfuse.quantize(x.to(device), quant)
    restored = symfuse.dequantize(values, scales, quant).cpu()
    assert_within_a_step(restored, x, steps(scales.cpu(), fmt, x.shape), fmt)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "fp7"}, "fp7"),
        ({"name": "fp8_static"}, "scale"),
        ({"name": "fp8_static", "scale": 0.0}, "scale"),
        ({"name": "fp8_static", "scale": float("nan")}, "scale"),
        ({"name": "fp8_static", "scale": torch.ones(2)}, "scale"),
        ({"name": "fp8_per_token", "scale": 1.0}, "scale"),
        ({"name": "fp8_per_token", "layout": "swizzled"}, "layout"),
        ({"name": "fp8_per_group", "group": 48}, "power of two"),
        ({"name": "mxfp8", "group": 32}, "option of fp8_per_group"),
        ({"name": "mxfp8", "layout": "diagonal"}, "layout"),
        ({"name": "int8_per_token", "ue8m0": True}, "ue8m0"),
        ({"name": "fp8_per_token", "dtype": torch.float8_e5m2}, "dtype"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        symfuse.Quant(**options)


@pytest.mark.parametrize(
    ("shape", "dtype", "name", "cause"),
    [
        ((2, 8), torch.int32, "fp8_per_token", "int32"),
        ((2, 8), torch.float64, "fp8_per_token", "float64"),
        ((2, 32769), torch.bfloat16, "fp8_per_token", "32768"),
        ((2, 7), torch.bfloat16, "mxfp4", "fp4"),
        ((2, 8), torch.bfloat16, "fp7", "fp7"),
    ],
    ids=str,
)
def test_bad_inputs_are_refused(device, shape, dtype, name, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        symfuse.quantize(torch.zeros(shape, dtype=dtype, device=device), name)


def test_dequantize_refuses_parts_that_do_not_belong_together(device):
    values, scales = symfuse.quantize(random((3, WIDTH)).to(device), "int8_per_token")
    with pytest.raises((ValueError, TypeError), match="scales"):
        symfuse.dequantize(values, scales[:2], "int8_per_token")
    with pytest.raises((ValueError, TypeError), match="values"):
        symfuse.dequantize(values.float(), scales, "int8_per_token")
