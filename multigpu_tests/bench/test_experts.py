"""The benchmark of the shared experts: its check, and its PyTorch peer."""

import pytest
import torch

from multigpu_tests.bench.test_bench import team_of
from symfuse.bench.experts import SharedExpert
from symfuse.bench.options import Options
from symfuse.bench.peers.pytorch import PyTorch
from symfuse.bench.slots import Slots, slot_bytes

pytestmark = pytest.mark.tooling


def scaled_mm(a, b, a_scales, b_scales, *, out_dtype, use_fast_accum):
    """On the CPU, PyTorch's own takes only one scale for a whole tensor."""

    def scaled(x, scales):
        for dim in range(2):
            scales = scales.repeat_interleave(x.shape[dim] // scales.shape[dim], dim)
        return x.float() * scales

    return (scaled(a, a_scales) @ scaled(b, b_scales)).to(out_dtype)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weights", [None, "fp8_per_tensor", "fp8_per_block", "mxfp4"])
def test_both_contenders_pass_a_check_that_can_fail(ctx, weights):
    sizes = {"hidden": 256, "intermediate": 128, "shared_experts": 2}
    if weights == "fp8_per_block":
        sizes |= {"hidden": 512, "intermediate": 512}
    with team_of(ctx) as team, pytest.MonkeyPatch.context() as patch:
        if not team.on_gpu:
            patch.setattr(torch, "_scaled_mm", scaled_mm)
        options = Options(operations=[], weights=weights, **sizes)
        case = SharedExpert("shared-expert", options, team, 4)
        arena = torch.empty(slot_bytes(case.specs), dtype=torch.uint8, device=ctx.device)
        slots, trial = Slots(arena, case.specs, 1), case.trial()
        peers = {} if weights == "mxfp4" else PyTorch(arena).settings(case)
        for setting in [lambda slot: case.ours(slot, ctx, None), *peers.values()]:
            slots.reset(trial.inputs)
            assert trial.count_wrong(slots.all[0]["out"]) > 0
            assert trial.count_wrong(setting(slots.all[0])()) == 0
