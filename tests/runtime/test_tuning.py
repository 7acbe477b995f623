"""Stored tuning tables."""

import json

import pytest

from symfuse.api.operations import algorithms_of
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
        ({"version": 2}, "version is 2"),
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
