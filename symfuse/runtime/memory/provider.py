"""What the runtime needs from a target's memory system."""

from contextlib import AbstractContextManager
from typing import Protocol

import torch


class Region(Protocol):
    """Zeroed memory that this process owns. It lives as long as this object or any view of it."""

    address: int
    handle: str
    """What another process passes to `Provider.attach`. Keep a GPU's from other users."""

    def view(self, offset: int, nbytes: int) -> torch.Tensor:
        """A uint8 tensor over part of the region, with a storage of its own."""


class Provider(Protocol):
    name: str
    """The device's marketing name."""
    identity: str
    """Equal in processes that share a GPU. Empty on the CPU."""
    sm_count: int
    """How many programs of any kernel are sure to run at once."""
    capacity: int
    """The device's memory, in bytes."""

    def allocate(self, nbytes: int, *, signals: bool = False) -> Region:
        """`signals` asks for memory that running kernels can poll."""

    def can_reach(self, identity: str) -> bool:
        """Whether kernels on this device may access that device's memory."""

    def attach(self, handle: str) -> AbstractContextManager[int]:
        """Map a peer's region, and give its address."""

    def view(self, address: int, nbytes: int) -> torch.Tensor:
        """A uint8 tensor on this device, whichever has the memory. It keeps nothing alive."""

    def expose(self, host_address: int, nbytes: int) -> AbstractContextManager[int]:
        """Let kernels access host memory, and give the address that they use."""

    def synchronize(self) -> None:
        """Wait for all work queued on the device."""
