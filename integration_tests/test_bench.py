"""The benchmarks of the backend and of the pass. No test looks at how long anything took."""

from integration_tests.processes import run_ranks
from symfuse.bench.report import Report

# `symfuse.init` takes the default group as it finds it.
RANK = """
import os, sys, torch.distributed as dist, symfuse.cli
dist.init_process_group("gloo", sys.argv[1], rank=int(os.environ.pop("RANK")), world_size=2)
sys.exit(symfuse.cli.main(sys.argv[2:]))
"""


def test_every_contender_of_the_decode_step_is_right(tmp_path):
    line = "bench decode-step all-reduce --rows 2 --hidden 256 -w 0 --peers gloo --timeout 500"
    report, store = tmp_path / "run.json", (tmp_path / "store").as_uri()
    run_ranks(2, tmp_path, "-c", RANK, store, *line.split(), "--json", report)
    decode, all_reduce = Report.load(report).points
    assert set(decode.results) == {"symfuse/backend", "symfuse/fusion", "gloo"}
    assert set(all_reduce.results) == {"symfuse/backend", "gloo"}
    assert {r.wrong for point in (decode, all_reduce) for r in point.results.values()} == {0}
