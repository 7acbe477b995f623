"""What a run ends with, and what two saved runs say of each other. All times are made up."""

import dataclasses
import json
from pathlib import Path

import pytest

from symfuse.bench import progress, table
from symfuse.bench.noise import Timing
from symfuse.bench.report import Report, Result
from symfuse.bench.verdict import verdict
from symfuse.cli import main

pytestmark = pytest.mark.tooling

VERSION_1 = Path(__file__).with_name("test_bench_v1.json")


def result(time, spread=0.0, **fields):
    repeats = [time + step * spread / 2 for step in (-1, -1, 0, 1, 1)]
    usual = {"graph_us": time, "eager_us": 50.0, "wrong": 0, "setting": "some"}
    return Result(**usual | fields, repeats_us=repeats)


def report_of(*results):
    """All-reduces of 1 KiB, 2 KiB and so on."""
    report = Report.load(VERSION_1)
    report.points = [
        dataclasses.replace(report.points[1], size=1024 << index, results=each)
        for index, each in enumerate(results)
    ]
    return report


def loaded(capsys, *paths):
    assert main(["bench", "--load", *map(str, paths)]) == 0
    return [" ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines()]


def test_one_slow_repeat_is_not_the_noise():
    assert Timing.of([10, 11, 500, 9, 8]) == (10, 2)
    assert Timing.of([10, 11, 500]) == (11, 490)
    assert Timing.of([10, 12]) == (11, None)


def test_wins_ties_and_losses_against_the_fastest_right_peer():
    report = report_of(
        {"symfuse/heap": result(5), "nccl": result(20), "flashinfer": result(10)},
        {"symfuse/heap": result(5), "nccl": result(20), "flashinfer": result(1, wrong=2)},
        {"symfuse/heap": result(10, spread=2), "nccl": result(12, spread=1)},
        {"symfuse/heap": result(100), "nccl": result(102), "bare-gemm": result(1)},
        {"symfuse/heap": result(10), "nccl": result(8), "symfuse/heap/direct": result(1)},
        {"symfuse/heap": result(1, wrong=1), "nccl": result(8)},
    )
    assert verdict(report)[1:] == [
        "all-reduce, bfloat16",
        "  symfuse/heap wins at 1KiB to 2KiB (2x to 4x flashinfer, nccl); "
        "ties at 4KiB to 8KiB (1.02x to 1.2x nccl); loses at 16KiB (0.8x nccl); is WRONG at 32KiB",
        "In all, symfuse wins 2, ties 2, loses 1, is WRONG 1. "
        "A tie is a difference within the noise.",
    ]


def test_erratic_times_are_no_tie():
    lines = verdict(report_of({"symfuse/heap": result(100, spread=99), "nccl": result(10)}))
    assert lines[2] == "  symfuse/heap is too noisy to tell at 1KiB (0.1x nccl)"


def test_ordinary_tensors_meet_peers_on_ordinary_tensors():
    ours = {"symfuse/heap": result(4), "symfuse/ordinary": result(5)}
    lines = verdict(report_of(ours | {"nccl": result(10), "torch-symm": result(2)}))
    assert lines[2:4] == [
        "  symfuse/heap loses at 1KiB (0.5x torch-symm)",
        "  symfuse/ordinary wins at 1KiB (2x nccl)",
    ]
    assert verdict(report_of(ours)) == ["No verdict: symfuse and a peer have no size in common."]


def test_a_file_without_repeats_says_so(capsys):
    ending = loaded(capsys, VERSION_1)[-2:]
    assert "loses 4. Too few repeats to tell the noise" in ending[0]
    assert "interpreter" in ending[1]


def test_the_peak_of_memory_is_shown_over_the_routed_rows():
    peaks = {"symfuse/ordinary": 3 << 20, "vllm": 5 << 20, "deepgemm/bare": 7 << 20}
    report = report_of({name: result(1, peak_bytes=peak) for name, peak in peaks.items()})
    report.points[0].routed_bytes = 2 << 20
    rows = [" ".join(line.split()) for line in table.render(report).splitlines()]
    assert "# 1K 2.0 3.0 (1.50x) 5.0 (2.50x)" in rows


def test_each_change_stands_beside_its_noise(capsys, tmp_path):
    before = report_of(*[{"symfuse/heap": result(10, spread=0.5)}] * 4)
    times = result(8), result(10.5), result(12, spread=1), result(1, wrong=1)
    after = report_of(*({"symfuse/heap": time} for time in times))
    after.software["triton"] = "4.0"
    before.save(tmp_path / "before.json")
    after.save(tmp_path / "after.json")
    assert loaded(capsys, tmp_path / "before.json", tmp_path / "after.json")[-10:] == [
        "The version of triton changed from 3.9.0 to 4.0",
        "",
        "all-reduce, bfloat16",
        "size before after change noise contender outcome",
        "1024 10.000 8.000 -20.0% 6.2% symfuse/heap faster",
        "2048 10.000 10.500 +5.0% 6.6% symfuse/heap level",
        "4096 10.000 12.000 +20.0% 15.0% symfuse/heap SLOWER",
        "",
        "1 faster, 1 SLOWER, 1 level. Level is a change within the noise.",
        "Left out: 1 that only one of the reports has a right result for.",
    ]


def test_an_old_file_is_compared_with_a_new_one_of_as_many_ranks(capsys, tmp_path):
    after = report_of({"gloo": result(100)})
    after.save(tmp_path / "after.json")
    lines = loaded(capsys, VERSION_1, tmp_path / "after.json")
    assert "1024 200.000 100.000 -50.0% 2.2%? gloo faster" in lines
    after.world_size = 4
    after.save(tmp_path / "after.json")
    assert loaded(capsys, VERSION_1, tmp_path / "after.json")[-1].endswith("have 2 and 4 ranks.")


def test_engine_reports_are_compared(capsys, tmp_path):
    before = VERSION_1.with_name("test_engine_v1.json")
    data = json.loads(before.read_text())
    times = data["steps"][0]["times_ms"]
    times["symfuse"] = [2 * time for time in times["symfuse"]]
    (tmp_path / "after.json").write_text(json.dumps(data))
    lines = loaded(capsys, before, tmp_path / "after.json")
    assert "decode 1 3.000 6.000 +100.0% 20.0% symfuse SLOWER" in lines
    assert lines[-1].startswith("0 faster, 1 SLOWER, 11 level.")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_other_tools_saved_again(tmp_path, encoding):
    text = VERSION_1.read_text().replace(".0,", ",").replace('"rows": 8', '"rows": 8.0')
    (tmp_path / "run.json").write_text(text, encoding, newline="\r\n")
    assert table.render(Report.load(tmp_path / "run.json")) == table.render(Report.load(VERSION_1))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"eager_us": 400.0', '"eager_us": "400"', "symfuse/ordinary.eager_us cannot be '400'"),
        ('"eager_us": 400.0', '"eager_us": NaN', "eager_us cannot be nan"),
        ('"eager_us": 400.0', '"eager_us": 0', "times must be positive"),
        ('"complete": true', '"complete": "false"', "report.complete cannot be 'false'"),
        ('"count": 512,', "", r"report.points\[1\] has no count"),
    ],
)
def test_a_damaged_field_is_named(tmp_path, old, new, cause):
    (tmp_path / "run.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=cause):
        Report.load(tmp_path / "run.json")


def test_progress_has_the_time_left(monkeypatch):
    now, said = [0.0], []
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    run = progress.Progress(100, said.append)
    for message in "aaaab":
        run.begin(message)
        now[0] += 4
        run.end()
    run.drop(90)
    run.begin("c")
    assert said == [
        "[  0.0 s] a: 1 of 100",
        "[ 12.0 s] a: 4 of 100, about 6 min left",
        "[ 16.0 s] b: 5 of 100, about 6 min left",
        "[ 20.0 s] c: 6 of 10, about 20 s left",
    ]
