"""`symfuse bench engine` on a small model."""

import json
import os
import subprocess
import sys
from itertools import product

import pytest

from engine_tests.machine import GPUS, machine_variables
from symfuse.bench.engine.lineup import ENGINES


@pytest.mark.gpu  # In the interpreter it takes a quarter of an hour.
@pytest.mark.parametrize(
    ("model", "suffix", "served"),
    [("dense", "", ""), ("moe", "", "symfuse ends"), ("moe", ":ep", "on dispatch and combine")],
    ids=["dense", "moe", "expert-parallel"],
)
def test_every_contender_is_timed(model_folder, tmp_path, model, suffix, served):
    report, plot = tmp_path / "report.json", tmp_path / "plot.png"
    command = [
        sys.executable,
        "-m",
        "symfuse",
        "bench",
        "engine",
        "--ranks=2",
        *["--mps"] * (GPUS == 1),
    ]
    command += ["--model", f"{model_folder(model)}{suffix}", "--rows=1,2", "--prefill=16"]
    command += ["--rounds=2", "--json", report, "--plot", plot]
    done = subprocess.run(
        command, env=os.environ | machine_variables(2), capture_output=True, text=True
    )
    assert done.returncode == 0 and served in done.stderr, done.stderr
    saved = json.loads(report.read_text())
    assert saved["complete"] and len(saved["steps"]) == 3
    for step in saved["steps"]:
        assert {name: len(times) for name, times in step["times_ms"].items()} == dict.fromkeys(
            ["symfuse", "nccl", "own", "limit"], 2
        )
    assert "prefill 16" in done.stdout and plot.stat().st_size


def test_the_engine_streams_as_the_benchmark_expects(start):
    (server := start(symfuse=False)).wait_until_ready()
    events = ENGINES["vllm"].ask(server, [[1, 2], [3]], 20)
    assert sorted(events) == [*product((0, 1), (1, 9, 17, 20))]
