"""Shared host memory. It has no name in any file system, so a killed job cannot leak it."""

import ctypes
import mmap
import os
import platform
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

import torch

from symfuse.runtime.errors import SymfuseError


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def map_host_region(handle: str) -> mmap.mmap:
    try:
        with open(handle, "r+b") as file:
            return mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise SymfuseError(
            f"cannot map a peer's shared memory ({error}): "
            "ranks must run as one user, in one PID namespace"
        ) from error


class HostRegion:
    def __init__(self, nbytes: int) -> None:
        descriptor = os.memfd_create("symfuse")
        weakref.finalize(self, os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, nbytes)
        self._memory = mmap.mmap(descriptor, nbytes)
        self.address = address_of(self._memory)
        self.handle = f"/proc/{os.getpid()}/fd/{descriptor}"

    def view(self, offset: int, nbytes: int) -> torch.Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=nbytes, offset=offset)


class CpuProvider:
    name = f"CPU ({platform.machine()}, Triton interpreter)"
    identity = ""
    # The interpreter runs programs one after another, so more are only slower. Two keep the
    # split of work between programs under test.
    processors = 2

    def allocate(self, nbytes: int, *, signals: bool = False) -> HostRegion:
        return HostRegion(nbytes)

    def can_reach(self, identity: str) -> bool:
        return True

    @contextmanager
    def attach(self, handle: str) -> Iterator[int]:
        with closing(map_host_region(handle)) as memory:
            yield address_of(memory)

    def expose(self, host_address: int, nbytes: int) -> AbstractContextManager[int]:
        return nullcontext(host_address)

    def synchronize(self) -> None:
        """Interpreted kernels have finished when their launch returns."""
