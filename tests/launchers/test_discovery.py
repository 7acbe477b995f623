"""Reading a rank's place from its launcher's variables, and choosing its device and backend."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from symfuse import UnsupportedDeviceError
from symfuse.launchers import marks, mpi
from symfuse.launchers.discovery import discover, launched, marked_placement
from symfuse.launchers.rendezvous import first_host
from symfuse.launchers.startup import choose_backend, select_device

pytestmark = pytest.mark.tooling

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0"
MPICH = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=3"
BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=6 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = f"{BATCH_SCRIPT} SLURM_STEP_NUM_TASKS=6 SLURM_PROCID=4 SLURM_LOCALID=2"
ONE_TASK = f"{BATCH_SCRIPT} SLURM_STEP_NUM_TASKS=1"
PALS = "PALS_RANKID=2 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=2"
PMI_PORT = "PMI_ID=0 PMI_PORT=here:4000 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2"
MASTER = "MASTER_ADDR=first MASTER_PORT=29500"
STALE = "RANK=0 WORLD_SIZE=1"


@pytest.fixture
def environment(monkeypatch):
    def parse(text):
        return dict(pair.split("=") for pair in text.split())

    def replace(text, *ancestors):
        monkeypatch.setattr(os, "environ", parse(text))
        monkeypatch.setattr(marks, "_earlier_environments", lambda: map(parse, ancestors))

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
        (f"{ONE_TASK} PMI_RANK=1 PMI_SIZE=2", ("MPICH", 1, 2, 1)),
        (f"{PALS} PMI_RANK=2 PMI_SIZE=4", ("MPICH", 2, 4, 0)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", ("MVAPICH", 1, 2, 1)),
        ("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1", ("Flux", 3, 4, 1)),
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 PMIX_RANK=1", ("jsrun", 1, 2, 1)),
        (f"{SRUN} PMIX_RANK=4 PMIX_NAMESPACE=slurm.pmix.7.0", ("Slurm", 4, 6, 2)),
        (f"{SRUN} PALS_RANKID=4 PMI_RANK=4 PMI_SIZE=6", ("Slurm", 4, 6, 2)),
        (f"{ONE_TASK} SLURM_PTY_PORT=4000 PMIX_RANK=0", ("python", 0, 1, 0)),
        (f"{ONE_TASK} RANK=1 WORLD_SIZE=2", ("torchrun", 1, 2, 1)),
        (f"{OPEN_MPI} RANK=1 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=a", ("torchrun", 1, 2, 1)),
        (f"{TORCHRUN} PMI_SIZE=2 MV2_COMM_WORLD_SIZE=1", ("torchrun", 5, 8, 1)),
    ],
)
def test_the_innermost_launcher_decides(environment, variables, expected):
    environment(variables)
    found = discover()
    assert (found.launcher, found.rank, found.world_size, found.local_rank) == expected
    assert launched() == (found.launcher != "python")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"{SRUN} WORLD_SIZE=6 {MASTER}", ("master", 4, 6, 2)),
        (f"{SRUN} WORLD_SIZE=6 LOCAL_RANK=0", ("slurm", 4, 6, 2)),
        (f"{OPEN_MPI} RANK=2 WORLD_SIZE=3 {MASTER}", ("master", 2, 3, 0)),
        (f"{OPEN_MPI} RANK=2 WORLD_SIZE=3 LOCAL_RANK=1", ("mpi", 2, 3, 1)),
        (f"{PALS} WORLD_SIZE=4 {MASTER}", ("master", 2, 4, 0)),
        (f"PMIX_RANK=1 WORLD_SIZE=2 {MASTER}", ("master", 1, 2, 1)),
    ],
)
def test_variables_that_agree_complete_each_other(environment, variables, expected):
    environment(variables)
    found = discover()
    assert (found.rendezvous, found.rank, found.world_size, found.local_rank) == expected


def test_of_variables_that_disagree_the_later_win(environment):
    environment(f"{STALE} {OPEN_MPI}", f"{STALE} {OPEN_MPI}", STALE)
    assert (discover().rank, discover().world_size) == (2, 3)
    environment(f"RANK=1 WORLD_SIZE=2 {SRUN}", SRUN, "")
    assert (discover().rank, discover().world_size) == (1, 2)
    a_rank = f"{TORCHRUN} TORCHELASTIC_RUN_ID=a"
    environment(f"{a_rank} {MPICH}", a_rank)
    assert (discover().rank, discover().world_size) == (1, 4)


def test_a_rank_is_refused_if_a_peer_may_agree_with_its_stale_variables(environment):
    environment(f"RANK=0 WORLD_SIZE=3 {OPEN_MPI}", "RANK=0 WORLD_SIZE=3")
    with pytest.raises(ValueError, match=r"OMPI_COMM_WORLD_RANK=2.* RANK=0 WORLD_SIZE=3"):
        discover()


def test_real_ancestors_show_which_variables_came_last():
    ask = f"import runpy; print(*runpy.run_path({marks.__file__!r})['set_last']('A', 'B'))"
    # Without ";:" a shell would become its command, and leave no ancestor.
    for outer, inner in ("AB", "BA"):
        script = f'{inner}=1 sh -c \'"$0" -c "$1";:\' "$0" "$1";:'
        command = ["/bin/sh", "-c", script, sys.executable, ask]
        assert subprocess.check_output(command, env={outer: "1"}, text=True).strip() == inner


def pretend_mpi(monkeypatch, size):
    library = mock.Mock(get_vendor=lambda: ("Some MPI", ()))
    library.COMM_WORLD.size, library.COMM_WORLD.Split_type().rank = size, 1
    monkeypatch.setattr(mpi, "_load", lambda _: library)


@pytest.mark.parametrize(
    ("variables", "launcher", "rank"),
    [
        ("PMIX_RANK=3", "PMIx", 3),
        (f"{SRUN} PMIX_RANK=3 PMIX_NAMESPACE=prterun-a@1", "PMIx", 3),
        (PALS, "PALS", 2),
        (PMI_PORT, "MPICH's -pmi-port", 0),
        ("ALPS_APP_PE=1", "aprun", 1),
    ],
)
def test_mpi_tells_a_size_that_no_variable_does(
    environment, monkeypatch, variables, launcher, rank
):
    environment(variables)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert launched()
    with pytest.raises(ImportError, match=f"{launcher}.*mpi4py.*WORLD_SIZE"):
        discover()
    pretend_mpi(monkeypatch, size=1)
    with pytest.raises(RuntimeError, match=f"{launcher} .* rank {rank} .* sees 1.*Some MPI"):
        discover()
    pretend_mpi(monkeypatch, size=4)
    found = discover()
    assert (found.launcher, found.rank, found.world_size, found.local_rank) == (
        launcher,
        rank,
        4,
        1,
    )


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ("PMIX_RANK=0", "PMIx"),
        (f"PMIX_RANK=0 {STALE}", "PMIx"),
        (f"{SRUN} {STALE} TORCHELASTIC_RUN_ID=a", "Slurm"),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", "Slurm"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", None),
        (ONE_TASK, None),
    ],
)
def test_one_of_several_never_runs_alone_in_silence(
    environment, monkeypatch, caplog, variables, named
):
    environment(variables)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert discover().world_size == 1
    assert f"runs alone, though {named}" in caplog.text if named else not caplog.text


@pytest.mark.parametrize(
    ("variables", "expected"), [("", None), ("WORLD_SIZE=2", None), (SRUN, 2), (PALS, 0)]
)
def test_a_rank_with_a_group_needs_only_its_local_rank(environment, variables, expected):
    environment(variables)
    assert getattr(marked_placement(), "local_rank", None) == expected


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
        ("PMIX_RANK=x", "PMIX_RANK='x' must be an integer"),
        (
            f"{STALE} {OPEN_MPI}",
            "Open MPI .*_RANK=2 .*_SIZE=3, but it also has RANK=0 WORLD_SIZE=1",
        ),
        (f"{STALE} {PMI_PORT}", "PMI_ID=0 MPI_LOCALNRANKS=2, but it also has RANK=0"),
        (f"WORLD_SIZE=8 {SRUN}", "SLURM_STEP_NUM_TASKS=6, but it also has WORLD_SIZE=8"),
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
