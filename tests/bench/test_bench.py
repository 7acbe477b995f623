"""The benchmark's arguments, reports and tuning tables. Nothing here starts ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from symfuse.api.operations import algorithms_of
from symfuse.bench import command, crossovers, table
from symfuse.bench.options import Options
from symfuse.bench.report import Report, Result
from symfuse.cli import main
from symfuse.runtime.startup import tuning

pytestmark = pytest.mark.tooling

VERSION_1 = Path(__file__).with_name("test_bench_v1.json")


@pytest.fixture
def options_of(monkeypatch):
    """The options that a command line sends to its ranks."""

    def parse(line):
        sent = []
        monkeypatch.setattr(command, "run", lambda argv, ranks, mps: sent.append(argv[-1]))
        main([*line.split(), "--ranks", "2"])
        return Options(**json.loads(sent[0]))

    return parse


def test_nccl_tests_flags(options_of):
    assert options_of("bench all-reduce -b 8K -e 1g -f 2 -n 20 -w 0 -c 0 -d half -o max -G 0") == (
        Options(
            operations=["all-reduce"],
            min_bytes=8192,
            max_bytes=2**30,
            factor=2,
            calls=20,
            warmup=0,
            check=False,
            dtype="float16",
            reduction="max",
            replays=0,
        )
    )


def test_an_operation_has_several_names(options_of):
    options = options_of("bench reduce_scatter_rmsnorm fused_norm all_to_all all-reduce-rmsnorm")
    assert options.operations == ["fused-norm", "all-to-all", "all-reduce-norm"]


@pytest.mark.parametrize(
    ("gpus", "flags", "hidden"), [(2, "", 2048), (2, "--device cpu", 128), (0, "", 128)]
)
def test_a_training_step_is_small_and_eager(options_of, monkeypatch, gpus, flags, hidden):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    options = options_of(f"bench ddp-step fsdp-step {flags}")
    assert (options.hidden, options.replays) == (hidden, 0)
    assert options_of("bench ddp-step --hidden 512").hidden == 512


def test_options_override_a_preset(options_of):
    options = options_of("bench fused-norm --preset Llama-70B --rows 4,16 --peers none")
    assert (options.hidden, options.rows, options.peers) == (8192, [4, 16], [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench", "name operations"),
        ("bench allreduce", "'allreduce' is not one of"),
        ("bench all-reduce -b lots", "a size such as 8K"),
        ("bench all-reduce -b 0", "a size such as 8K"),
        ("bench all-reduce -b 1M -e 1K", "above -e"),
        ("bench all-reduce -f 1", "an integer from 2"),
        ("bench all-reduce --rows 8,", "an integer from 1"),
        ("bench all-reduce --timeout nan", "positive number of seconds"),
        ("bench all-reduce --peers mpi", "'mpi' is not one of"),
        ("bench all-reduce --mps", "--mps needs --ranks"),
        ("bench all-reduce --json missing/folder/run.json", "cannot write"),
        ("bench fused-norm -d int8", "not int8"),
        ("bench fused-norm --hidden 40000", "up to 32768"),
        ("bench quantize --quant none", "needs a format"),
        ("bench quantize --quant mxfp4 --hidden 33", "even hidden size"),
        ("bench moe --layout packed", "--layout is for dispatch-combine"),
        ("bench all-reduce ddp-step", "time all-reduce in another run"),
        ("bench fsdp-step -G 5", "runs eagerly"),
        ("bench --load missing.json", "missing.json"),
        ("tune barrier", "no algorithms"),
    ],
)
def test_bad_arguments_are_refused(line, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert cause in capsys.readouterr().err


def test_ranks_is_refused_under_a_launcher(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "barrier", "--ranks", "2"])
    assert "already runs under one" in capsys.readouterr().err


def test_version_1_keeps_every_field(tmp_path):
    Report.load(VERSION_1).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "has format version 2, and this symfuse reads version 1"),
        ({"format": "symfuse-tuning"}, "is not a report"),
        ({"points": [{}]}, "is damaged"),
    ],
)
def test_other_files_are_refused(change, cause, tmp_path):
    path = tmp_path / "run.json"
    path.write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        Report.load(path)


@pytest.fixture
def report():
    """The saved report's first all-reduce, with round times."""
    report = Report.load(VERSION_1)
    point = report.by_operation()["all-reduce"][0]
    point.size, point.count, point.link_bytes = 8000, 4000, 12000
    point.results = {
        name: Result(graph_us=time, eager_us=20.0, wrong=0, setting="some")
        for name, time in (("symfuse/heap", 4.0), ("nccl", 10.0))
    }
    point.skipped = {"flashinfer": "it is not installed"}
    report.points, report.ranks_per_gpu = [point], 4
    return report


