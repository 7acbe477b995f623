"""Which rank this process is, read from the variables that its launcher set."""

import os
from dataclasses import dataclass
from typing import Literal

Rendezvous = Literal["master", "mpi", "slurm", "none"]


@dataclass(frozen=True)
class Placement:
    """This process's place in its job."""

    launcher: str
    rendezvous: Rendezvous
    rank: int
    world_size: int
    local_rank: int


@dataclass(frozen=True)
class _Launcher:
    """The names of one launcher's variables."""

    name: str
    rendezvous: Rendezvous
    rank: str
    world_size: str
    local_rank: str


_TORCHRUN = _Launcher("torchrun", "master", "RANK", "WORLD_SIZE", "LOCAL_RANK")
_OPEN_MPI = _Launcher(
    "Open MPI", "mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
)
_MPICH = _Launcher("MPICH", "mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
_SLURM = _Launcher("Slurm", "slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


def launched() -> bool:
    """Whether this process is a rank under some launcher."""
    return _innermost_launcher() is not None


def discover() -> Placement:
    """Read this process's placement. Without a launcher it is the only rank."""
    launcher = _innermost_launcher()
    if launcher is None:
        return Placement("python", "none", rank=0, world_size=1, local_rank=0)
    world_size = read_integer(launcher.world_size, launcher.name, range(1, 2**31))
    rank = local_rank = read_integer(launcher.rank, launcher.name, range(world_size))
    if os.environ.get(launcher.local_rank):
        local_rank = read_integer(launcher.local_rank, launcher.name, range(world_size))
    return Placement(launcher.name, launcher.rendezvous, rank, world_size, local_rank)


def read_text(variable: str, launcher: str) -> str:
    """The value of a variable that `launcher` must have set."""
    if text := os.environ.get(variable):
        return text
    raise ValueError(f"the environment has some of {launcher}'s variables, but {variable} is unset")


def read_integer(variable: str, launcher: str, valid: range) -> int:
    """The same, for an integer."""
    text = read_text(variable, launcher)
    if not (text.strip().isdecimal() and int(text) in valid):
        raise ValueError(f"{variable}={text!r} must be an integer from {valid[0]} to {valid[-1]}")
    return int(text)


def _innermost_launcher() -> _Launcher | None:
    # A rank inherits the variables of every launcher around it. They nest in this order:
    # torchrun runs under mpirun or srun, and mpirun starts its daemons with srun.
    if _any_set(_TORCHRUN.rank, _TORCHRUN.world_size):
        return _TORCHRUN
    if _any_set(_OPEN_MPI.rank, _OPEN_MPI.world_size):
        return _OPEN_MPI
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is no task of a step.
    in_step = _any_set(_SLURM.world_size) and not _is_interactive_step()
    # `srun --mpi=pmi2` sets PMI_RANK as well. Only MPICH's own launcher sets the local rank.
    if _any_set(_MPICH.rank, _MPICH.world_size) and (_any_set(_MPICH.local_rank) or not in_step):
        return _MPICH
    return _SLURM if in_step else None


def _is_interactive_step() -> bool:
    """Whether this is a shell that `salloc` or `srun --pty` opened, or a child of one."""
    return _any_set("SLURM_PTY_PORT") and os.environ[_SLURM.world_size] == "1"


def _any_set(*variables: str) -> bool:
    return any(os.environ.get(variable) for variable in variables)
