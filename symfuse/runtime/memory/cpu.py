"""Shared host memory. It has no name in any file system, so a killed job cannot leak it."""

import ctypes
import mmap
import os
import platform
import re
import secrets
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from io import FileIO

import torch

from symfuse.runtime.errors import SymfuseError, UnsupportedDeviceError

_MFD_CLOEXEC = 1
_HANDLE = re.compile(r"(\d+):(\d+):(symfuse-[0-9a-f]{16})")


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _memfd_create(name: str) -> int:
    """Pythons that were built against an old C library, as conda's are, lack `os.memfd_create`."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def create_shared_file() -> tuple[FileIO, str]:
    """A file that only this user can open, and the handle with which another process does."""
    name = f"symfuse-{secrets.token_hex(8)}"
    file = FileIO(_memfd_create(name), "r+")
    os.fchmod(file.fileno(), 0o600)
    return file, f"{os.getpid()}:{file.fileno()}:{name}"


def is_shared_file(handle: str) -> bool:
    return bool(_HANDLE.fullmatch(handle))


def pid_of(handle: str) -> int:
    return int(handle.partition(":")[0])


def descriptor_of(handle: str) -> int:
    return int(handle.split(":")[1])


def with_descriptor(handle: str, descriptor: int) -> str:
    """The handle of the same file, for a process that has been sent this descriptor of it."""
    return f"{os.getpid()}:{descriptor}:{handle.rpartition(':')[2]}"


def open_shared_file(handle: str, owner: str = "a peer") -> FileIO:
    """Open what `create_shared_file` made, and nothing else, whatever the handle says."""
    if not (parts := _HANDLE.fullmatch(handle)):
        raise SymfuseError(
            f"{owner} sent {handle[:80]!r}, which is no handle of shared memory: "
            "check that no other job uses this group's store"
        )
    pid, descriptor, name = parts.groups()

    def check(path: str) -> None:
        # In another PID namespace, or once the peer has died, these numbers mean another file.
        if not os.readlink(path).startswith(f"/memfd:{name}"):
            raise FileNotFoundError(f"process {pid} does not have it")
        if os.stat(path).st_uid != os.geteuid():
            raise PermissionError("it is another user's")

    try:
        check(path := f"/proc/{pid}/fd/{descriptor}")
        with ExitStack() as on_failure:
            file = on_failure.enter_context(FileIO(path, "r+"))
            check(f"/proc/self/fd/{file.fileno()}")  # It may have changed in between.
            on_failure.pop_all()
    except OSError as error:
        raise UnsupportedDeviceError(
            f"cannot open the shared memory of {owner} ({error}): "
            "ranks must be alive, and run as one user in one PID namespace"
        ) from error
    return file


def map_host_region(handle: str) -> mmap.mmap:
    with open_shared_file(handle) as file:
        return mmap.mmap(file.fileno(), 0)


class HostRegion:
    def __init__(self, nbytes: int) -> None:
        file, self.handle = create_shared_file()
        weakref.finalize(self, file.close)
        file.truncate(nbytes)
        self._memory = mmap.mmap(file.fileno(), nbytes)
        self.address = address_of(self._memory)

    def view(self, offset: int, nbytes: int) -> torch.Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=nbytes, offset=offset)


class CpuProvider:
    name = f"CPU ({platform.machine()}, Triton interpreter)"
    identity = ""
    # The interpreter runs programs one after another, so more are only slower. Two keep the
    # split of work between programs under test.
    sm_count = 2
    capacity = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

    def allocate(self, nbytes: int, *, signals: bool = False) -> HostRegion:
        return HostRegion(nbytes)

    def can_reach(self, identity: str) -> bool:
        return True

    @contextmanager
    def attach(self, handle: str) -> Iterator[int]:
        with closing(map_host_region(handle)) as memory:
            yield address_of(memory)

    def view(self, address: int, nbytes: int) -> torch.Tensor:
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)

    def expose(self, host_address: int, nbytes: int) -> AbstractContextManager[int]:
        return nullcontext(host_address)

    def synchronize(self) -> None:
        """Interpreted kernels have finished when their launch returns."""
