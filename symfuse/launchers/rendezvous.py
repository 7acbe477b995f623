"""The store through which the ranks of a job first meet."""

import contextlib
import errno
import json
import os
import re
import socket
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from symfuse.launchers import mpi
from symfuse.launchers.agent import loopback
from symfuse.launchers.discovery import Placement, read_integer, read_text
from symfuse.launchers.session import open_session
from symfuse.runtime import advice
from symfuse.runtime.errors import PeerTimeoutError

_LINGER_SECONDS = 10
_PORTS = range(1, 2**16)
_SLURM_PORTS = range(20000, 30000)  # below the ports that Linux hands to outgoing connections


class _Connection(NamedTuple):
    store: dist.Store
    serves: bool = False


# They stay open for the life of the process. If rank 0 closed one with a context, a faster
# peer's next init() could reach the old server just before it went away.
_connections: dict[object, _Connection] = {}


@contextlib.contextmanager
def meeting(placement: Placement, timeout: float) -> Iterator[dist.Store]:
    """Yield a store that all ranks share, free of any key from an earlier meeting."""
    job = os.getpid(), placement, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if job not in _connections:
        _connections[job] = _connect(placement, timedelta(seconds=timeout))
    whole, serves = _connections[job]
    whole.set_timeout(timedelta(seconds=timeout))
    store = open_session(whole, placement.rank, placement.world_size, timeout)
    try:
        yield store
    finally:
        # The server dies with rank 0, which therefore leaves last. A dead peer is no new error.
        with contextlib.suppress(dist.DistError):
            store.set(f"left/{placement.rank}", "")
            if serves:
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
        raise PeerTimeoutError(
            f"init: timed out waiting for ranks {absent}: {advice.ABSENT}"
        ) from error
    return [json.loads(store.get(key)) for key in keys]


def _connect(placement: Placement, timeout: timedelta) -> _Connection:
    if placement.world_size == 1:
        return _Connection(dist.HashStore())
    if placement.rendezvous == "mpi":
        return _Connection(_connect_through_mpi(placement, timeout), placement.rank == 0)
    if placement.rendezvous == "slurm":
        host, port = _slurm_address()
    else:
        host = read_text("MASTER_ADDR", placement.launcher)
        port = read_integer("MASTER_PORT", placement.launcher, _PORTS)
    host = loopback() if host == "localhost" else host.strip("[]")
    if placement.rank == 0 and not _torchrun_serves(host, port, timeout):
        return _Connection(_serve(host, port, timeout), serves=True)
    return _Connection(_join(host, port, timeout))


def _torchrun_serves(host: str, port: int, timeout: timedelta) -> bool:
    """A job that one of torchrun's ranks starts inherits the variable, but has its own port."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return False
    try:
        socket.create_connection((host, port), timeout.total_seconds()).close()
    except OSError:  # torchrun listens before it starts any rank.
        return False
    return True


def _join(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    try:
        return dist.TCPStore(host, port, timeout=timeout)
    except dist.DistError as error:
        raise PeerTimeoutError(
            f"init: timed out waiting for rank 0 at {host}:{port}: check that it has started, "
            "and that this node can reach that address"
        ) from error


def _serve(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Start the store's server. Left to itself, it would listen on every interface."""
    everywhere = host not in ("127.0.0.1", "::1")
    own = loopback() if everywhere else host
    both = everywhere and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            ("" if everywhere else own, port),
            family=socket.AF_INET6 if both or ":" in own else socket.AF_INET,
            dualstack_ipv6=both,
        )
    except OSError as error:
        cause = "set MASTER_PORT to a free one" if error.errno == errno.EADDRINUSE else error
        raise OSError(error.errno, f"rank 0 cannot listen on port {port}; {cause}") from error
    return dist.TCPStore(
        own,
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
        host = loopback() if single_node else first_host(read_text("SLURM_STEP_NODELIST", "Slurm"))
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
    world = mpi.await_world(
        placement.launcher, placement.rank, placement.world_size, timeout.total_seconds()
    )
    hosts = mpi.gather_text(world, socket.gethostname())
    host = loopback() if len(set(hosts)) == 1 else hosts[0]
    store = _serve(host, 0, timeout) if placement.rank == 0 else None
    port = mpi.gather_text(world, "" if store is None else str(store.port))[0]
    return _join(host, int(port), timeout) if store is None else store
