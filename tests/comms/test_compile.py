"""Every kernel builds for every listed GPU, and its assembly has what speed and safety need."""

import importlib
import re
from collections import defaultdict
from unittest import mock

import pytest
import torch
import triton.language as tl

import symfuse
from symfuse import Quant
from symfuse.runtime.arch import arch_named
from symfuse.runtime.launch import kernels
from tests.offline import (
    EVERY_GPU,
    FAMILIES,
    case,
    check_no_spills,
    offline_context,
)
from tests.test_structure import ROOT, name_of

GPUS = FAMILIES
HIDDEN = 7168


def fp8(arch, name="fp8_per_token", scale=None):
    return Quant(name, scale, dtype=arch_named(arch).fp8 or torch.float8_e4m3fn)


def call(ctx, operation, algorithm, quant, hidden=HIDDEN, dtype=torch.bfloat16):
    world, options = ctx.world_size, {"algorithm": algorithm}
    x, weight = ctx.empty((world, hidden), dtype), torch.empty(hidden, dtype=dtype)
    match operation:
        case "barrier":
            symfuse.barrier(ctx)
        case "all_reduce" | "all_to_all":
            getattr(symfuse, operation)(x, ctx, out=ctx.empty(x.shape, dtype), **options)
        case "reduce_scatter" | "broadcast":
            getattr(symfuse, operation)(x, ctx, **options)
        case "all_gather":
            symfuse.all_gather(x[:1], ctx, out=x, **options)
        case "unequal_all_to_all":
            symfuse.all_to_all(x, ctx, send_sizes=[1] * world, recv_sizes=[1] * world)
        case "all_reduce_quant":
            symfuse.all_reduce(x, ctx, quant=quant)
        case "all_gather_quant":
            symfuse.all_gather_quant(x, ctx, quant=quant, **options)
        case "all_reduce_rmsnorm":
            symfuse.all_reduce_rmsnorm(x, weight, ctx, residual=x.clone(), quant=quant, **options)
        case "reduce_scatter_rmsnorm":
            if algorithm == "direct":
                options["out"] = ctx.empty(x.shape, quant.dtype), ctx.empty((world, 1))
            symfuse.reduce_scatter_rmsnorm(
                x, weight, ctx, residual=x[:1].clone(), quant=quant, gather=True, **options
            )


def check_assembly(built, arch):
    fenced, wide = built.kernel.name != "_norm_kernel", built.kernel.name != "_meet_kernel"
    code = built.assembly
    if arch.startswith("sm_"):
        if wide:
            assert re.search(r"ld\.(volatile\.)?global\S*(\.v4\.b32|\.v2\.b64)", code)
            assert re.search(r"st\.(relaxed\.sys\.)?global(\.v4\.b32|\.v2\.b64)", code)
        if fenced:
            assert "st.release.sys.global" in code
            assert "ld.acquire.sys.global" in code
            assert "globaltimer" in code
            assert not re.search(r"\b(atom|red|ld|st|fence)\S*\.(gpu|cta)\b\S*\.b64", code)
    else:
        if wide:
            assert re.search(r"(global|buffer|flat)_load_dwordx4", code)
        if fenced:
            release, acquire = "buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"
            if arch == "gfx90a":
                release, acquire = "buffer_wbl2", "buffer_invl2"
            assert release in code and acquire in code
            after_clock = re.findall(r"s_memrealtime .*\s+(.*)", code)
            assert set(after_clock) == {"s_waitcnt lgkmcnt(0)"}  # Its answer has arrived.
    check_no_spills([built])


KERNELS = [
    ("barrier", None),
    ("all_reduce", "packets"),
    ("all_reduce", "relayed"),
    ("all_reduce", "streamed"),
    ("reduce_scatter", "direct"),
    ("all_gather", "direct"),
    ("all_to_all", "packets"),
    ("unequal_all_to_all", None),
    ("broadcast", "streamed"),
    ("all_reduce_quant", None),
    ("all_gather_quant", "streamed"),
    ("all_reduce_rmsnorm", "packets"),
    ("all_reduce_rmsnorm", "relayed"),
    ("all_reduce_rmsnorm", "streamed"),
    ("reduce_scatter_rmsnorm", "packets"),
    ("reduce_scatter_rmsnorm", "direct"),
]
OTHER_ROUTES = [
    ("all_reduce", "direct"),
    ("reduce_scatter", "packets"),
    ("reduce_scatter", "streamed"),
    ("all_gather", "packets"),
    ("all_gather", "streamed"),
    ("broadcast", "direct"),
    ("all_reduce_rmsnorm", "direct"),
    ("reduce_scatter_rmsnorm", "streamed"),
]
# Compile time grows with the world size, so only one architecture gets the one with most pressure.
# In CI the other families take turns at the kernels.
CASES = [
    case(arch, 2, *kernel, quick=arch in FAMILIES and (FAMILIES.index(arch) + turn) % 3 == 0)
    for arch in EVERY_GPU
    if arch != "sm_90"
    for turn, kernel in enumerate(KERNELS)
]
CASES += [("sm_90", 8, *kernel) for kernel in KERNELS + OTHER_ROUTES]


@pytest.mark.parametrize(("arch", "world_size", "operation", "algorithm"), CASES)
def test_collective_kernels(arch, world_size, operation, algorithm):
    with offline_context(arch, world_size) as (ctx, built):
        call(ctx, operation, algorithm, fp8(arch))
    for kernel in built:
        check_assembly(kernel, arch)


