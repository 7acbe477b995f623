"""`symfuse doctor`, on this machine and on made-up ones."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
import triton

from symfuse import cli
from symfuse.doctor import checks, command, self_test
from symfuse.runtime.arch import arch_of

pytestmark = pytest.mark.tooling


@pytest.fixture
def doctor(capsys):
    def run(*argv):
        return cli.main(["doctor", *argv]), " ".join(capsys.readouterr().out.split())

    return run


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No GPU, no program on the PATH, and a self-test that finds nothing."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(checks, "gpu_count", lambda: 0)
    monkeypatch.setattr(checks, "_DRIVER_FILES", ())
    monkeypatch.setattr(command, "self_test", lambda *_: iter(()))
    return tmp_path


@pytest.fixture
def three_gpus(monkeypatch, bare_machine):
    """The last is too old, and has no peer access."""

    def properties(device):
        major = 7 if getattr(device, "index", device) == 2 else 9
        return SimpleNamespace(
            name="Card", multi_processor_count=132, total_memory=80 << 30, major=major, minor=0
        )

    monkeypatch.setattr(checks, "gpu_count", lambda: 3)
    monkeypatch.setattr(checks, "arch_of", arch_of.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: 2 not in (a, b))


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_this_machine_passes(doctor, pytestconfig):
    device = pytestconfig.getoption("device")
    status, text = doctor("--device", device, "--ranks", "2", "--timeout", "400")
    assert f"ok 2 ranks on {device}: all-reduces and a fused norm are right" in text
    assert f"triton {triton.__version__}" in text
    assert status == 0


def test_no_gpu_is_a_failure_only_if_one_is_asked_for(doctor, bare_machine):
    status, text = doctor()
    assert (status, "note no GPU: kernels run on the CPU" in text) == (0, True)
    status, text = doctor("--device", "cuda")
    assert (status, "FAILED PyTorch sees no GPU Fix:" in text) == (1, True)
    assert "skipped until the failures above are fixed" in text


def test_an_old_package(doctor, bare_machine, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    status, text = doctor()
    assert "FAILED torch 2.9.1+cu128 is too old Fix: pip install 'torch>=2.11'" in text
    assert status == 1


def test_gpus_and_their_peer_access(doctor, three_gpus):
    status, text = doctor()
    assert "ok cuda:1 Card, 132 SMs, 80" in text
    assert "cuda:2 is sm_70; symfuse supports" in text
    assert "warning from \\ to 0 1 2 0 - yes NO 1 yes - NO 2 NO NO - Fix:" in text
    assert status == 1


def test_mps(three_gpus, bare_machine):
    assert next(checks.mps()).status == "warning"
    script(bare_machine / "nvidia-cuda-mps-control", "")
    assert "no daemon runs" in next(checks.mps()).text
    (bare_machine / "control").touch()
    assert "a daemon has its pipes" in next(checks.mps()).text


@pytest.mark.parametrize(
    ("python", "expected"),
    [
        ("echo Open MPI", "ok mpi4py loads Open MPI"),
        ("echo MPICH", "which is another MPI Fix: Set MPI4PY_LIBMPI"),
        ("echo \"ImportError: No module named 'mpi4py'\" >&2; exit 1", "Fix: pip install mpi4py"),
    ],
)
def test_mpi(doctor, bare_machine, python, expected):
    script(bare_machine / "mpirun", "echo 'mpirun (Open MPI) 4.1.6'")
    script(bare_machine / "python", python)
    status, text = doctor()
    assert expected in text
    assert status == 0


def test_a_machine_that_cannot_share_memory(doctor, bare_machine, monkeypatch):
    def forbidden(*_):
        raise PermissionError("not permitted")

    monkeypatch.setattr(os, "memfd_create", forbidden)
    monkeypatch.setattr(checks, "_available_memory", lambda: 1 << 20)
    status, text = doctor()
    assert "FAILED cannot share a memfd: not permitted Fix:" in text
    assert "pass a smaller heap_size" in text
    assert status == 1


def test_a_check_that_raises_does_not_stop_the_others(doctor, three_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: 1 / 0)
    _, text = doctor()
    assert "FAILED this check raised ZeroDivisionError" in text
    assert "is free in /dev/shm" in text


@pytest.mark.parametrize(
    ("last_rank", "seconds", "expected", "fix"),
    [
        ("exec sleep 600", 2, "did not finish within 2 s", "--timeout"),
        ("kill -KILL $$", 60, "rank 1 ended with exit status -9", "symfuse bench"),
        ("echo 'ArithmeticError: a wrong result'; echo bye; exit 1", 60, "wrong result", "ACS"),
    ],
)
def test_a_failed_self_test_leaves_no_rank(
    monkeypatch, tmp_path, last_rank, seconds, expected, fix
):
    pid = tmp_path / "pid"
    body = f"[ $RANK = 0 ] && echo $$ >{pid} && exec sleep 600\n"
    script(tmp_path / "rank", f"{body}until [ -s {pid} ]; do sleep 0.01; done; {last_rank}")
    monkeypatch.setattr(self_test, "_RANK", [tmp_path / "rank"])
    (finding,) = self_test.self_test("cpu", 2, seconds)
    assert (finding.status, expected in finding.text, fix in finding.fix) == ("FAILED", True, True)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)
