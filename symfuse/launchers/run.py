"""A front end to torchrun and mpirun, for ranks on this node. They manage the processes."""

import contextlib
import ctypes
import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from symfuse.launchers.mps import private_mps

LAUNCHERS = ("torchrun", "mpirun")

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1

# A scheduler has preset these, or this process is itself one of torchrun's ranks.
_OF_ANOTHER_JOB = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
)

# Left to themselves, these libraries listen on the node's other interfaces too.
_ON_ONE_HOST = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl": "self,vader",
}


def run(
    argv_of_python: list[str], ranks: int, launcher: str = "torchrun", mps: bool = False
) -> int:
    """Run `python *argv_of_python` as `ranks` ranks.

    Returns the launcher's exit status, or 128 + the signal that ended the job.
    """
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    if launcher not in LAUNCHERS:
        raise ValueError(f"launcher must be one of {', '.join(LAUNCHERS)}, not {launcher!r}")
    front = _torchrun(ranks) if launcher == "torchrun" else _mpirun(ranks)
    command = [*front, sys.executable, "-u", *argv_of_python]
    if not mps:
        return _call(command, environment_for(ranks))
    with private_mps() as additions:
        return _call(command, environment_for(ranks) | additions)


def _torchrun(ranks: int) -> list[str]:
    agent = [sys.executable, "-P", str(Path(__file__).with_name("agent.py"))]
    # Without "--", torchrun takes the script's options for abbreviations of its own.
    return [*agent, f"--nproc-per-node={ranks}", "--no-python", "--"]


def find_mpirun() -> str | None:
    # PyPI's MPI packages put it beside Python, in an environment that may not be activated.
    return shutil.which("mpirun") or shutil.which("mpirun", path=Path(sys.executable).parent)


def is_open_mpi(version: str) -> bool:
    """Given what `mpirun --version` prints."""
    return "Open MPI" in version or "OpenRTE" in version


def _mpirun(ranks: int) -> list[str]:
    if (mpirun := find_mpirun()) is None:
        raise FileNotFoundError("mpirun is not on the PATH: install Open MPI or MPICH")
    command = [mpirun, "-n", str(ranks)]
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
    if is_open_mpi(version):
        # Behave as torchrun and MPICH do: any number of ranks, on any core, as any user.
        command += ["--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
    return command


def environment_for(ranks: int) -> dict[str, str]:
    environment = _ON_ONE_HOST | dict(os.environ)
    for variable in _OF_ANOTHER_JOB:
        environment.pop(variable, None)
    environment.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    root = Path(__file__).parents[2]
    if (root / "pyproject.toml").exists():  # a checkout, which may not be installed
        paths = [str(root), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def start_tied(
    command: list[str], environment: dict[str, str], **streams: Any
) -> "subprocess.Popen[bytes]":
    """A process that ends with this thread."""
    # SIGKILL cannot be forwarded, so the kernel is to stop it when we are gone.
    end_with_us = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
    # In our session it would get Ctrl-C twice, and the second one cuts its clean-up short.
    return subprocess.Popen(
        command, env=environment, start_new_session=True, preexec_fn=end_with_us, **streams
    )


def _call(command: list[str], environment: dict[str, str]) -> int:
    received = 0

    def forward(number: int, _frame: object) -> None:
        nonlocal received
        received = number
        process.send_signal(number)

    with contextlib.ExitStack() as cleanup:
        process = cleanup.enter_context(start_tied(command, environment))
        cleanup.callback(process.terminate)  # does nothing once it has ended
        if threading.current_thread() is threading.main_thread():
            for number in _FORWARDED:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    cleanup.callback(signal.signal, number, signal.signal(number, forward))
        status = process.wait()
    if received:
        return 128 + received
    return status if status >= 0 else 128 - status
