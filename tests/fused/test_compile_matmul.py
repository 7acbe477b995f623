"""The fused GEMMs build for every listed GPU, and keep their tiles in registers."""

import re
from unittest import mock

import pytest
import torch

import symfuse
from symfuse.runtime.arch import arch_named
from symfuse.runtime.launch import kernels
from symfuse.runtime.startup.links import Links
from tests.offline import EVERY_GPU, offline_context

HIDDEN, INNER = 8192, 3584
INSTRUCTIONS = {
    "mma": "mma.sync",
    "wgmma": "wgmma.mma_async",
    "tcgen05": "tcgen05.mma",
    "mfma": "v_mfma",
}


def build(arch, world, operation, rows, kind, algorithm):
    gather = operation is symfuse.all_gather_matmul
    rows, width, depth = (rows // world, INNER, HIDDEN) if gather else (rows, HIDDEN, INNER)
    dtype = torch.bfloat16 if kind == "bf16" else arch_named(arch).fp8
    options = {"bias": torch.empty(width, dtype=torch.bfloat16), "algorithm": algorithm}
    if kind != "bf16":
        side, groups = (128, depth // 128) if kind == "block" else (1, 1)
        options["x_scales"] = torch.empty(rows, groups)
        options["weight_scale"] = torch.empty(width // side, groups)
    x, weight = torch.empty(rows, depth, dtype=dtype), torch.empty(width, depth, dtype=dtype)
    with offline_context(arch, world) as (ctx, built):
        operation(x, weight, ctx, **options)
    return built


def check_kernels(arch, world, operation, rows, kind, algorithm="overlapped"):
    built = build(arch, world, operation, rows, kind, algorithm)
    for kernel in built:
        assert kernel.spilled == 0
        assert kernel.kernel.metadata.shared <= arch_named(arch).shared_kib << 10
        assert re.search(r"st\.global\.v4\.b32|store_dwordx4", kernel.assembly)
    (product,) = (kernel for kernel in built if re.search("matmul|multiply", kernel.kernel.name))
    if arch == "sm_90" and rows >= 64:  # A descriptor makes the overlapped scatter slower.
        scatters = operation is not symfuse.all_gather_matmul and algorithm == "overlapped"
        assert ("cp.async.bulk.tensor" in product.assembly) != scatters
    if algorithm == "overlapped":  # Its rows are not adjacent, and so have no descriptor.
        assert re.search(r"cp\.async\.cg.*, 0x10|load(_lds)?_dwordx4", product.assembly)
    units = INSTRUCTIONS[arch_named(arch).matrix_units] + "|mma.sync" * (rows < 64)
    assert re.search(units, product.assembly)


@pytest.mark.parametrize(
    "case",
    [
        ("sm_90", 8, symfuse.all_gather_matmul, 1024, "bf16"),
        ("sm_90", 3, symfuse.matmul_reduce_scatter, 1024, "bf16"),
        ("sm_90", 4, symfuse.all_gather_matmul, 1024, "channel", "sequential"),
        pytest.param(("sm_90", 8, symfuse.matmul_all_reduce, 8, "bf16"), marks=pytest.mark.slow),
        pytest.param(("sm_90", 2, symfuse.matmul_all_reduce, 1, "block"), marks=pytest.mark.slow),
        ("sm_86", 2, symfuse.all_gather_matmul, 1024, "bf16"),
        ("sm_120", 2, symfuse.matmul_reduce_scatter, 1024, "block"),
        ("gfx90a", 2, symfuse.matmul_reduce_scatter, 1024, "bf16"),
        ("gfx942", 2, symfuse.all_gather_matmul, 16, "block"),
    ],
)
def test_gemm_kernels(case):
    check_kernels(*case)


@pytest.mark.slow
@pytest.mark.parametrize("operation", [symfuse.all_gather_matmul, symfuse.matmul_reduce_scatter])
@pytest.mark.parametrize(("world", "rows"), [(2, 16), (8, 1024)])
@pytest.mark.parametrize("kind", ["bf16", "channel", "block"])
@pytest.mark.parametrize("arch", EVERY_GPU)
def test_every_format_on_every_architecture(arch, kind, world, rows, operation):
    if kind != "bf16" and not arch_named(arch).fp8:
        pytest.skip("it has no fp8")
    check_kernels(arch, world, operation, rows, kind)


def test_fp8_must_be_the_architectures_own():
    x = torch.empty(1, 16, dtype=torch.float8_e4m3fn)
    with offline_context("sm_80", 1) as (ctx, _), pytest.raises(symfuse.UnsupportedDeviceError):
        symfuse.all_gather_matmul(x, x, ctx, x_scales=torch.ones(1), weight_scale=torch.ones(1))


@pytest.mark.parametrize(
    ("arch", "links", "world", "rows", "chosen"),
    [
        ("sm_90", None, 8, 4096, ["overlapped", "sequential"]),
        ("sm_90", None, 8, 4088, ["sequential", "sequential"]),
        ("sm_90", None, 4, 8192, ["sequential", "sequential"]),
        ("sm_90", Links("PCIe", 63), 4, 8192, ["overlapped", "overlapped"]),
        ("sm_89", None, 4, 4096, ["overlapped", "overlapped"]),
        ("sm_89", None, 2, 4096, ["sequential", "sequential"]),
    ],
)
def test_separate_gpus_overlap_where_the_links_take_long_enough(arch, links, world, rows, chosen):
    with offline_context(arch, world, links=links) as (ctx, _):
        x, weight = torch.empty(rows, 8), torch.empty(8, 8)
        with mock.patch.object(kernels, "build"):
            symfuse.all_gather_matmul(x[: rows // world], weight, ctx)
            symfuse.matmul_reduce_scatter(x, weight, ctx)
        assert [path for entry in ctx.stats().values() for path in entry["paths"]] == chosen
