"""Slurm, Ray, Accelerate and IPv6. Each job has a network of its own, which reaches nothing else.

A test skips without its program, or without the right to make namespaces.
"""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Every daemon ends with the PID namespace.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]

JOB = """
import os, pathlib, sys
import torch, torch.distributed as dist
import symfuse
from symfuse.launchers import startup

def main():
    select, local_ranks = startup.select_device, []
    startup.select_device = lambda wanted, local: local_ranks.append(local) or select(wanted, local)
    with symfuse.init(timeout=120) as ctx:
        total = symfuse.all_reduce(torch.ones(1), ctx).item()
    pathlib.Path(f"{os.getpid()}.report").write_text(f"{ctx.rank} of {total:g} on {local_ranks[0]}")

def spawned(rank, how):
    if how == "group":
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    else:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="::1", MASTER_PORT="29500")
    main()
    if how == "group":
        dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(spawned, sys.argv[1:], nprocs=2) if sys.argv[1:] else main()
"""
TWO_RANKS = ["0 of 2 on 0", "1 of 2 on 1"]


@pytest.fixture
def shell(tmp_path):
    """Runs a script beside job.py, and returns the ranks' reports."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs iproute2 and unshare")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("may not make namespaces here")
    (tmp_path / "job.py").write_text(JOB)
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    }

    def run(script):
        command = [*ISOLATED, "bash", "-ec", f"ip link set lo up\n{script}\n:"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
        return sorted(report.read_text() for report in tmp_path.glob("*.report"))

    return run


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
ProctrackType=proctrack/pgid
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
TmpFS={folder}
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
CLUSTER = """
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, glibc tells Slurm that there is no IPv4.
export SLURM_CONF=$PWD/slurm.conf
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &
until sinfo 2>/dev/null | grep -q idle; do sleep 0.2; done
"""
MASTER = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"


@pytest.fixture
def slurm(shell, tmp_path):
    """Runs a batch script on a cluster of one node."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))):
        pytest.skip("Slurm is not installed")
    host = socket.gethostname().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=tmp_path))

    def run(script):
        (tmp_path / "batch").write_text(f"#!/bin/bash -e\n{script}\ntouch finished\n")
        wait = "while [[ $(squeue -h) ]]; do sleep 0.5; done"
        return shell(f"{CLUSTER}\nsbatch -n 2 -o log batch\n{wait}\ncat log\ntest -f finished")

    return run


@pytest.mark.parametrize(
    "script",
    [
        "srun python job.py",
        f"export WORLD_SIZE=$SLURM_NTASKS {MASTER}; srun python job.py",
        "srun --mpi=pmi2 python job.py",
        "srun --mpi=cray_shasta python job.py",
        "srun -n 1 python job.py group",
        "srun -n 1 python job.py variables",
        f"export {MASTER}; srun bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=2 python job.py'",
        "srun bash -c 'torchrun --nnodes 2 --node-rank $SLURM_PROCID job.py'",
        "srun -n 1 mpirun -n 2 --oversubscribe --bind-to none --allow-run-as-root python job.py",
    ],
)
def test_slurm(slurm, script):
    two_nodes = ["0 of 2 on 0", "1 of 2 on 0"]
    assert slurm(script) == (two_nodes if "--nnodes" in script else TWO_RANKS)


def test_slurm_with_pmix(slurm):
    script = "srun --mpi=pmix true || { touch finished; exit; }"
    if not (reports := slurm(f"{script}\nsrun --mpi=pmix python job.py")):
        pytest.skip("this Slurm has no PMIx: Debian's needs libpmix-dev")
    assert reports == TWO_RANKS


def test_a_batch_script_is_one_rank(slurm):
    assert slurm("python job.py") == ["0 of 1 on 0"]


def test_srun_under_stale_variables_shows_both(slurm, tmp_path):
    assert slurm("export RANK=0 WORLD_SIZE=1; ! srun python job.py") == []
    both = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2, but it also has RANK=0 WORLD_SIZE=1"
    assert both in (tmp_path / "log").read_text()


RAY = """
import os, ray, job

@ray.remote(num_cpus=1)
class Worker:
    def run(self, rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="::1", MASTER_PORT="29500")
        job.main()

ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
workers = [Worker.remote() for _ in range(2)]
ray.get([worker.run.remote(rank) for rank, worker in enumerate(workers)])
"""


def test_ray_actors_inside_a_task_of_srun(shell, tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    (tmp_path / "driver.py").write_text(RAY)
    script = """
    mount -t tmpfs none /dev/shm  # Ray's sockets need a short path.
    export RAY_TMPDIR=/dev/shm RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
    SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3 SLURM_LOCALID=0 python driver.py
    """
    assert shell(script) == TWO_RANKS


def test_accelerate(shell):
    if importlib.util.find_spec("accelerate") is None:
        pytest.skip("Accelerate is not installed")
    launch = "python -m accelerate.commands.launch --multi_gpu --num_processes 2"
    assert shell(f"HF_HOME=$PWD HF_HUB_OFFLINE=1 {launch} job.py") == TWO_RANKS


BY_HAND = """
export WORLD_SIZE=2 MASTER_ADDR={} MASTER_PORT=29500
RANK=1 python job.py &
RANK=0 python job.py
wait $!
"""


@pytest.mark.parametrize(
    "script",
    [
        BY_HAND.format("fd00::1"),
        BY_HAND.format("localhost"),
        "python -m symfuse run -n 2 job.py",
        """
        export SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=2
        SLURM_PROCID=1 python job.py &
        SLURM_PROCID=0 python job.py
        wait $!
        """,
    ],
    ids=["address", "localhost", "symfuse run", "Slurm's variables"],
)
def test_a_node_with_ipv6_only(shell, script):
    network = "ip address delete 127.0.0.1/8 dev lo; ip address add fd00::1/64 dev lo"
    assert shell(f"{network}\n{script}") == TWO_RANKS
