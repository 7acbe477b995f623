"""`symfuse bench engine` on a small model."""

import json
import os
import subprocess
import sys

import pytest

from engine_tests.vllm.servers import GPUS, machine_variables


@pytest.mark.gpu  # In the interpreter it takes a quarter of an hour.
def test_every_contender_is_timed(model_folder, tmp_path):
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
    command += ["--model", model_folder("dense"), "--rows=1,2", "--prefill=16", "--rounds=2"]
    command += ["--json", report, "--plot", plot]
    done = subprocess.run(
        command, env=os.environ | machine_variables(2), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    saved = json.loads(report.read_text())
    assert saved["complete"] and len(saved["steps"]) == 3
    for step in saved["steps"]:
        assert {name: len(times) for name, times in step["times_ms"].items()} == dict.fromkeys(
            ["symfuse", "nccl", "own", "limit"], 2
        )
    assert "prefill 16" in done.stdout and plot.stat().st_size
