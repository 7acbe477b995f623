"""`symfuse doctor`, on this machine and on made-up ones."""

import ctypes
import os
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import triton

from symfuse import cli
from symfuse.doctor import checks, command, self_test, toolchain
from symfuse.runtime.arch import arch_of
from symfuse.runtime.startup import links, smi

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
    monkeypatch.setattr(links, "ask", links.ask.__wrapped__)
    monkeypatch.setattr(smi, "ports_of", lambda _: ctypes.CDLL("no-nvml"))
    monkeypatch.delenv("CC", raising=False)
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
    assert re.search(r"all_reduce, ordinary \(cost model\): packets, .*streamed from \d", text)
    assert re.search(r"reduce_scatter_rmsnorm, heap \(cost model\): .*direct", text)
    assert f"triton {triton.__version__}" in text
    assert status == 0


WITHOUT_PEER_ACCESS = """
import sys
from symfuse.doctor import rank
from symfuse.runtime.memory.cpu import CpuProvider
CpuProvider.can_reach = lambda *_: False
rank.main(sys.argv[1], float(sys.argv[2]))
"""


@pytest.mark.slow
def test_a_self_test_that_falls_back_says_why(monkeypatch):
    monkeypatch.setattr(self_test, "_RANK", [sys.executable, "-c", WITHOUT_PEER_ACCESS])
    right, fallback, paths = self_test.self_test("cpu", 2, 400)
    assert (right.status, fallback.status) == ("ok", "warning")
    assert "rank 0 has no peer access to the GPU of rank 1" in fallback.text
    assert "every operation goes through NCCL or Gloo" in paths.text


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
    assert "the links are unknown, so the cost model takes the data sheet's: no-nvml" in text
    assert status == 1


def test_the_link_matrix(doctor, three_gpus, monkeypatch):
    def ports_of(device):
        return smi.Ports(str(device.index), 32, 0, "NVLink", {str(device.index ^ 1): 300})

    monkeypatch.setattr(smi, "ports_of", ports_of)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: True)
    rows = "0 - NVLink 300 PCIe 32 1 NVLink 300 - PCIe 32 2 PCIe 32 PCIe 32 -"
    assert f"ok from \\ to 0 1 2 {rows} in GB/s" in doctor()[1]


def test_a_missing_or_broken_c_compiler(doctor, bare_machine, monkeypatch):
    status, text = doctor()
    assert re.search("warning no C compiler.* apt-get install gcc", text) and status == 0
    assert next(toolchain.toolchain("cuda")).status == "FAILED"
    script(bare_machine / "gcc", "echo gcc 12")
    assert next(toolchain.toolchain("cuda")) == checks.Finding("ok", "gcc 12")
    monkeypatch.setenv("CC", "absent-cc")
    assert next(toolchain.toolchain("cuda")).command == "unset CC"
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda *_: str(bare_machine))
    assert re.search(r"no Python.h in .* apt-get install python3\.\d+-dev", doctor()[1])


@pytest.mark.parametrize(
    ("flags", "blocks", "expected"),
    [
        (None, 0, "cannot write its cache in ~/file/cache"),
        (os.ST_NOEXEC, 1 << 20, "mounted noexec"),
        (0, 1, "with 4KiB free"),
    ],
)
def test_an_unusable_cache(doctor, bare_machine, monkeypatch, flags, blocks, expected):
    (bare_machine / "file").touch()
    monkeypatch.setenv("HOME", str(bare_machine))
    system = SimpleNamespace(f_flag=flags, f_bavail=blocks, f_frsize=4096, f_blocks=1, f_bfree=1)
    monkeypatch.setattr(os, "statvfs", lambda _: system)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(bare_machine / ("file/cache" if flags is None else "cache"))
        _, text = doctor()
    assert re.search(f"{expected}.* export TRITON_CACHE_DIR=", text)
    assert str(bare_machine) not in text


def test_a_full_dev_shm(doctor, bare_machine, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert re.search("warning 0B is free in /dev/shm Fix: .* mount -o remount", doctor()[1])


def test_the_settings_name_no_host(doctor, bare_machine, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    monkeypatch.setenv("NCCL_COMM_ID", "a-host:1")
    _, text = doctor()
    assert "NCCL_P2P_DISABLE=1" in text and "a-host" not in text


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
