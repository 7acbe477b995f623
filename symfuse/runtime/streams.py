"""Keeping a context's calls in order when they come from several streams."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class StreamOrder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Eager calls follow eager calls, and captured ones captured ones: no wait can cross over.
        self._latest: dict[bool, torch.Stream] = {}
        self._side = None if device.type == "cpu" else torch.cuda.Stream(device)

    def follow(self) -> None:
        """Make the current stream wait for the stream of the call before."""
        if self._device.type == "cpu":
            return
        current = torch.accelerator.current_stream(self._device.index)
        on_device = torch.cuda.current_device() == self._device.index
        capturing = (
            torch.cuda.is_current_stream_capturing() if on_device else _is_capturing(current)
        )
        latest = self._latest.get(capturing, current)
        if latest != current and _is_capturing(latest) == capturing:
            current.wait_stream(latest)
        self._latest[capturing] = current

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


def _is_capturing(stream: torch.Stream) -> bool:
    with stream:
        return torch.cuda.is_current_stream_capturing()
