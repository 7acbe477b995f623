"""The benchmark's check, and the parts of its GPU peers that need no GPU."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import symfuse
from symfuse.bench.collectives import Collective
from symfuse.bench.formats import FORMATS, STATIC_SCALE, count_wrong, decode
from symfuse.bench.options import Options
from symfuse.bench.peers import flashinfer, local, nccl, symmetric
from symfuse.bench.slots import Slots
from symfuse.bench.team import UnavailableError


@pytest.mark.parametrize("name", FORMATS)
def test_the_check_tells_right_from_wrong(name):
    x = torch.randn(4, 416, generator=torch.Generator().manual_seed(0)).bfloat16()
    quant = symfuse.Quant(name, scale=STATIC_SCALE) if name == "fp8_static" else name
    got = decode(*symfuse.quantize(x, quant), name)
    assert count_wrong(got, x.float(), name, x.dtype) == 0
    assert count_wrong(2 * got, x.float(), name, x.dtype) > x.numel() / 2
    got[1, 7] = torch.nan
    assert count_wrong(got, x.float(), name, x.dtype) == 1


@pytest.mark.parametrize(("ranks", "most"), [(1, 64), (2, 64), (3, 32), (4, 32), (8, 16), (16, 8)])
def test_nccl_keeps_to_its_share_of_an_h100(ranks, most):
    assert list(nccl.cta_ranges(132, ranks).values()) == [(1, most), (most,) * 2, (most // 2,) * 2]


def test_nccl_gets_as_many_ctas_as_symfuse_has_sms(monkeypatch):
    dist = mock.Mock(**{"ProcessGroupNCCL.Options": mock.Mock})
    dist.new_group = lambda backend, pg_options: pg_options.config
    monkeypatch.setattr(nccl, "dist", dist)
    monkeypatch.setattr(nccl, "version", lambda: (2, 30, 7))
    for name in ("NCCL_MIN_CTAS", "NCCL_MAX_CTAS"):
        monkeypatch.delenv(name, raising=False)
    team, cleanup = mock.Mock(ranks_per_gpu=2, sm_count=132, device="cpu"), contextlib.ExitStack()
    groups = nccl.communicators(team, 8, cleanup).values()
    assert [(group.min_ctas, group.max_ctas) for group in groups] == [(1, 8), (8, 8)]
    with pytest.raises(UnavailableError, match="would hang"):
        nccl.communicators(team, 67, cleanup)
    monkeypatch.setenv("NCCL_MAX_CTAS", "64")
    with pytest.raises(UnavailableError, match="NCCL_MAX_CTAS would override --sms"):
        nccl.communicators(team, 8, cleanup)


def test_flashinfer_sums_in_fp32(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", package := mock.Mock())
    team = mock.Mock(rank=0, world_size=2, ranks_per_gpu=1, device=torch.device("cpu"))
    options, arena = Options(operations=["all-reduce"]), torch.empty(1 << 16, dtype=torch.uint8)
    case = Collective("all-reduce", options, team, 1024)
    peer = flashinfer.FlashInfer(team, options, arena, contextlib.ExitStack())
    peer.settings(case)["one-shot"](Slots(arena, case.specs, 1).all[0])()
    assert package.comm.allreduce_fusion.call_args.kwargs["fp32_acc"] is True


def symmetric_memory(arenas, rank, ranks_per_gpu=1):
    """A rank's view of `arenas`. The test runs the ranks in turn, so it needs no barrier."""
    memory = object.__new__(symmetric.Memory)
    memory.team = SimpleNamespace(
        rank=rank,
        world_size=len(arenas),
        device=torch.device("cpu"),
        ranks_per_gpu=ranks_per_gpu,
        sm_count=132,
    )
    memory.arena, memory._arenas = arenas[rank], arenas
    memory.barrier, memory.has_multicast = lambda: None, False
    return memory


@pytest.mark.parametrize(
    ("grid", "largest"), [(symmetric.ONE_SHOT, 128 << 10), (symmetric.TWO_SHOT, 2 << 20)]
)
def test_grids_that_could_hang_are_refused(grid, largest):
    symmetric_memory([None] * 4, 0, ranks_per_gpu=4).require_room(grid, 1 << 30)
    crowded = symmetric_memory([None] * 8, 0, ranks_per_gpu=8)
    crowded.require_room(grid, largest)
    with pytest.raises(UnavailableError, match="8 ranks' grids"):
        crowded.require_room(grid, largest + 16)


@pytest.mark.parametrize(
    ("operation", "setting"),
    [("broadcast", "copy")]
    + [
        (op, how)
        for op in ("all-gather", "all-to-all", "reduce-scatter")
        for how in ("copies", "cat")
    ],
)
def test_symmetric_copies(operation, setting):
    arenas = [torch.zeros(1 << 14, dtype=torch.uint8) for _ in range(3)]
    ranks = []
    for rank in range(3):
        memory = symmetric_memory(arenas, rank)
        case = Collective(operation, Options(operations=[], root=1), memory.team, 1000)
        trial, slots = case.trial(), Slots(memory.arena, case.specs, copies=3)
        slots.reset(trial.inputs)
        ranks.append((trial, symmetric.Direct(memory).settings(case)[setting](slots.all[-1])))
    assert [trial.count_wrong(call()) for trial, call in ranks] == [0, 0, 0]


@pytest.mark.parametrize(
    ("quant", "dtype", "pointer", "norm"),
    [
        (None, torch.bfloat16, "*bf16", True),
        ("fp8_per_token", torch.float8_e4m3fn, "*fp8e4nv", True),
        ("fp8_per_group", torch.float8_e4m3fn, "*fp8e4nv", True),
        ("fp8_static", torch.float8_e4m3fn, "*fp8e4nv", True),
        ("int8_per_token", torch.int8, "*i8", False),
    ],
)
def test_the_peers_kernel_compiles_to_wide_accesses(quant, dtype, pointer, norm):
    types = {"x": "*bf16", "values": pointer, "values_stride": "i32", "scales_stride": "i32"}
    types |= dict.fromkeys(("residual", "weight", "residual_out") if norm else (), "*bf16")
    types |= {"scales": "*fp32"} if quant else {}
    names = local.norm_quant_kernel.arg_names
    constants = dict.fromkeys(set(names) - set(types)) | local.kernel_constants(7168, quant, dtype)
    aligned = {
        (names.index(name),): [["tt.divisibility", 16]] for name in types if name != "scales_stride"
    }
    signature = {name: types.get(name, "constexpr") for name in names}
    source = ASTSource(local.norm_quant_kernel, signature, constants, aligned)
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 16}).asm["ptx"]
    assert "ld.global.v4.b32" in ptx
    assert "ld.global.b16" not in ptx
    assert "st.global.b8" not in ptx
