"""What ranks learn from each other through mpi4py."""

import functools
import os
import sys
import time
from typing import Any

from symfuse.launchers.marks import Launcher
from symfuse.runtime import advice
from symfuse.runtime.errors import PeerTimeoutError

_TEXT_BYTES = 256  # the longest host name
_WITHOUT_MPI = "Without MPI, set WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or use torchrun."


def size_and_local_rank(launcher: Launcher) -> tuple[int, int]:
    """For a launcher whose variables tell no size. Collective."""
    rank = int(os.environ[launcher.rank])
    try:
        mpi = _load(launcher.name)
    except ImportError:
        if launcher.fewest_ranks() > 1:
            raise
        return 1, 0  # It may well be alone. Any peer has raised that error.
    _check(mpi, launcher.name, rank, range(launcher.fewest_ranks(), sys.maxsize))
    node = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
    local_rank = node.rank
    node.Free()
    return mpi.COMM_WORLD.size, local_rank


def await_world(launcher: str, rank: int, size: int, timeout: float) -> Any:
    """MPI's blocking calls have no deadline, so first make sure that every rank is here."""
    mpi = _load(launcher)
    _check(mpi, launcher, rank, range(size, size + 1))
    arrived, deadline = mpi.COMM_WORLD.Ibarrier(), time.monotonic() + timeout
    while not arrived.Test():
        if time.monotonic() > deadline:
            raise PeerTimeoutError(
                f"init: timed out waiting for all {size} MPI ranks: {advice.ABSENT}"
            )
        time.sleep(0.005)
    return mpi.COMM_WORLD


def gather_text(world: Any, text: str) -> list[str]:
    """mpi4py's `allgather`, in lower case, would unpickle what the peers send."""
    texts = bytearray(_TEXT_BYTES * world.size)
    world.Allgather(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES), texts)
    return [texts[i : i + _TEXT_BYTES].decode().strip() for i in range(0, len(texts), _TEXT_BYTES)]


def _check(mpi: Any, launcher: str, rank: int, sizes: range) -> None:
    """A library that does not know the launcher takes each process for a job of its own."""
    if mpi.COMM_WORLD.size not in sizes:
        raise RuntimeError(
            f"{launcher} started this process as rank {rank} of {sizes[0]}"
            f"{' or more' * (len(sizes) > 1)}, but mpi4py sees {mpi.COMM_WORLD.size}: it loaded "
            f"{mpi.get_vendor()[0]}, and must load the library that belongs to this launcher. "
            f"MPI4PY_LIBMPI can name it. {_WITHOUT_MPI}"
        )


def _load(launcher: str) -> Any:
    try:
        from mpi4py import MPI, run
    except (ImportError, RuntimeError) as error:  # the latter: it found no MPI library
        raise ImportError(
            f"ranks started by {launcher} meet through mpi4py, which cannot be imported. "
            f"Install it (`pip install mpi4py`, or symfuse's `mpi` extra). {_WITHOUT_MPI}"
        ) from error
    _abort_at_a_crash(run)
    return MPI


@functools.cache
def _abort_at_a_crash(run: Any) -> None:
    """A rank that crashes would wait for its peers in MPI_Finalize."""
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        report(*exception)
        run.set_abort_status(1)

    sys.excepthook = report_and_abort
