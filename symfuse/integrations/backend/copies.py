"""Contiguous copies for NCCL and Gloo, which may take a strided view for contiguous memory."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse.integrations.backend.work import StreamWork, Work
from symfuse.runtime import torch_private
from symfuse.runtime.calls.key import buffer_of, owns_memory
from symfuse.runtime.torch_private import never_compiled

_Pairs = list[tuple[Tensor, Tensor]]
"""Each a tensor and its copy."""


class Copies:
    """Those of one call or block of calls. They must live until NCCL has queued its kernel."""

    def __init__(self) -> None:
        self._read: _Pairs = []
        self._written: _Pairs = []

    def of(self, args: Sequence[Any], writes: bool) -> list[Any]:
        """A call's arguments. If it `writes`, that is to the first."""
        return [
            _contiguous(argument, self._written if writes and index == 0 else self._read)
            for index, argument in enumerate(args)
        ]

    def back_after(self, work: Any) -> Any:
        return _CopyBackWork(work, self._written) if self._written else work


def _contiguous(argument: Any, pairs: _Pairs) -> Any:
    """With a copy for each tensor that is not its memory in order. Those join `pairs`."""
    if isinstance(argument, list):
        return [_contiguous(item, pairs) for item in argument]
    if isinstance(argument, Tensor) and owns_memory(argument) and argument.layout == torch.strided:
        if not (argument.is_meta or argument.is_quantized):
            buffer_of("a tensor", argument)  # Gloo and `clone` crash on a storage that was freed.
        if not argument.is_contiguous() or argument.is_conj() or argument.is_neg():
            pairs.append((argument, argument.data.clone(memory_format=torch.contiguous_format)))
            return pairs[-1][1]
    return argument


class _CopyBackWork(Work):
    """The first to see that `work` has ended fills the tensors from their copies."""

    def __init__(self, work: dist.Work | None, pairs: _Pairs) -> None:
        super().__init__([tensor for tensor, _ in pairs])
        self._work, self._pairs = work, pairs
        self._copying: Work | None = None
        self._lock = threading.Lock()  # A future's callback runs on a thread of Gloo's.

    def _copy_back(self) -> Work:
        with self._lock:
            if self._copying is None:
                for tensor, copy in self._pairs:
                    tensor.data.copy_(copy)
                    if copy.is_cuda:
                        copy.record_stream(torch.cuda.current_stream(copy.device))
                device, self._pairs = self._outputs[0].device, []
                self._copying = StreamWork([], device) if device.type == "cuda" else Work([])
            return self._copying

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None and self._copying is None:
            self._work.wait(timeout or timedelta(0))
        return self._copy_back().wait()

    def is_completed(self) -> bool:
        ended = self._work is None or self._work.is_completed()
        return ended and self.wait() and self._copy_back().is_completed()

    @never_compiled
    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        def outputs(ended: Any) -> list[Tensor]:
            ended.wait()
            self._copy_back().wait()
            return self._outputs

        return self._work.get_future().then(outputs) if self._work else super().get_future()

    def _source_rank(self) -> int:
        """`dist.recv` asks for it."""
        return torch_private.source_rank(self._work)()
