"""What a test's own processes hold, read from /proc."""

import contextlib
import ipaddress
import os
import struct
import threading
import time
from pathlib import Path

PROC = Path("/proc")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def _status(pid):
    """The state and the parent of a process. One that is gone counts as a zombie."""
    try:
        state, parent, *_ = (PROC / f"{pid}/stat").read_text().rpartition(") ")[2].split()
    except OSError:
        return "Z", 0
    return state, int(parent)


def state_of(pid):
    return _status(pid)[0]


def family(pid):
    """A process and its descendants."""
    parents = {int(path.name): _status(path.name)[1] for path in PROC.glob("[0-9]*")}
    members = [pid]
    for member in members:
        members += [child for child, parent in parents.items() if parent == member]
    return members


def open_files(pid="self"):
    names = []
    for link in (PROC / f"{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(link))
    return names


def mapped_files(pid="self"):
    lines = (PROC / f"{pid}/maps").read_text().splitlines()
    return [line[line.index("/") :] for line in lines if "/" in line]


def listeners(pid):
    """The addresses on which this process listens for TCP."""
    own, addresses = open_files(pid), []
    for table in (PROC / f"{pid}/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in own:
                raw = bytes.fromhex(fields[1].partition(":")[0])
                words = (struct.pack("=I", word) for (word,) in struct.iter_unpack(">I", raw))
                addresses.append(ipaddress.ip_address(b"".join(words)))
    return addresses


def holdings():
    """What contexts hold in this process."""
    return {
        "files": sum("memfd:symfuse-" in name for name in open_files()),
        "threads": sum(thread.name == "symfuse-watchdog" for thread in threading.enumerate()),
        "mappings": sum("memfd:symfuse-" in name for name in mapped_files()),
    }


def all_holdings():
    """The same of every owner. A driver or a library may add a few at any time."""
    return len(open_files()), len(os.listdir(PROC / "self/task")), len(mapped_files())
