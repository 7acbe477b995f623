"""Mapping the peers' memory, and proving that kernels reach it.

A driver may report peer access, and even open a handle, where writes are then dropped and reads
give junk: behind an IOMMU, say. So each rank writes a stamp into every peer's heap and signal
memory. After a meeting it checks those that it got, and reads each peer's own.

A copy would prove nothing, since the driver may take it through the host. `bitwise_not` is a kernel
on this rank's GPU that needs no compiler. No kernel waits for another here.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import NamedTuple

import torch

from symfuse.runtime.device import layout
from symfuse.runtime.errors import SymfuseError
from symfuse.runtime.faults.blocking import in_background
from symfuse.runtime.memory.provider import Provider

PATIENCE = 10.0
"""Seconds, for each half."""

MISSED = "did not get what"

_STAMP_BYTES = 256


class Addresses(NamedTuple):
    """Of one rank's memory, for this rank's kernels."""

    heap: int
    signals: int


class Probe:
    """It allocates a rank's memory. `addresses` has every rank's once `write` has succeeded.

    Stamps lie at the start of the workspace and behind the signals, where nothing needs zeros.
    """

    def __init__(
        self, provider: Provider, device: torch.device, rank: int, world_size: int, heap_size: int
    ) -> None:
        self._provider, self._device, self._rank = provider, device, rank
        self._peers = [other for other in range(world_size) if other != rank]
        self._signal_bytes = layout.signal_bytes(world_size)
        self.heap = provider.allocate(heap_size)
        stamp_bytes = world_size * _STAMP_BYTES
        self.signals = provider.allocate(self._signal_bytes + stamp_bytes, signals=True)
        self.addresses = {rank: Addresses(self.heap.address, self.signals.address)}
        self.failure: str | None = None
        """In words that follow this rank's name."""
        self._mappings = ExitStack()
        self._latest: Future[None] | None = None

    def write(self, handles: list[list[str]]) -> None:
        """The first half. `handles` are those of each rank's heap and signals."""
        if self._peers:
            self._stamp([self._rank])  # Loading the kernel is no test of a link, and may be slow.
            self._attempt(lambda: self._open_and_stamp(handles))

    def read(self) -> None:
        """The second half, once all ranks have ended the first."""
        if self._peers and not self.failure:
            self._attempt(self._check)

    def unmap(self) -> None:
        """At once, or when a half that hangs has ended. On a stuck GPU it would block."""
        if self._latest and not self._latest.done():
            self._latest.add_done_callback(lambda _: self._mappings.close())
        else:
            self._mappings.close()

    def check_device(self, seconds: float) -> None:
        """A GPU that a failure has left stuck or broken cannot serve NCCL either."""
        if not self.failure:
            return
        answer = in_background(self._provider.synchronize, "symfuse-synchronize")
        if not wait([answer], seconds).done or answer.exception():
            raise SymfuseError(
                f"{self._device} no longer works, after rank {self._rank} {self.failure}: "
                "end the process, and see `symfuse doctor`"
            )

    def _attempt(self, half: Callable[[], None]) -> None:
        # A new thread has the default stream, where work that is not the caller's may be waiting.
        streams = torch.get_device_module(self._device)
        stream = streams.current_stream(self._device)

        def explained() -> None:
            try:
                with streams.stream(stream):
                    half()
            except SymfuseError as error:
                self.failure = str(error)
            except RuntimeError as error:  # PyTorch's, with lines of general advice.
                self.failure = f"failed to access its peers' memory ({str(error).splitlines()[0]})"

        self._latest = in_background(explained, "symfuse-probe")
        if wait([self._latest], PATIENCE).done:
            self._latest.result()
        else:
            self.failure = f"did not reach its peers' memory within {PATIENCE:g} s"

    def _open_and_stamp(self, handles: list[list[str]]) -> None:
        for peer in self._peers:
            try:
                mapped = map(self._provider.attach, handles[peer])
                self.addresses[peer] = Addresses(*map(self._mappings.enter_context, mapped))
            except SymfuseError as error:
                raise SymfuseError(f"could not open the memory of rank {peer} ({error})") from None
        self._stamp(self._peers)

    def _stamp(self, owners: list[int]) -> None:
        stamps = torch.stack([_stamp_of(self._rank, owner) for owner in owners])
        stamps = stamps.to(self._device)
        for owner, stamp in zip(owners, stamps, strict=True):
            for place in self._places(self._rank, owner):
                torch.bitwise_not(stamp, out=place)
        stamps.cpu()  # It waits for the stream.

    def _check(self) -> None:
        pairs = [(peer, self._rank) for peer in self._peers] + [(p, p) for p in self._peers]
        found = torch.empty(len(pairs), 2, _STAMP_BYTES, dtype=torch.uint8, device=self._device)
        for pair, copies in zip(pairs, found, strict=True):
            for place, copy in zip(self._places(*pair), copies, strict=True):
                torch.bitwise_not(place, out=copy)
        for (writer, owner), copies in zip(pairs, found.cpu(), strict=True):
            if (copies != _stamp_of(writer, owner)).any():
                raise SymfuseError(
                    f"{MISSED} rank {writer} wrote to it"
                    if owner == self._rank
                    else f"read wrong data from rank {owner}"
                )

    def _places(self, writer: int, owner: int) -> list[torch.Tensor]:
        heap, signals = self.addresses[owner]
        offset = writer * _STAMP_BYTES
        starts = heap, signals + self._signal_bytes
        return [self._provider.view(start + offset, _STAMP_BYTES) for start in starts]


def _stamp_of(writer: int, owner: int) -> torch.Tensor:
    """Every byte value, in an order that is this pair's alone."""
    values = torch.arange(_STAMP_BYTES, dtype=torch.uint8, device="cpu")
    return values.roll(writer * layout.MAX_RANKS + owner)
