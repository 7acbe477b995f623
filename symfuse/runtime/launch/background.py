"""Compiling kernels in child processes. Most of a compilation is Python, so threads gain little."""

import gc
import os
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress

from triton.runtime.cache import triton_key

_SECONDS = 120


class Background:
    """A child only fills Triton's cache. If it fails, the parent compiles that kernel itself."""

    def __init__(self) -> None:
        self._children: list[int] = []

    def start(self, compile_kernel: Callable[[], object]) -> None:
        triton_key()  # Once, and not in each child.
        with suppress(OSError), warnings.catch_warnings():
            # Python warns that another thread's lock may hang the child. Its alarm ends it then.
            warnings.simplefilter("ignore", DeprecationWarning)
            if child := os.fork():
                self._children.append(child)
                return
            try:
                gc.disable()  # The parent's garbage may hold the GPU's objects.
                signal.set_wakeup_fd(-1)
                for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, signal.SIG_DFL)
                signal.alarm(_SECONDS)
                compile_kernel()
            finally:
                os._exit(0)

    def stop(self) -> None:
        while self._children:
            child = self._children.pop()
            with suppress(ChildProcessError):  # The program may reap its children by itself.
                if os.waitpid(child, os.WNOHANG)[0] == 0:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)