def test_the_table_has_nccl_tests_columns_and_the_comparison(report):
    report.notes.append("two\nlines")
    text = table.render(report)
    rows = [line.split() for line in text.splitlines() if line and not line.startswith("#")]
    assert " ".join(rows[0]) == "8000 4000 bfloat16 sum 4.00 2.00 3.00 0 20.00 symfuse/heap some"
    assert "10.00 (2.50x)" in text
    assert "No flashinfer: it is not installed" in text
    assert report.hardware in text
    assert "Ranks share a GPU" in text


@pytest.mark.parametrize("contender", ["symfuse/heap", "nccl"])
def test_a_wrong_result_gets_no_speed_up(report, contender):
    report.points[0].results[contender].wrong = 3
    assert "2.50x" not in table.render(report)


@pytest.mark.parametrize(
    ("operation", "field", "caption"),
    [("dispatch-combine", "host_us", "The host's time"), ("ddp-step", "peak_bytes", "Peak memory")],
)
def test_a_further_figure_gets_a_table(report, operation, field, caption):
    [point] = report.points
    point.operation, point.rows = operation, 8
    assert caption not in table.render(report)
    setattr(point.results["nccl"], field, 3 * 2**20 if field == "peak_bytes" else 3)
    assert f"# 8 - 3.0 # {caption}" in " ".join(table.render(report).split())


def test_saved_reports_are_plotted_together(report, tmp_path):
    pytest.importorskip("matplotlib")
    report.world_size = 4
    report.save(tmp_path / "4.json")
    picture = tmp_path / "all.svg"
    assert (
        main(["bench", "--load", str(VERSION_1), str(tmp_path / "4.json"), f"--plot={picture}"])
        == 0
    )
    for label in ("2 ranks on", "4 ranks on", "gloo", "nccl", "memory floor"):
        assert label in picture.read_text()


@pytest.mark.parametrize(
    ("times", "steps"),
    [
        ({1: {"a": 1, "b": 2}, 100: {"a": 9, "b": 3}}, [(0, "a"), (11, "b")]),
        ({1: {"a": 1, "b": 2}, 100: {"a": 9, "b": 8.9}}, [(0, "a")]),
        ({4: {"a": 1, "b": 2}, 100: {"b": 3}}, [(0, "a"), (5, "b")]),
        ({1: {}, 100: {"b": 3}}, [(0, "b")]),
    ],
    ids=["between two sizes", "within the noise", "at an algorithm's limit", "nothing ran"],
)
def test_crossovers(times, steps):
    assert crossovers.crossovers(times) == steps


def test_tuning_one_operation_keeps_the_others(report, tmp_path, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TUNING_DIR", str(tmp_path))
    earlier = {"broadcast/heap": [(0, "direct")]}
    tuning.save(report.hardware, report.world_size, earlier)
    fast, slow = report.points[0].results.values()
    report.points[0].results = {"symfuse/heap/packets": slow, "symfuse/heap/direct": fast}
    crossovers.store(report)
    stored = tuning.load(report.hardware, report.world_size, algorithms_of("all_reduce"))
    assert stored == earlier | {"all_reduce/heap": [(0, "direct")]}


def test_a_deadline_ends_a_stuck_step_after_its_last_words():
    script = """
import runpy, sys, threading
deadline = runpy.run_path(sys.argv[1])["deadline"]
with deadline(0.01, lambda: print("last words", flush=True)):
    threading.Event().wait()
"""
    module = Path(command.__file__).with_name("deadline.py")
    done = subprocess.run([sys.executable, "-c", script, module], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "last words\n")
