"""Stored tuning tables."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from symfuse.api.operations import algorithms_of
from symfuse.bench import crossovers
from symfuse.bench.report import Report, Result
from symfuse.runtime.startup import tuning

HARDWARE = "NVIDIA H100 80GB HBM3, 8 ranks per GPU"
# As the first release wrote it, under this file name. Every later release must read it.
VERSION_1 = {
    "format": "symfuse-tuning",
    "version": 1,
    "hardware": HARDWARE,
    "world_size": 8,
    "choices": {"all_reduce/heap": [[0, "packets"], [4096, "direct"]]},
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMFUSE_TUNING_DIR", str(tmp_path))
    return tmp_path / "nvidia-h100-80gb-hbm3-8-ranks-per-gpu.world-8.json"


def test_a_version_1_table_is_read(path):
    path.write_text(json.dumps(VERSION_1))
    choices = tuning.load(HARDWARE, 8, algorithms_of("all_reduce"))
    picks = [tuning.lookup(choices, "all_reduce/heap", size) for size in (0, 4095, 4096, 1 << 40)]
    assert picks == ["packets", "packets", "direct", "direct"]
    assert tuning.lookup(choices, "all_reduce/ordinary", 1) is None


@pytest.mark.filterwarnings("error")
def test_tables_are_kept_by_hardware_and_world_size(path):
    choices = {"broadcast/ordinary": [(0, "streamed")]}
    assert tuning.save(HARDWARE, 8, choices) == path
    assert tuning.load(HARDWARE, 8, algorithms_of("all_reduce")) == choices
    assert (
        tuning.load(HARDWARE, 4, algorithms_of("all_reduce"))
        == tuning.load("another GPU", 8, algorithms_of("all_reduce"))
        == {}
    )


@pytest.mark.parametrize("mark", ["utf-8-sig", "utf-16"])
def test_a_table_saved_by_another_editor_is_read(path, mark):
    path.write_text(json.dumps(VERSION_1, indent=4).replace("\n", "\r\n"), encoding=mark)
    assert tuning.load(HARDWARE, 8, algorithms_of("all_reduce"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value"),
        (b"\xff\xfe\xfd", "decode"),
        (b"[1]", "no choices"),
        (json.dumps(VERSION_1).encode()[:-9], "char"),
        ({"version": 3}, "version is 3"),
        ({"choices": {"all_reduce/heap": [[0, "nccl"]]}}, "all_reduce/heap"),
        ({"choices": {"all_reduce/library": [[0, "direct"]]}}, "all_reduce/library"),
        ({"hardware": "MI300X"}, "MI300X"),
        ({"world_size": 4}, "world_size is 4"),
        ({"choices": {"all_reduce/heap": [[0, "ring"]]}}, "all_reduce/heap"),
        ({"choices": {"all_reduce/heap": [[9, "direct"], [0, "packets"]]}}, "ascending"),
        ({"choices": {"all_reduce/heap": 3}}, "all_reduce/heap"),
    ],
)
def test_a_damaged_or_foreign_table_is_named_and_left_alone(path, content, cause):
    if isinstance(content, dict):
        content = json.dumps(VERSION_1 | content).encode()
    path.write_bytes(content)
    with pytest.warns(UserWarning, match=f"{path.name}.*{cause}"):
        assert tuning.load(HARDWARE, 8, algorithms_of("all_reduce")) == {}
    assert path.read_bytes() == content


def test_a_table_for_another_key_is_named_once(path, caplog):
    tuning.load(HARDWARE, 2, ())
    assert not caplog.messages  # Nobody has tuned.
    path.write_text(json.dumps(VERSION_1))
    for world_size in (4, 4, 1):
        assert tuning.load(HARDWARE, world_size, ()) == {}
    (line,) = caplog.messages
    assert f"is for 4 ranks on {HARDWARE}" in line and path.stem in line and "\n" not in line


def report_of(times):
    """An all-reduce's times by size: symfuse's, and NCCL's first setting. Copies are free."""
    report = Report.load(Path(__file__).parents[1] / "bench" / "test_bench_v1.json")

    def result(time_us, **tried):
        return Result(graph_us=time_us, eager_us=time_us, wrong=0, setting="", tried=tried)

    points = []
    for size, (ours, nccl) in times.items():
        results = {"symfuse/ordinary/streamed": result(ours), "symfuse/heap/direct": result(1)}
        results |= {"nccl": result(1, usual=nccl, pinned=1)} if nccl else {}
        skipped = {} if nccl else {"nccl": "it needs a GPU"}
        points.append(
            replace(
                report.points[0],
                operation="all-reduce",
                size=size,
                results=results,
                skipped=skipped,
            )
        )
    return replace(report, hardware=HARDWARE, world_size=8, copy_gb_per_s=1e9, points=points)


@pytest.mark.parametrize(
    ("times", "steps", "advice"),
    [
        ({100: (5, 20), 400: (90, 60)}, [(0, "symfuse"), (201, "nccl")], "SYMFUSE_NCCL_HANDOVER=1"),
        ({100: (90, 60)}, [(0, "symfuse"), (100, "nccl")], "SYMFUSE_NCCL_HANDOVER=1"),
        ({100: (5, 20), 400: (90, 85)}, [(0, "symfuse")], "NCCL is faster at no size"),
        ({100: (5, 20), 400: (90, "wrong result")}, [(0, "symfuse")], "NCCL is faster at no size"),
        ({100: (5, None)}, None, "Not compared with NCCL: it needs a GPU"),
    ],
    ids=["large sizes", "all that were tried", "not by enough", "wrong", "absent"],
)
def test_tuning_adds_the_crossover_against_nccl_to_a_version_1_table(path, times, steps, advice):
    path.write_text(json.dumps(VERSION_1 | {"choices": {"broadcast/heap": [[0, "direct"]]}}))
    assert advice in crossovers.store(report_of(times))
    stored = tuning.load(HARDWARE, 8, algorithms_of("all_reduce"))
    assert stored.get("all_reduce/library") == steps
    assert stored["broadcast/heap"] == [(0, "direct")]
    assert json.loads(path.read_text())["version"] == 2


def test_an_all_reduce_by_nccl_pays_for_its_copy(path):
    report = replace(report_of({1 << 20: (90, 60)}), copy_gb_per_s=50)  # 42 us
    assert "NCCL is faster at no size" in crossovers.store(report)
