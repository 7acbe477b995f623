"""Work that must not break a graph's capture, or hold up Ctrl-C."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch

_RELEASE_SECONDS = 5.0

_postponed: deque[Callable[[], None]] = deque()


class Helper(threading.Thread):
    """One of symfuse's own threads. It cannot tell whether the program is capturing a graph."""


def outside_capture(release: Callable[[], None] | None = None) -> None:
    """Run `release` and any that were put off, unless a graph is being captured.

    The garbage collector may end a context or its memory at any time, and freeing GPU memory or
    waiting for the device would break the capture.
    """
    if release:
        _postponed.append(release)
    if isinstance(threading.current_thread(), Helper):
        return
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        with suppress(IndexError):  # Another thread may take the last one.
            while _postponed:
                _postponed.popleft()()


def wait_interruptibly(wait: Callable[[], None], release: Callable[[BaseException], None]) -> None:
    """Call `wait`, which blocks in the driver, and yet let signal handlers run.

    If one raises, as Ctrl-C does, `release` must make `wait` return soon.
    """
    if threading.current_thread() is not threading.main_thread():
        return wait()  # Handlers run on no other thread.
    outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def work() -> None:
        try:
            wait()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    helper = Helper(target=work, name="symfuse-synchronize", daemon=True)
    try:
        try:
            helper.start()
        except RuntimeError:  # An interpreter that is shutting down starts no threads.
            work()
        while True:
            with suppress(Empty):  # A signal that lands on another thread does not wake this one.
                failure = outcome.get(timeout=0.1)
                break
    except BaseException as interruption:
        release(interruption)
        with suppress(Empty):  # A thread that leaves the driver during exit can abort the process.
            outcome.get(timeout=_RELEASE_SECONDS)
        raise
    if failure:
        raise failure
