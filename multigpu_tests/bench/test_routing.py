"""Expert parallelism's benchmarks: every variant of the baseline, and a check that can fail."""

import pytest
import torch

from multigpu_tests.bench.test_bench import team_of
from symfuse.bench.options import Options
from symfuse.bench.peers.distributed import Distributed
from symfuse.bench.plan import plan
from symfuse.bench.slots import Slots, slot_bytes

pytestmark = pytest.mark.tooling


@pytest.mark.ranks(2)
@pytest.mark.parametrize("operation", ["dispatch-combine", "moe"])
def test_the_baseline_passes_only_with_the_right_routing(ctx, operation):
    if ctx.device.type != "cpu":
        pytest.skip("Gloo is compared on the CPU only")
    sizes = {"rows": [5], "hidden": 64, "experts": 6, "top_k": 2, "shared_experts": 2}
    with team_of(ctx) as team:
        [case] = plan(Options(operations=[operation], **sizes), team)
        arena = torch.empty(slot_bytes(case.specs), dtype=torch.uint8)
        slots, trial = Slots(arena, case.specs, 1), case.trial()
        settings = Distributed(team, {"default": team.group}, arena).settings(case)
        assert len(settings) == 2
        for setting in settings.values():
            slots.reset(trial.inputs)
            call = setting(slots.all[0])
            assert trial.count_wrong(call()) == 0
            slots.all[0]["ids"][0, 0] = -1
            assert trial.count_wrong(call()) > 0
