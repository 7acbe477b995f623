"""The benchmark of a layer on one rank: its check, its peers and its peak of memory."""

import contextlib

import pytest
import torch

from multigpu_tests.bench.test_bench import team_of
from symfuse.bench.contender import Ours
from symfuse.bench.harness import Harness
from symfuse.bench.layers import SHAPES
from symfuse.bench.lineup import Lineup
from symfuse.bench.options import MOE_LAYER, Options
from symfuse.bench.peers.deepgemm import BareDeepGemm
from symfuse.bench.peers.grouped import BareGroupedGemms, PyTorchExperts
from symfuse.bench.plan import plan
from symfuse.bench.report import Report
from symfuse.bench.slots import Slots, slot_bytes
from symfuse.bench.team import FailedError, UnavailableError

pytestmark = [pytest.mark.tooling, pytest.mark.ranks(1)]


class DeepGemm:
    """Its grouped GEMMs in PyTorch, with its demands on their arguments."""

    def set_pdl(self, enabled):
        assert enabled

    def get_mk_alignment_for_contiguous_layout(self):
        return 128

    def m_grouped_fp8_gemm_nt_contiguous(self, a, b, out, groups):
        assert groups.dtype == torch.int32 and groups.shape == out.shape[:1]
        for rows, owners in enumerate(groups.view(-1, 128)):  # A tile has its first row's expert.
            rows = slice(128 * rows, 128 * rows + int((owners >= 0).sum()))
            out[rows] = self._product(a, b, out, owners[0])[rows]

    def m_grouped_fp8_gemm_nt_masked(self, a, b, out, counts, expected_rows):
        assert counts.dtype == torch.int32 and len(counts) == len(out) and expected_rows > 0
        for expert, count in enumerate(counts):
            out[expert, :count] = self._product(a, b, out, expert)[expert, :count]

    def _product(self, a, b, out, expert):
        assert (a[0].dtype, out.dtype) == (b[0].dtype, torch.bfloat16)
        assert a[0].is_contiguous() and out.is_contiguous() and b[1].is_contiguous()
        assert a[1].mT.is_contiguous() and a[0].shape[-2] % 4 == 0
        right = b[1][expert].repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (a[0].float() * a[1].repeat_interleave(128, -1)) @ (b[0][expert].float() * right).T


@pytest.mark.parametrize(
    "layer", ["qwen3-30b", "deepseek-v3", pytest.param("gpt-oss-20b", marks=pytest.mark.slow)]
)
def test_every_contender_passes_only_with_the_right_routing(ctx, layer):
    options = Options(operations=[MOE_LAYER], layers=[layer], rows=[5], routing="skewed")
    with team_of(ctx) as team:
        [case] = plan(options, team)
    arena = torch.empty(slot_bytes(case.specs), dtype=torch.uint8, device=ctx.device)
    contenders = {
        "qwen3-30b": [PyTorchExperts(arena), BareGroupedGemms(arena)],
        "deepseek-v3": [BareDeepGemm(DeepGemm(), arena)],
    }.get(layer, [])
    settings = [*Ours(ctx, arena, None).settings(case).values()]
    settings += [setting for each in contenders for setting in each.settings(case).values()]
    assert len(settings) == (1 if layer == "gpt-oss-20b" else 3)

    slots, trial = Slots(arena, case.specs, 1), case.trial()
    [slot], unused = slots.all, min({*range(case.shape.experts)} - {*case.ids[0].tolist()})
    for setting in settings:
        slots.reset(trial.inputs)
        assert trial.count_wrong(setting(slot)()) == 0
        slot["ids"][0, 0] = unused
        assert 0 < trial.count_wrong(setting(slot)()) <= case.hidden


def test_the_peak_has_what_a_first_call_keeps_but_not_what_it_drops(ctx):
    if ctx.device.type != "cpu":
        pytest.skip("it stands in for the GPU's allocator")
    memory = {"now": 1000, "peak": 1000, "calls": 0}

    def call():
        kept, dropped = (0, 20) if memory["calls"] else (300, 5000)
        memory["now"] += kept
        memory.update(peak=max(memory["peak"], memory["now"] + dropped), calls=1)

    options = Options(operations=[MOE_LAYER], rows=[1], routing="uniform", check=False)
    with team_of(ctx) as team, pytest.MonkeyPatch.context() as patch:
        harness, [case] = Harness(options, team), plan(options, team)
        patch.setattr(team, "on_gpu", True)
        patch.setattr(torch.cuda, "memory_allocated", lambda: memory["now"])
        patch.setattr(torch.cuda, "max_memory_allocated", lambda: memory["peak"])
        patch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: memory.update(peak=0))
        assert harness._first_calls(call, case, None) == (None, 320)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("layer", SHAPES)
@pytest.mark.parametrize("name", ["pytorch", "pytorch/bare", "vllm", "deepgemm", "deepgemm/bare"])
def test_a_peer_that_is_installed_is_right_in_a_graph(ctx, layer, name):
    options = Options(operations=[MOE_LAYER], layers=[layer], rows=[32], routing="skewed")
    report = Report(
        hardware="",
        world_size=1,
        ranks_per_gpu=1,
        copy_gb_per_s=1,
        rotated=True,
        replays=5,
        software={},
    )
    with team_of(ctx) as team, contextlib.ExitStack() as cleanup:
        torch.cuda.synchronize()
        cleanup.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        harness, [case] = Harness(options, team), plan(options, team)
        point = harness.point(case)
        lineup = Lineup(options, team, None, point.copies * slot_bytes(case.specs), report, cleanup)
        try:
            result = harness.measure(lineup.entries()[name](), case, point)
        except FailedError:
            raise
        except UnavailableError as error:
            pytest.skip(str(error))
    assert result.wrong == 0 and len(result.repeats_us) == 5
    assert [why for why in result.tried.values() if isinstance(why, str)] == []
    assert name.endswith("/bare") or result.peak_bytes >= case.size
