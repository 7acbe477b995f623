"""Dispatch and combine build for every listed GPU, with wide accesses and no spills."""

import pytest
import torch

import symfuse
from symfuse.api.run import run
from symfuse.fused.moe.to_ranks import DispatchToRanks
from tests.comms.test_compile import GPUS, HIDDEN, check_assembly, fp8
from tests.offline import KNOWN_TO_SPILL, check_no_spills, offline_context

MEETS_PEERS = "dispatch", "combine", "ending"
ELSEWHERE = [pytest.param(arch, marks=[pytest.mark.slow] * (arch != "sm_90")) for arch in GPUS]


def build(arch, world_size, quant, layout="padded"):
    x = torch.empty(2, HIDDEN, dtype=torch.bfloat16)
    ids, weights = torch.empty(2, 8, dtype=torch.int64), torch.empty(2, 8)
    with offline_context(arch, world_size) as (ctx, built):
        sizes = {"num_experts": 32 * world_size, "max_tokens": 2}
        sent = symfuse.dispatch(x, ids, weights, ctx, quant=quant, layout=layout, **sizes)
        y = torch.empty(sent.tokens.shape, dtype=x.dtype)
        symfuse.combine(y, sent.handle, ctx, residual=x)
    check_all(built, arch)


def check_all(built, arch):
    collective = [it for it in built if it.kernel.name.strip("_").startswith(MEETS_PEERS)]
    assert collective
    check_no_spills([it for it in built if it not in collective])
    for kernel in collective:
        check_assembly(kernel, arch)


@pytest.mark.parametrize("arch", GPUS)
def test_plain_tokens(arch):
    build(arch, 8 if arch == "sm_90" else 2, None)


def test_fp8_tokens():
    build("sm_90", 8, fp8("sm_90", "fp8_per_group"), "packed")


@pytest.mark.slow
@pytest.mark.parametrize("arch", GPUS)
def test_tokens_that_land_once(arch, request):
    x, ids = torch.empty(2, HIDDEN, dtype=torch.bfloat16), torch.empty(2, 8, dtype=torch.int64)
    experts = symfuse.Experts(x.new_empty(32, 256, HIDDEN), x.new_empty(32, HIDDEN, 128))
    with offline_context(arch, 8) as (ctx, built):
        symfuse.moe(x, ids, ids.float(), experts, ctx, max_tokens=2)
    if arch in ("sm_80", "sm_100", "sm_120"):  # The combine does.
        check_all(built[:-1], arch)
        request.applymarker(KNOWN_TO_SPILL)
    check_all(built, arch)


@pytest.mark.parametrize("arch", ELSEWHERE)
def test_tokens_for_an_engines_experts(arch):
    x, ids = torch.empty(2, HIDDEN, dtype=torch.bfloat16), torch.empty(2, 8, dtype=torch.int32)
    tokens = {"x": x, "topk_ids": ids, "topk_weights": ids.float(), "scales": []}
    with offline_context(arch, 8) as (ctx, built):
        run(DispatchToRanks, ctx, **tokens, num_experts=256, max_tokens=2)
    assert len(built) == 1
    check_all(built, arch)


@pytest.mark.parametrize("algorithm", ["packets", "relayed"])
@pytest.mark.parametrize("arch", ELSEWHERE)
def test_the_fused_ending(arch, algorithm):
    y, rows = torch.empty(16, HIDDEN, dtype=torch.bfloat16), torch.empty(2, 8, dtype=torch.int32)
    options = {"shared_output": y[:2], "residual": y[:2], "quant": fp8(arch, "fp8_per_group")}
    options["algorithm"] = algorithm
    with offline_context(arch, 8) as (ctx, built):
        symfuse.moe_all_reduce_rmsnorm(y, rows, rows.float(), y[0], ctx, **options)
    assert len(built) == 1
    check_all(built, arch)
