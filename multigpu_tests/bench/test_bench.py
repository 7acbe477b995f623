"""`symfuse bench` and `symfuse tune` on real ranks. No test looks at how long anything took."""

import contextlib
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from symfuse.api.operations import algorithms_of
from symfuse.bench import table
from symfuse.bench.contender import Contender, Ours
from symfuse.bench.harness import Harness
from symfuse.bench.options import MOE_NORM, NORM_GRADS, OPERATIONS, Options
from symfuse.bench.peers.distributed import Distributed
from symfuse.bench.plan import plan
from symfuse.bench.report import Report
from symfuse.bench.team import FailedError, Team
from symfuse.bench.timing import Clock
from symfuse.runtime.startup import tuning

pytestmark = pytest.mark.tooling


@pytest.fixture
def symfuse_command(pytestconfig):
    def run(line, *more):
        device = pytestconfig.getoption("device")
        argv = [sys.executable, "-m", "symfuse", *line.split(), *more, "--device", device]
        done = subprocess.run(argv, capture_output=True, text=True, cwd=pytestconfig.rootpath)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def test_bench_runs_every_operation(symfuse_command, tmp_path):
    """But for the variants of others, which the slow test below runs."""
    variants = MOE_NORM, *NORM_GRADS, "matmul-all-reduce"
    operations = [name for name in OPERATIONS if name not in variants]
    line = f"bench {' '.join(operations)} --ranks 2 --rows 2 --hidden 256 -w 0 --peers gloo --json"
    done = symfuse_command(line, tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    assert (report.complete, report.world_size) == (True, 2)
    assert [point.operation for point in report.points] == operations
    for point in report.points:
        assert {*point.results, *point.skipped} == {"symfuse/heap", "symfuse/ordinary", "gloo"}
        assert set(point.skipped) <= {"gloo"}
        assert {result.wrong for result in point.results.values()} == {0}
    assert report.hardware in done.stdout
    assert re.search(r"symfuse/ordinary barrier: \d+ of \d+, about \d+ \w+ left", done.stderr)
    assert ("No verdict" if report.ranks_per_gpu else "In all, symfuse wins") in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "tables"),
    [
        ("--quick --hidden 256 --ranks 2", 2),
        ("all_reduce_perf broadcast_perf -b 8 -e 16 -f 2 -g 1 -o all -r all -z 1 --ranks 2", 6),
        ("all-reduce all-reduce-norm fused-norm --behind-gemm --hidden 256 --ranks 2", 3),
        ("all-reduce row-parallel --pool --rows 3 --hidden 64 -w 0 --ranks 2", 2),
        ("all-reduce --rows 2 --sms 1,2 --ranks 2", 2),
        ("moe-layer --quick --rows 2 --peers pytorch", 3),
        ("fused-norm-grad all-reduce-norm-grad --rows 3 --hidden 64 --ranks 2", 2),
        ("ddp-step fsdp-step sequence-parallel-step --rows 4 --hidden 32 -w 0 --ranks 2", 3),
        ("moe-all-reduce-norm --algorithm all --rows 3 --hidden 64 -w 0 --ranks 2", 1),
        ("dispatch-combine --layout all --rows 3 --hidden 64 -w 0 --ranks 2", 2),
        ("matmul-all-reduce --algorithm all --rows 3 --hidden 64 -w 0 --ranks 2", 1),
    ],
    ids=[
        *("quick", "nccl-tests", "behind a GEMM", "pool", "few SMs", "layers"),
        *("gradients", "training", "moe ending", "layouts", "GEMM"),
    ],
)
def test_a_run_has_a_table_for_each_variant(symfuse_command, tmp_path, line, tables):
    done = symfuse_command(f"bench {line} --json", tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    assert len(report.by_table()) == tables and "Traceback" not in done.stderr
    for point in report.points:
        assert {result.wrong for result in point.results.values()} == {0}
        assert any(name.startswith("symfuse/") for name in point.results)
    assert table.render(report) in done.stdout


def test_tune_stores_a_table(symfuse_command, tmp_path, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TUNING_DIR", str(tmp_path))
    symfuse_command("tune all-reduce -b 1K -e 2K --json", tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    stored = tuning.load(report.hardware, 1, algorithms_of("all_reduce"))
    nccl_ran = any(tuning.NCCL in point.results for point in report.points)
    library = {"all_reduce/library"} if nccl_ran else set()
    assert set(stored) == {"all_reduce/heap", "all_reduce/ordinary"} | library
    assert "direct" not in dict(stored["all_reduce/ordinary"]).values()


def test_tune_takes_the_gemm_by_name(symfuse_command, tmp_path, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TUNING_DIR", str(tmp_path))
    symfuse_command("tune matmul-all-reduce --rows 1 --hidden 64 --json", tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    stored = tuning.load(report.hardware, 1, algorithms_of("matmul_all_reduce"))
    assert [*stored] == ["matmul_all_reduce/ordinary"]
    assert len(report.points[0].results) == 2


@contextlib.contextmanager
def team_of(ctx):
    team = Team(ctx)
    yield team
    dist.destroy_process_group(team.group)


class Scripted(Contender):
    """Runs symfuse, then each setting's function on the result."""

    def __init__(self, ctx, **afterwards):
        self.arena = torch.empty(1 << 20, dtype=torch.uint8, device=ctx.device)
        self._ours, self._afterwards = Ours(ctx, self.arena, None), afterwards

    def settings(self, case):
        [bind] = self._ours.settings(case).values()
        return {
            name: lambda slot, then=then: lambda: then(bind(slot)())
            for name, then in self._afterwards.items()
        }


@pytest.mark.ranks(2)
def test_one_ranks_wrong_result_or_error_reaches_all(ctx):
    def spoil(out):
        out[: 3 * ctx.rank] += 1
        return out

    def fail(out):
        if ctx.rank == 1:
            raise RuntimeError("out of luck")
        return out

    options = Options(operations=["all-reduce"], rows=[1], hidden=64, calls=1, warmup=0, replays=0)
    with team_of(ctx) as team:
        harness, [case] = Harness(options, team), plan(options, team)

        def measure(**settings):
            return harness.measure(Scripted(ctx, **settings), case, harness.point(case))

        assert measure(spoilt=spoil).wrong == 3
        with pytest.raises(FailedError, match="RuntimeError: out of luck"):
            measure(failing=fail)
        best = measure(spoilt=spoil, failing=fail, right=lambda out: out)
    assert (best.setting, best.wrong, best.tried["spoilt"]) == ("right", 0, "wrong result")


@pytest.mark.ranks(2)
def test_only_the_time_added_to_the_gemm_counts(ctx):
    options = Options(operations=["all-reduce"], rows=[3], hidden=64, behind_gemm=True, replays=0)
    with team_of(ctx) as team:
        harness, [case] = Harness(options, team), plan(options, team)
        times = iter([([9.0, 8.0, 1.0], [], []), ([2.0, 3.0, 4.0], [], [])])
        harness._times = lambda calls, count: next(times)
        result = harness.measure(Scripted(ctx, right=lambda out: out), case, harness.point(case))
    # Nothing but the GEMM writes x, so a right result shows that it ran first.
    assert (result.wrong, result.time_us, result.gemm_us) == (0, 5, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("blocking", "barriers"), [(0, 1), (1, 5), (2, 1)])
def test_nccl_tests_ways_to_time(ctx, blocking, barriers):
    with team_of(ctx) as team:
        team.align, team.synchronize = mock.Mock(), mock.Mock()
        clock = Clock(team, Options(operations=[], blocking=blocking, cycles=2))
        assert len(clock.eager([lambda: None] * 4)) == 6
        assert team.align.call_count == 6 * barriers
        assert team.synchronize.call_count == 6 * (8 if blocking else 2)
        clocks = [Clock(team, Options(operations=[], over_ranks=whose)) for whose in range(4)]
        times = [[4, 1], [2, 3]][ctx.rank]
        assert [clock.over_ranks(times) for clock in clocks] == [[4, 1], [3, 2], [2, 1], [4, 3]]


@pytest.mark.ranks(1)
def test_the_hosts_time_leaves_out_the_wait_for_the_device(ctx):
    options = Options(operations=["all-reduce"], rows=[1], hidden=64, calls=2, warmup=0, replays=0)
    with team_of(ctx) as team:
        harness, [case] = Harness(options, team), plan(options, team)
        with mock.patch("symfuse.bench.timing.time") as time:
            time.perf_counter.side_effect = [0, 2, 10] * 3  # start, all issued, device done
            contender = Scripted(ctx, right=lambda out: out)
            result = harness.measure(contender, case, harness.point(case))
    assert (result.host_us, result.eager_us) == (1e6, 5e6)


@pytest.mark.ranks(3)
def test_gloo_is_right_in_every_variant(ctx):
    if ctx.device.type != "cpu":
        pytest.skip("Gloo is compared on the CPU only")
    fusions = ["fused-norm", "all-reduce-norm", "all-gather-quant"]
    forms = [
        {"operations": ["all-reduce", "reduce-scatter"], "reduction": "max", "dtype": "uint8"},
        {"operations": ["all-gather", "all-to-all", "broadcast"], "dtype": "float64", "root": 2},
        {"operations": fusions[:2], "quant": "none", "dtype": "float32"},
        {"operations": fusions, "quant": "fp8_per_group", "dtype": "float16"},
        {"operations": fusions, "quant": "fp8_static"},
        {"operations": fusions, "quant": "int8_per_token"},
    ]
    with team_of(ctx) as team:
        gloo = Distributed(team, {"default": team.group}, torch.empty(1 << 16, dtype=torch.uint8))
        harness = Harness(Options(operations=[]), team)
        for form in forms:
            for case in plan(Options(rows=[4], hidden=300, **form), team):
                result = harness.measure(gloo, case, harness.point(case))
                assert result.wrong == 0, (case.operation, form)
