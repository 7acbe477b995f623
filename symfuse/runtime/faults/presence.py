"""How the ranks of a host know that a peer's process still exists, and tell each other secrets.

Each rank holds a POSIX record lock on a nameless file of its own. The kernel drops the lock when
the process ends, before it is a zombie. Unlike a pid, a lock cannot come to mean another process.
Unlike a pipe or `flock`, it is not passed on to a forked child, which could outlive the rank.

Only this user can open the file, so it also carries what must stay out of the group's store.
"""

import fcntl
import json
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from symfuse.runtime.memory.cpu import create_shared_file, open_shared_file, pid_of


class Presence:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        # Closing any descriptor of the file would drop the lock, so this is the only one.
        own, self.handle = create_shared_file()
        self._files = {rank: own}
        self._pids = {rank: os.getpid()}
        fcntl.lockf(own, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.close = weakref.finalize(self, _close_all, self._files)
        self.close.atexit = False  # This rank's kernels may still be running then.

    def greet(self, handles: list[str], local: Callable[[str], str] = str) -> None:
        """Open the peers' files, given every rank's `handle`. `local` makes one valid here."""
        for rank, handle in enumerate(handles):
            if rank != self._rank:
                self._files[rank] = open_shared_file(local(handle), f"rank {rank}")
                self._pids[rank] = pid_of(handle)

    def confide(self, secrets: Any) -> None:
        os.pwrite(self._files[self._rank].fileno(), json.dumps(secrets).encode(), 0)

    def secrets_of(self, rank: int) -> Any:
        descriptor = self._files[rank].fileno()
        return json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))

    def is_gone(self, rank: int) -> bool:
        """Whether a peer's process has ended, or it has called `close`."""
        file = self._files.get(rank)
        if file is None or rank == self._rank:
            return False
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Shared: other ranks look too.
        except (OSError, ValueError):  # The latter: another thread has closed the file.
            return False
        return True

    def is_stopped(self, rank: int) -> bool:
        """Whether a signal or a debugger holds the process. For messages only."""
        with suppress(OSError, KeyError):
            status = Path(f"/proc/{self._pids[rank]}/stat").read_bytes()
            return status.rpartition(b") ")[2][:1] in (b"T", b"t")
        return False


def _close_all(files: dict[int, FileIO]) -> None:
    while files:
        files.popitem()[1].close()
