"""What a collective returns. Its kernel is already on the stream that was current."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from symfuse.runtime.torch_private import never_compiled


class Work(dist.Work):  # type: ignore[misc]
    """A call that needs no waiting: one on the CPU, or one that was not asked to be async."""

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    @never_compiled
    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        self.wait()  # A future passes on the stream that is current when it gets its value.
        devices: list[Any] = list({x.device for x in self._outputs if x.is_cuda})
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future(devices=devices)
        future.set_result(self._outputs)
        return future


class StreamWork(Work):
    """As with NCCL, `wait` holds the current stream and not the host."""

    def __init__(self, outputs: list[torch.Tensor], device: torch.device) -> None:
        super().__init__(outputs)
        self._stream = torch.accelerator.current_stream(device.index)
        self._event = self._stream.record_event()

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        current = torch.accelerator.current_stream(self._stream.device_index)
        if current != self._stream:
            current.wait_event(self._event)
        return True

    @never_compiled
    def is_completed(self) -> bool:
        return self._event.query()
