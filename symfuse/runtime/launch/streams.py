"""Keeping a context's calls in order when they come from several streams."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def raw_stream(device: torch.device) -> int:
    """The driver's handle of the current stream, which costs far less than a `torch.Stream`."""
    return 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)


class StreamOrder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._index = device, device.index
        # Eager calls follow eager calls, and captured ones captured ones: no wait can cross over.
        self._latest: dict[bool, tuple[int, torch.cuda.Stream]] = {}
        self._side = None if device.type == "cpu" else torch.cuda.Stream(device)

    def on_current_device(self) -> bool:
        return self._index is None or torch._C._cuda_getDevice() == self._index

    def follow(self) -> int:
        """Make the current stream wait for the stream of the call before, and return its handle."""
        if self._index is None:
            return 0
        if not self.on_current_device():
            with torch.cuda.device(self._device):
                return self.follow()
        handle, capturing = raw_stream(self._device), torch.cuda.is_current_stream_capturing()
        latest = self._latest.get(capturing)
        if latest is None or latest[0] != handle:
            current = torch.cuda.current_stream()
            if latest and _is_capturing(latest[1]) == capturing:
                current.wait_stream(latest[1])
            self._latest[capturing] = handle, current
        return handle

    @contextmanager
    def alongside(self, work: Callable[[], None]) -> Iterator[None]:
        """Queue the block, then `work` on a second stream, so that the two run at the same time.

        Both follow what came before and precede what comes after, in a graph too. So `work` may
        use the first stream's tensors without telling the allocator.
        """
        if self._side is None:
            yield
            work()
            return
        current = torch.cuda.current_stream(self._device)
        self._side.wait_stream(current)
        try:
            yield
            with torch.cuda.stream(self._side):
                work()
        finally:
            current.wait_stream(self._side)

    def has_captured(self) -> bool:
        return True in self._latest


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
