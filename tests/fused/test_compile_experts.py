"""The experts' kernels build for every listed GPU, and reach its matrix units."""

import re

import pytest
import torch

from symfuse import shared_expert
from symfuse.fused.moe.experts import Experts
from symfuse.runtime.arch import ARCHITECTURES
from symfuse.runtime.errors import UnsupportedDeviceError
from tests.experts import run_routed
from tests.offline import offline_context

HIDDEN, INNER = 7168, 2048
MATRIX_UNITS = {"sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}
MATRIX_UNITS |= {"sm_80": "mma.sync", "sm_89": "mma.sync", "gfx950": "v_mfma"}


def empty_experts(kind, fp8):
    def layer(name, rows, width):
        dtype, packed, scale_shape = {
            "bf16": (torch.bfloat16, 1, None),
            "int8": (torch.int8, 1, (2,)),
            "channel": (fp8, 1, (2, rows, 1)),
            "block": (fp8, 1, (2, rows // 128, width // 128)),
            "mxfp4": (torch.uint8, 2, (2, rows, width // 32)),
        }[kind]
        scale = scale_shape and torch.empty(scale_shape, dtype=dtype if packed > 1 else None)
        return {name: torch.empty(2, rows, width // packed, dtype=dtype), f"{name}_scale": scale}

    return Experts(**layer("w1", 2 * INNER, HIDDEN), **layer("w2", HIDDEN, INNER))


def check_kernels(arch, kind, rows, use):
    experts = empty_experts(kind, ARCHITECTURES[arch].fp8)
    x = torch.empty(2, rows, HIDDEN, dtype=torch.bfloat16)
    with offline_context(arch, 2) as (ctx, built):
        if use == "routed":
            run_routed(x, torch.empty(2, dtype=torch.int32), experts, dtype=x.dtype)
        else:
            shared_expert(x.flatten(0, 1), experts, ctx, gather=use == "gather")
    assert len(built) == (2 if kind in ("bf16", "mxfp4") else 4) + (use == "local")
    for kernel in built:
        assert kernel.spilled == 0
        assert kernel.kernel.metadata.shared <= ARCHITECTURES[arch].shared_kib << 10
        if kernel.kernel.name in ("_convert_kernel", "_sum_kernel"):
            assert re.search(r"ld\.global\.v4\.b32|load_dwordx4", kernel.assembly)
        else:  # A pipelined 16-byte copy, or AMD's widest load.
            assert re.search(r"cp\.async\.cg.*, 0x10|load(_lds)?_dwordx4", kernel.assembly)
            units = MATRIX_UNITS[arch]
            padded = arch == "sm_90" and kind not in ("bf16", "mxfp4")
            if rows < 64 and arch.startswith("sm_") and not padded:
                units = "mma.sync"
            elif (arch, kind) == ("sm_100", "int8"):
                units += "|mma.sync"  # Triton 3.6 has no int8 for the newer units.
            assert re.search(units, kernel.assembly)


@pytest.mark.parametrize(
    ("arch", "kind", "rows", "use"),
    [
        ("sm_90", "bf16", 1024, "local"),
        ("sm_90", "channel", 16, "local"),
        ("sm_90", "block", 128, "gather"),
        ("sm_80", "mxfp4", 16, "routed"),
        ("sm_89", "bf16", 64, "gather"),
        ("sm_100", "bf16", 128, "routed"),
        ("gfx942", "channel", 16, "gather"),
        ("gfx950", "int8", 16, "routed"),
    ],
)
def test_expert_kernels(arch, kind, rows, use):
    check_kernels(arch, kind, rows, use)


@pytest.mark.gpu  # It needs none, but takes minutes.
@pytest.mark.parametrize(("rows", "use"), [(16, "local"), (128, "routed"), (1024, "gather")])
@pytest.mark.parametrize("kind", ["bf16", "int8", "channel", "block", "mxfp4"])
@pytest.mark.parametrize("arch", MATRIX_UNITS)
def test_every_format_on_every_architecture(arch, kind, rows, use):
    if kind in ("channel", "block") and not ARCHITECTURES[arch].fp8:
        pytest.skip("it has no fp8")
    check_kernels(arch, kind, rows, use)


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_fp8_weights_must_be_the_architectures_own(arch):
    experts = empty_experts("channel", torch.float8_e4m3fn)
    with offline_context(arch, 1) as (ctx, _), pytest.raises(UnsupportedDeviceError, match=arch):
        shared_expert(torch.empty(1, HIDDEN, dtype=torch.bfloat16), experts, ctx)


def test_smoothing_a_quantised_input_of_an_odd_size():
    w1, w2, smooth = torch.empty(1, 24, 130), torch.empty(1, 130, 24), torch.empty(1, 1, 130)
    experts = Experts(w1.half(), w2.half(), activation="gelu", w1_smooth=smooth)
    x, scales = torch.empty(3, 130, dtype=torch.float8_e4m3fn), torch.empty(3, 2)
    with offline_context("sm_90", 1) as (ctx, built):
        shared_expert(x, experts, ctx, x_scales=scales)
    assert [kernel.spilled for kernel in built] == [0, 0, 0]
