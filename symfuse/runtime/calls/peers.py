"""What the executors of contexts share: the way to close one, whatever it is doing."""

import threading
import time
from abc import ABC, abstractmethod
from typing import ClassVar

from symfuse.runtime import process
from symfuse.runtime.calls.executor import Executor
from symfuse.runtime.calls.group import Group
from symfuse.runtime.errors import SymfuseError
from symfuse.runtime.faults.status import PATIENCE_AFTER_FAULT
from symfuse.runtime.memory.heap import Heap
from symfuse.runtime.startup.communicator import Communicator


class PeerExecutor(Executor, ABC):
    """The executor behind a context."""

    shuts_down_at_exit: ClassVar[bool]
    hands_over: ClassVar[bool] = False
    """Whether it gives NCCL the calls at which that is faster."""

    def __init__(self, group: Group, timeout: float) -> None:
        super().__init__(group)
        self.timeout = timeout

    def is_open(self) -> bool:
        """In a forked child it is not."""
        return not self.closed and self._pid == process.pid

    def close(self, quietly: bool) -> None:
        """Collective. Unless `quietly`, it waits out the timeout and raises an unreported fault."""
        if not self.is_open():
            return
        self.closed = True
        if self._await_caller(PATIENCE_AFTER_FAULT + self.timeout * (not quietly)):
            self._leave(quietly)
            return
        # That call still uses the peers' memory, so it gets an error, and then does the rest.
        self._after_call = self._leave_after_call
        self.abandon(SymfuseError("it was closed during a call: let calls end before close()"))
        if self._caller is None:
            self._leave_after_call()

    def _await_caller(self, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while (caller := self._caller) is not None:
            if caller == threading.get_ident() or time.monotonic() > deadline:
                return False  # The former is a signal handler, for which the call cannot end.
            time.sleep(0.001)
        return True

    def _leave_after_call(self) -> None:
        pending, self._after_call = self._after_call, None
        if pending:
            self._leave(quietly=True)

    def leave_with(self, error: BaseException | None) -> None:
        """Ahead of a `close` that `error` brought about."""
        self.abandon(error)

    @property
    @abstractmethod
    def comm(self) -> Communicator:
        """For what needs every peer's memory."""

    @property
    @abstractmethod
    def heap(self) -> Heap: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the device, and raise a fault. Ctrl-C abandons, which ends all waits."""

    @abstractmethod
    def raise_if_failed(self) -> None:
        """From what the host can see. A kernel posts its fault there before it ends."""

    @abstractmethod
    def find_dead(self) -> list[int]: ...

    @abstractmethod
    def shut_down(self) -> None:
        """Finish queued work and let go of the peers, without waiting for them to do the same."""

    @abstractmethod
    def _leave(self, quietly: bool) -> None: ...
