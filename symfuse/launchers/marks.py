"""The variables with which MPI launchers and schedulers mark the processes that they start."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Rendezvous = Literal["master", "mpi", "slurm", "none"]


@dataclass(frozen=True)
class Launcher:
    """The names of one launcher's variables. Some tell no size."""

    name: str
    rendezvous: Rendezvous
    rank: str
    world_size: str = ""
    local_ranks: tuple[str, ...] = ()
    local_size: str = ""

    def is_present(self) -> bool:
        return is_set(self.rank) or os.environ.get(self.world_size, "") not in ("", "1")

    def fewest_ranks(self) -> int:
        """The job has at least so many."""
        rank, size, local_size = (
            int(text) if (text := os.environ.get(name, "")).isdecimal() else 0
            for name in (self.rank, self.world_size, self.local_size)
        )
        return max(rank + 1, size, local_size)

    def quote(self) -> str:
        names = (self.rank, self.world_size or self.local_size)
        return " ".join(f"{name}={os.environ[name]}" for name in names if is_set(name))


def _comm_world(name: str, prefix: str) -> Launcher:
    prefix += "_COMM_WORLD"
    return Launcher(name, "mpi", f"{prefix}_RANK", f"{prefix}_SIZE", (f"{prefix}_LOCAL_RANK",))


_HYDRA_LOCAL_RANK = "MPI_LOCALRANKID"
_PMI_LOCAL_RANKS = _HYDRA_LOCAL_RANK, "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID"
_PMI = Launcher("MPICH", "mpi", "PMI_RANK", "PMI_SIZE", _PMI_LOCAL_RANKS)
_PALS = Launcher("PALS", "mpi", "PALS_RANKID", "", ("PALS_LOCAL_RANKID",), "PALS_LOCAL_SIZE")
_PMIX = Launcher("PMIx", "mpi", "PMIX_RANK")
_SLURM = Launcher("Slurm", "slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_LOCALID",))

# A rank inherits the variables of every launcher around it. The innermost come first: mpirun, for
# one, starts its daemons with srun.
_LAUNCHERS = (
    _comm_world("Open MPI", "OMPI"),
    _comm_world("MVAPICH", "MV2"),
    Launcher("MPICH's -pmi-port", "mpi", "PMI_ID", "", (_HYDRA_LOCAL_RANK,), "MPI_LOCALNRANKS"),
    _PMI,
    Launcher("Flux", "mpi", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", ("FLUX_TASK_LOCAL_ID",)),
    Launcher(
        "jsrun", "mpi", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", ("JSM_NAMESPACE_LOCAL_RANK",)
    ),
    _PALS,
    _PMIX,
    _SLURM,
    Launcher("aprun", "mpi", "ALPS_APP_PE"),
)


def launchers() -> list[Launcher]:
    """Those that have marked this process, from the innermost."""
    found = [launcher for launcher in _LAUNCHERS if launcher.is_present()]
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is no task of a step.
    if not (tasks := os.environ.get(_SLURM.world_size)):
        return [launcher for launcher in found if launcher is not _SLURM]
    # srun's --mpi plugins set the variables of others.
    false = [_PALS]
    if not is_set(_HYDRA_LOCAL_RANK) and os.environ.get(_PMI.world_size, tasks) == tasks:
        false.append(_PMI)
    if os.environ.get("PMIX_NAMESPACE", "slurm").startswith("slurm"):
        false.append(_PMIX)
    if is_set("SLURM_PTY_PORT") and tasks == "1":  # the shell of `salloc` or `srun --pty`
        false.append(_SLURM)
    return [launcher for launcher in found if launcher not in false]


def set_last(*groups: Sequence[str]) -> Sequence[str] | None:
    """Which group of variables got its values nearest to this process, if its ancestors show it."""
    for environment in _earlier_environments():
        changed = [
            group
            for group in groups
            if any(environment.get(name) != os.environ.get(name) for name in group)
        ]
        if changed:
            return changed[0] if len(changed) == 1 else None
    return None


def _earlier_environments() -> Iterator[dict[str, str]]:
    """What this process was started with, then its parent, and so on up to another user's."""
    process = "self"
    with suppress(OSError):
        while process != "0":
            entries = os.fsdecode(Path("/proc", process, "environ").read_bytes()).split("\0")
            # A process that sets its title, as Ray's workers do, overwrites this copy.
            if environment := dict(entry.split("=", 1) for entry in entries if "=" in entry):
                yield environment
            status = Path("/proc", process, "stat").read_bytes()
            process = status.rpartition(b")")[2].split()[1].decode()


def is_set(variable: str) -> bool:
    return bool(os.environ.get(variable))
