"""The private MPS daemon's life, with a script in place of NVIDIA's control program."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from symfuse.launchers.mps import private_mps
from symfuse.launchers.run import run

pytestmark = pytest.mark.tooling

CONTROL = """#!/bin/sh
if [ "$1" = -d ]; then order=start; else read -r order; fi
echo "${order%% *} $CUDA_MPS_PIPE_DIRECTORY" >>"$ORDERS"
[ -z "$REFUSAL" ] || { echo "$REFUSAL" >&2; exit 1; }
"""


@pytest.fixture
def orders(tmp_path, monkeypatch):
    """The file in which the control program notes each order and the daemon that it was for."""
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(CONTROL)
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ORDERS", str(tmp_path / "orders"))
    return tmp_path / "orders"


def test_the_daemon_stops_after_an_exception(orders):
    with pytest.raises(KeyError), private_mps() as additions:
        pipe = additions["CUDA_MPS_PIPE_DIRECTORY"]
        assert Path(pipe).is_dir()
        assert orders.read_text() == f"start {pipe}\n"
        raise KeyError
    assert orders.read_text() == f"start {pipe}\nquit {pipe}\n"
    assert not Path(pipe).parent.exists()


def test_the_daemon_stops_when_its_owner_is_killed(orders):
    os.mkfifo(orders)
    code = "from symfuse.launchers.mps import *\nwith private_mps(): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code], **pipes, cwd=Path(__file__).parents[2]
    ) as owner:
        started = orders.read_text()
        owner.stdout.readline()
        owner.send_signal(signal.SIGKILL)
        assert orders.read_text() == started.replace("start", "quit", 1)


def test_ranks_are_clients_of_the_daemon(orders):
    code = "import os; os.system('echo rank $CUDA_MPS_PIPE_DIRECTORY >>$ORDERS')"
    assert run(["-c", code], ranks=1, mps=True) == 0
    steps, pipes = zip(*map(str.split, orders.read_text().splitlines()), strict=True)
    assert steps == ("start", "rank", "quit")
    assert len(set(pipes)) == 1


@pytest.mark.parametrize(
    ("visible", "for_clients"), [("2,5", "0,1"), ("GPU-8f6e", None), ("", None)]
)
def test_clients_use_the_daemons_gpu_numbers(orders, monkeypatch, visible, for_clients):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with private_mps() as additions:
        assert additions.get("CUDA_VISIBLE_DEVICES") == for_clients


def test_a_failed_start_gives_the_reason(orders, monkeypatch):
    monkeypatch.setenv("REFUSAL", "no driver")
    with pytest.raises(ChildProcessError, match="did not start: no driver"), private_mps():
        pass
