"""Carrying each step's verdict to the pipeline stage that answers the callers.

A stage whose collective failed passes NaN on, and tokens would be sampled from that. Its status
page may be on another node. So a thread of each other stage waits for the step, checks it, and
tells the one that answers, which needs to know only when its own results are on the host.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import torch
import torch.distributed as dist

from symfuse.runtime.errors import MismatchError, PeerTimeoutError, SymfuseError
from symfuse.runtime.threads import Helper

_TAG = 0x5F5E  # Engines send their own messages with tag 0.
_BYTES = 1024
_ERRORS = {kind.__name__: kind for kind in (MismatchError, PeerTimeoutError)}


class Pipeline:
    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        check: Callable[[], None],
        answers: int,
    ) -> None:
        """`group` is a Gloo group with one rank of each stage. `answers` is one of them."""
        self._group, self._device, self._check = group, device, check
        self._answers = answers
        self._steps: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        Helper(target=self._work, name="symfuse-pipeline", daemon=True).start()

    def step(self) -> Callable[[], None]:
        """Every stage calls this once it has queued a forward pass.

        On the stage that answers, the function that it returns raises if another failed in it.
        """
        outcome: Future[None] = Future()
        if self._group.rank() == self._answers:
            self._steps.put((self._hear, outcome))
            return outcome.result
        done = None
        if self._device.type == "cuda":
            done = torch.cuda.Event(blocking=True)
            done.record()
        self._steps.put((partial(self._tell, done), outcome))
        return lambda: None

    def _work(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Or else the thread would open the first GPU.
        while True:
            task, outcome = self._steps.get()
            try:
                task()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

    def _tell(self, done: torch.cuda.Event | None) -> None:
        verdict = ""
        try:
            if done:
                done.synchronize()
            self._check()
        except Exception as error:
            verdict = f"{type(error).__name__} {error}"
        data = bytearray(verdict.encode()[:_BYTES].ljust(_BYTES, b"\0"))
        self._group.send([torch.frombuffer(data, dtype=torch.uint8)], self._answers, _TAG).wait()

    def _hear(self) -> None:
        for stage in {*range(self._group.size())} - {self._answers}:
            data = bytearray(_BYTES)
            self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], stage, _TAG).wait()
            if verdict := data.rstrip(b"\0").decode(errors="replace"):
                kind, _, message = verdict.partition(" ")
                raise _ERRORS.get(kind, SymfuseError)(f"in pipeline stage {stage}, {message}")
