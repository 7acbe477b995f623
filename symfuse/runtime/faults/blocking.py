"""Calls that a driver or NCCL can block for ever. A thread makes them, and may be left behind."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from symfuse.runtime.threads import Helper

_T = TypeVar("_T")
_PERIOD = 0.05


def in_background(call: Callable[[], _T], name: str, is_stuck: bool = False) -> Future[_T]:
    """If the call likely `is_stuck`, it never runs inline."""
    outcome: Future[_T] = Future()

    def work() -> None:
        try:
            result = call()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    try:
        Helper(target=work, name=name, daemon=True).start()
    except RuntimeError:  # An interpreter that is shutting down starts no threads.
        if not is_stuck:
            work()
    return outcome


class DeviceWait:
    """For a device on which NCCL's kernels may go on, although it has been told to abort."""

    def __init__(self) -> None:
        self._stuck: Future[None] | None = None
        """A wait that was given up."""

    def finishes(
        self,
        synchronize: Callable[[], None],
        is_aborted: Callable[[], bool],
        abandon: Callable[[BaseException], None],
        patience: float,
    ) -> bool:
        """Wait until `patience` seconds after the abort at most. Ctrl-C calls `abandon`."""
        if self._stuck and not self._stuck.done():
            return False
        finished = in_background(synchronize, "symfuse-synchronize", is_aborted())
        try:
            while not (is_aborted() or wait([finished], _PERIOD).done):
                pass
        except BaseException as interruption:
            abandon(interruption)
            raise
        finally:
            if not (finished.done() or wait([finished], patience).done):
                self._stuck = finished
        if self._stuck is finished:
            return False
        finished.result()
        return True
