"""The benchmark of the fused GEMMs: its check, and its peers."""

import functools

import pytest
import torch
import torch.distributed as dist

from multigpu_tests.bench.test_bench import team_of
from symfuse.bench.matmuls import Matmul, Unsummed
from symfuse.bench.options import MATMULS, Options
from symfuse.bench.peers.distributed import Distributed
from symfuse.bench.peers.matmuls import BareGemm
from symfuse.bench.slots import Slots, slot_bytes

pytestmark = pytest.mark.tooling


@pytest.mark.ranks(2)
@pytest.mark.parametrize("operation", MATMULS)
def test_every_contender_passes_a_check_that_can_fail(ctx, operation):
    with team_of(ctx) as team:
        case = Matmul(operation, Options(operations=[], hidden=96, intermediate=80), team, 5)
        arena = torch.empty(slot_bytes(case.specs), dtype=torch.uint8, device=ctx.device)
        slots, trial = Slots(arena, case.specs, 1), case.trial()
        settings = [functools.partial(case.ours, ctx=ctx, algorithm=None)]
        settings += BareGemm(arena).settings(case).values()
        if not team.on_gpu:
            settings += Distributed(team, {"gloo": dist.group.WORLD}, arena).settings(case).values()
        for setting in settings:
            slots.reset(trial.inputs)
            result = setting(slots.all[0])()
            assert trial.count_wrong(result) == 0
            if isinstance(result, Unsummed):
                [product] = result
                assert trial.count_wrong(Unsummed(product.roll(1, 0))) > product.numel() // 2
                assert not case.replicates or trial.count_wrong(product) > product.numel() // 2
            else:
                assert trial.count_wrong(result.roll(1, 0)) > result.numel() // 2
