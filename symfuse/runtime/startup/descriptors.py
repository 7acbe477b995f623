"""Shared files for ranks in user namespaces of their own, as under Apptainer.

Such ranks may not open each other's files through /proc. So each listens on a nameless Unix socket
for two steps, and its peers send it their descriptors. The kernel tells both ends who the other is.
"""

import os
import secrets
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from symfuse.runtime.errors import UnsupportedDeviceError
from symfuse.runtime.memory.cpu import descriptor_of, is_shared_file, with_descriptor
from symfuse.runtime.startup.rendezvous import Rendezvous

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_MOST_FILES = 253  # In one message, on Linux.
_MOST_BYTES = 1 << 16


@contextmanager
def passed(
    meeting: Rendezvous, name: str, handles: Sequence[str], peers: Sequence[int] | None
) -> Iterator[Callable[[str], str]]:
    """Send `peers` the files among this rank's `handles`, and take theirs. Collective.

    It gives a function from a peer's handle to one that this process can open within the block.
    Where /proc serves, all ranks give None for `peers`, and it takes no step.
    """
    local: dict[str, str] = {}
    with ExitStack() as received:
        if peers is not None:
            with _socket() as listener:
                with meeting.step(f"{name}/listen") as listeners:
                    listener.bind(f"\0{(address := f'symfuse-{secrets.token_hex(16)}')}")
                    listener.listen(socket.SOMAXCONN)
                    listeners.offer = [os.getpid(), address]
                with meeting.step(f"{name}/send"):
                    for peer in peers:
                        _send([*filter(is_shared_file, handles)], peer, *listeners.results[peer])
                local = _receive(listener, {listeners.results[peer][0] for peer in peers}, received)
        yield lambda handle: local.get(handle, handle)


def _socket() -> socket.socket:
    """It never waits: a message is queued in the listener's backlog, and is there by its turn."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.setblocking(False)
    return connection


def _is_one_of(pids: set[int], connection: socket.socket) -> bool:
    """Whether the other end is one of these processes, and of this user."""
    option = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(option)
    # All users that this namespace does not map look alike, so that id proves nothing.
    unmapped = int(Path("/proc/sys/kernel/overflowuid").read_text())
    return pid in pids and uid == os.geteuid() != unmapped


def _send(handles: list[str], peer: int, pid: int, address: str) -> None:
    if not handles:
        return
    try:
        with _socket() as connection:
            connection.connect(f"\0{address}")
            if not _is_one_of({pid}, connection):
                raise PermissionError("its socket is not known to be that rank's, and this user's")
            socket.send_fds(
                connection, [" ".join(handles).encode()], [*map(descriptor_of, handles)]
            )
    except OSError as error:
        raise UnsupportedDeviceError(
            f"cannot pass shared memory to rank {peer} ({error}): ranks in user namespaces must be "
            "alive, and run as one user whom each namespace maps"
        ) from error


def _receive(listener: socket.socket, pids: set[int], received: ExitStack) -> dict[str, str]:
    local = {}
    with suppress(BlockingIOError):
        for _ in range(socket.SOMAXCONN + 1):
            with listener.accept()[0] as connection:
                if _is_one_of(pids, connection):
                    connection.setblocking(False)
                    text, descriptors, *_ = socket.recv_fds(connection, _MOST_BYTES, _MOST_FILES)
                    for handle, descriptor in zip(text.decode().split(), descriptors, strict=False):
                        received.callback(os.close, descriptor)
                        os.set_inheritable(descriptor, False)
                        local[handle] = with_descriptor(handle, descriptor)
    return local
