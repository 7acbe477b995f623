"""Reading a rank's place from its launcher's variables, and choosing its device and backend."""

import os

import pytest
import torch

from symfuse import UnsupportedDeviceError
from symfuse.launchers.discovery import discover, launched
from symfuse.launchers.rendezvous import first_host
from symfuse.launchers.startup import choose_backend, select_device

pytestmark = pytest.mark.tooling

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0"
MPICH = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=3"
BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=6 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = f"{BATCH_SCRIPT} SLURM_STEP_NUM_TASKS=6 SLURM_PROCID=4 SLURM_LOCALID=2"


@pytest.fixture
def environment(monkeypatch):
    def replace(text):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in text.split()))

    return replace


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", ("python", 0, 1, 0)),
        ("RANK= WORLD_SIZE= MASTER_PORT=29500", ("python", 0, 1, 0)),
        (TORCHRUN, ("torchrun", 5, 8, 1)),
        ("RANK=2 WORLD_SIZE=4", ("torchrun", 2, 4, 2)),
        (OPEN_MPI, ("Open MPI", 2, 3, 0)),
        (MPICH, ("MPICH", 1, 4, 3)),
        (SRUN, ("Slurm", 4, 6, 2)),
        (f"{SRUN} PMI_RANK=4 PMI_SIZE=6", ("Slurm", 4, 6, 2)),
        (BATCH_SCRIPT, ("python", 0, 1, 0)),
        (f"{BATCH_SCRIPT} SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=4000", ("python", 0, 1, 0)),
        (f"{SRUN} {TORCHRUN}", ("torchrun", 5, 8, 1)),
        (f"{OPEN_MPI} {TORCHRUN}", ("torchrun", 5, 8, 1)),
        (f"{SRUN} {OPEN_MPI}", ("Open MPI", 2, 3, 0)),
        (f"{SRUN} {MPICH}", ("MPICH", 1, 4, 3)),
        (f"{BATCH_SCRIPT} {MPICH}", ("MPICH", 1, 4, 3)),
    ],
)
def test_the_innermost_launcher_decides(environment, variables, expected):
    environment(variables)
    found = discover()
    assert (found.launcher, found.rank, found.world_size, found.local_rank) == expected
    assert launched() == (found.launcher != "python")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=1", "torchrun.*WORLD_SIZE is unset"),
        ("WORLD_SIZE=2", "torchrun.* RANK is unset"),
        ("PMI_SIZE=2", "MPICH.*PMI_RANK is unset"),
        ("SLURM_STEP_NUM_TASKS=2", "Slurm.*SLURM_PROCID is unset"),
        ("RANK=one WORLD_SIZE=2", "RANK='one' must be an integer from 0 to 1"),
        ("RANK=2 WORLD_SIZE=2", "RANK='2' must be an integer from 0 to 1"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE='0'"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_RANK=-1", "OMPI_COMM_WORLD_LOCAL_RANK='-1'"),
    ],
)
def test_bad_variables_are_named(environment, variables, message):
    environment(variables)
    with pytest.raises(ValueError, match=message):
        discover()


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("gpu7", "gpu7"),
        ("a,b", "a"),
        ("gpu[07-09,12],cpu1", "gpu07"),
        ("login,gpu[1,3]", "login"),
        ("rack[2-3]-n[08,10].ib", "rack2-n08.ib"),
    ],
)
def test_first_host_of_a_slurm_list(nodes, expected):
    assert first_host(nodes) == expected


@pytest.fixture
def current_gpu(monkeypatch):
    """Pretends that there are four GPUs, and records which were made current."""
    calls = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    return calls


@pytest.mark.parametrize(
    ("wanted", "local_rank", "index"),
    [(None, 3, 3), (None, 6, 2), ("cuda", 5, 1), ("cuda:0", 3, 0), (2, 1, 2)],
)
def test_ranks_wrap_around_the_gpus(current_gpu, wanted, local_rank, index):
    assert select_device(wanted, local_rank) == torch.device("cuda", index)
    assert current_gpu == [index]


def test_the_cpu_can_be_chosen_beside_gpus(current_gpu):
    assert select_device("cpu", 1) == torch.device("cpu")
    assert current_gpu == []


def test_bad_devices_are_refused(current_gpu):
    with pytest.raises(UnsupportedDeviceError, match="cuda:4: this process sees 4 GPUs"):
        select_device("cuda:4", 0)
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        select_device("gpu", 0)


def test_nccl_serves_only_ranks_with_a_gpu_each(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert choose_backend(["a", "b"]) == "cpu:gloo,cuda:nccl"
    assert choose_backend(["a", "b", "a"]) == "gloo"
    assert choose_backend([""]) == "gloo"