@pytest.mark.parametrize("arch", [case(arch, quick=arch in FAMILIES) for arch in EVERY_GPU])
def test_quantize_kernels(arch):
    with offline_context(arch, 1) as (_, built):
        x = torch.empty(4, HIDDEN, dtype=torch.bfloat16)
        for quant in (fp8(arch, "fp8_per_group"), Quant("nvfp4", layout="swizzled")):
            symfuse.dequantize(*symfuse.quantize(x, quant), quant)
    assert len(built) == 4
    for kernel in built:
        assert kernel.spilled == 0
        assert re.search(r"global\.v4\.b32|dwordx4", kernel.assembly)


def test_a_long_row_pools_channels_and_stays_in_registers():
    with offline_context("sm_90", 2, slot_bytes=16 << 10) as (ctx, built):
        call(ctx, "reduce_scatter_rmsnorm", "streamed", fp8("sm_90"), hidden=16384)
    check_assembly(built[-1], "sm_90")


@pytest.mark.parametrize("name", ["reduce_scatter_rmsnorm", "all_reduce_rmsnorm"])
def test_the_norms_with_their_defaults(name):
    with offline_context("sm_90", 3) as (ctx, built):
        getattr(symfuse, name)(torch.empty(3, 576, dtype=torch.float16), torch.empty(576), ctx)
    check_assembly(built[-1], "sm_90")


@pytest.mark.parametrize("world_size", [2, 3, 4, 8])
@pytest.mark.parametrize("hidden", [2880, 7168, 16384])
def test_a_decode_batch_is_one_launch_on_separate_gpus(world_size, hidden):
    weight = torch.empty(hidden, dtype=torch.bfloat16)
    with (
        offline_context("sm_90", world_size, programs=132) as (ctx, built),
        mock.patch.object(kernels, "build"),
    ):
        for rows in {*range(1, 70), 128, 511, 512}:
            built.clear()
            x = torch.empty(rows, hidden, dtype=torch.bfloat16)
            symfuse.all_reduce_rmsnorm(x, weight, ctx, quant="fp8_per_token")
            assert len(built) == 1, rows


@pytest.mark.parametrize("algorithm", ["streamed", "one_shot"])
@pytest.mark.parametrize(
    ("sharing", "rows", "grids"), [(2, 4096, [1, 16]), (2, 512, [16]), (1, 4096, [16])]
)
def test_on_a_shared_gpu_a_prefill_waits_in_one_program(sharing, rows, grids, algorithm):
    x = torch.empty(rows, 2048, dtype=torch.bfloat16)
    with (
        offline_context("sm_90", 2, sharing=sharing) as (ctx, _),
        mock.patch.object(kernels, "build"),
        mock.patch.object(kernels, "bind", wraps=kernels.bind) as bind,
    ):
        symfuse.all_reduce_rmsnorm(x, x[0].clone(), ctx, algorithm=algorithm)
    assert [call.args[1] for call in bind.call_args_list] == grids


def test_a_tuned_one_shot_gives_way_where_a_whole_row_does_not_fit():
    x = torch.empty(1, 20480)
    with (
        offline_context("sm_90", 2, slot_bytes=4096) as (ctx, built),
        mock.patch.object(kernels, "build", lambda kernel, *_: kernel.__name__),
    ):
        ctx._executor.comm.choices["all_reduce_rmsnorm/ordinary"] = [(0, "one_shot")]
        symfuse.all_reduce_rmsnorm(x, x[0].clone(), ctx)
        assert [it.kernel for it in built] == ["_packet_norm_kernel"]
        with pytest.raises(ValueError, match="raise heap_size"):
            symfuse.all_reduce_rmsnorm(x, x[0].clone(), ctx, algorithm="one_shot")


def test_a_block_barrier_precedes_every_release():
    with offline_context("sm_90", 2) as (ctx, built):
        call(ctx, "all_reduce", "direct", None)
    steps = re.findall(r"bar\.sync|barrier\.sync|st\.release|(?:ld|st)\.global", built[-1].assembly)
    releases = [i for i, step in enumerate(steps) if step == "st.release"]
    assert len(releases) >= 2
    assert all(steps[i - 1].startswith("bar") for i in releases)


@pytest.mark.parametrize("algorithm", ["packets", "direct"])
def test_only_prefetches_precede_the_wait_for_the_stream(algorithm):
    with offline_context("sm_90", 8) as (ctx, built):
        call(ctx, "reduce_scatter_rmsnorm", algorithm, fp8("sm_90"))
    early, _ = built[-1].assembly.split(".entry")[1].split("griddepcontrol.wait", 1)
    assert set(re.findall(r"(\w+)[\w.]*\.global", early)) == {"prefetch"}


def test_constants_of_one_name_have_one_value():
    """Otherwise Triton's cache key differs between processes, and a warm cache is of no use."""
    values = defaultdict(set)
    for path in ROOT.rglob("*.py"):
        if "triton.language" in path.read_text():
            for name, value in vars(importlib.import_module(f"symfuse.{name_of(path)}")).items():
                if isinstance(value, tl.constexpr):
                    values[name].add(repr(value))
    assert len(values) > 20
    assert {name: found for name, found in values.items() if len(found) > 1} == {}


def test_fp8_needs_hardware_or_an_explicit_type():
    with offline_context("sm_80", 2) as (ctx, built):
        with pytest.raises(symfuse.UnsupportedDeviceError, match=r"sm_80.*fp8_per_token"):
            call(ctx, "all_gather_quant", None, "fp8_per_token")
        call(ctx, "all_gather_quant", None, "int8_per_token")
    assert "all_gather_quant" in built[-1].kernel.name


def test_gfx942_quantises_to_its_own_fp8():
    with offline_context("gfx942", 1):
        values, _ = symfuse.quantize(torch.empty(4, 128), "fp8_per_token")
    assert values.dtype == torch.float8_e4m3fnuz
