"""The store through which the ranks of a job first meet."""

import contextlib
import itertools
import json
import os
import re
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from symfuse.launchers.discovery import Placement, read_integer, read_text
from symfuse.runtime.errors import PeerTimeoutError

_LOOPBACK = "127.0.0.1"

_LINGER_SECONDS = 10
_TEXT_BYTES = 256  # the longest host name
_PORTS = range(1, 2**16)
_SLURM_PORTS = range(20000, 30000)  # below the ports that Linux hands to outgoing connections

# The store stays open for the life of the process. If rank 0 closed it with a context, a faster
# peer's next init() could reach the old server just before it went away.
_store: dist.Store | None = None
_meetings = itertools.count()


@contextlib.contextmanager
def meeting(placement: Placement, timeout: float) -> Iterator[dist.Store]:
    """Yield a store that all ranks share, free of any key from an earlier meeting."""
    global _store
    if _store is None:
        _store = _connect(placement, timedelta(seconds=timeout))
    _store.set_timeout(timedelta(seconds=timeout))
    # torchrun's own store also outlives the ranks that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"symfuse/{attempt}/{next(_meetings)}", _store)
    try:
        yield store
    finally:
        # The server dies with rank 0, which therefore leaves last. A dead peer is no new error.
        with contextlib.suppress(dist.DistError):
            store.set(f"left/{placement.rank}", "")
            if _serves(placement):
                keys = [f"left/{rank}" for rank in range(placement.world_size)]
                store.wait(keys, timedelta(seconds=min(timeout, _LINGER_SECONDS)))


def excuse(store: dist.Store, ranks: Iterable[int]) -> None:
    """Let the meeting end without these ranks."""
    with contextlib.suppress(dist.DistError):
        for rank in ranks:
            store.set(f"left/{rank}", "")


def roll_call(
    store: dist.Store, placement: Placement, facts: dict[str, str]
) -> list[dict[str, str]]:
    """Wait for all ranks, and return the facts that each one brought."""
    keys = [f"here/{rank}" for rank in range(placement.world_size)]
    store.set(keys[placement.rank], json.dumps(facts))
    try:
        store.wait(keys)
    except dist.DistStoreError as error:
        absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
        raise PeerTimeoutError(f"init: timed out waiting for ranks {absent}") from error
    return [json.loads(store.get(key)) for key in keys]


def _serves(placement: Placement) -> bool:
    by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return placement.rank == 0 and not by_torchrun


def _connect(placement: Placement, timeout: timedelta) -> dist.Store:
    if placement.world_size == 1:
        return dist.HashStore()
    if placement.rendezvous == "mpi":
        return _connect_through_mpi(placement, timeout)
    if placement.rendezvous == "slurm":
        host, port = _slurm_address()
    else:
        host = read_text("MASTER_ADDR", placement.launcher)
        port = read_integer("MASTER_PORT", placement.launcher, _PORTS)
    return _serve(host, port, timeout) if _serves(placement) else _join(host, port, timeout)


def _join(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    try:
        return dist.TCPStore(host, port, timeout=timeout)
    except dist.DistError as error:
        raise PeerTimeoutError(f"init: timed out waiting for rank 0 at {host}:{port}") from error


def _serve(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Start the store's server. Left to itself, it would listen on every interface."""
    local = host in (_LOOPBACK, "localhost")
    try:
        listener = socket.create_server((_LOOPBACK if local else "", port))
    except OSError as error:
        raise OSError(
            error.errno, f"rank 0 cannot listen on port {port}; set MASTER_PORT to a free one"
        ) from error
    return dist.TCPStore(
        _LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _slurm_address() -> tuple[str, int]:
    """Slurm names no meeting point, so every task derives the same one from its step."""
    host = os.environ.get("MASTER_ADDR")
    if not host:
        single_node = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        host = _LOOPBACK if single_node else first_host(read_text("SLURM_STEP_NODELIST", "Slurm"))
    if os.environ.get("MASTER_PORT"):
        return host, read_integer("MASTER_PORT", "Slurm", _PORTS)
    job = read_integer("SLURM_JOB_ID", "Slurm", range(2**32))
    step = read_integer("SLURM_STEP_ID", "Slurm", range(2**32))
    # The factor keeps the steps of neighbouring jobs on one node apart.
    return host, _SLURM_PORTS[(job * 101 + step) % len(_SLURM_PORTS)]


def first_host(nodes: str) -> str:
    """The first name in a Slurm host list: "gpu07" for "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _connect_through_mpi(placement: Placement, timeout: timedelta) -> dist.Store:
    mpi = _import_mpi(placement)
    world = mpi.COMM_WORLD
    # MPI's blocking calls have no deadline, so first make sure that every rank is here.
    arrived, deadline = world.Ibarrier(), time.monotonic() + timeout.total_seconds()
    while not arrived.Test():
        if time.monotonic() > deadline:
            raise PeerTimeoutError(f"init: timed out waiting for all {world.size} MPI ranks")
        time.sleep(0.005)
    hosts = _gather_text(world, socket.gethostname())
    host = _LOOPBACK if len(set(hosts)) == 1 else hosts[0]
    store = _serve(host, 0, timeout) if placement.rank == 0 else None
    port = _gather_text(world, "" if store is None else str(store.port))[0]
    return _join(host, int(port), timeout) if store is None else store


def _gather_text(world: Any, text: str) -> list[str]:
    """mpi4py's `allgather`, in lower case, would unpickle what the peers send."""
    texts = bytearray(_TEXT_BYTES * world.size)
    world.Allgather(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES), texts)
    return [texts[i : i + _TEXT_BYTES].decode().strip() for i in range(0, len(texts), _TEXT_BYTES)]


def _import_mpi(placement: Placement) -> Any:
    try:
        from mpi4py import MPI, run
    except (ImportError, RuntimeError) as error:  # the latter: it found no MPI library
        raise ImportError(
            f"ranks started by {placement.launcher} meet through mpi4py, which cannot be imported. "
            "Install it (`pip install mpi4py`, or symfuse's `mpi` extra), or use torchrun."
        ) from error
    if MPI.COMM_WORLD.size != placement.world_size:
        raise RuntimeError(
            f"{placement.launcher} started {placement.world_size} ranks, but mpi4py sees "
            f"{MPI.COMM_WORLD.size}: it loaded {MPI.get_vendor()[0]}, and must load the library "
            "that belongs to this mpirun. MPI4PY_LIBMPI can name it."
        )

    # A rank that crashes would wait for its peers in MPI_Finalize. Have it abort the job instead.
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        report(*exception)
        run.set_abort_status(1)

    sys.excepthook = report_and_abort
    return MPI
