"""Worker processes that call functions on request. Every wait has a deadline."""

import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import wait
from typing import NamedTuple

import pytest

DEADLINE = 240.0
GRACE = 15.0  # how long the others get to finish once one worker has failed


class Outcome(NamedTuple):
    status: str  # passed, skipped, failed, died or hung
    detail: str = ""


class Pool:
    """Starts workers as they are needed."""

    def __init__(self):
        # A fork server pays for the imports once, and has never touched the GPU.
        self._spawner = multiprocessing.get_context("forkserver")
        self._spawner.set_forkserver_preload(["pytest", "torch", "triton.runtime.interpreter"])
        self._workers = []

    def call(self, count, function, *args, on_failure=None):
        """Run `function(index, *args)` on `count` workers; return their outcomes, earliest first.

        A worker that fails reports first and then calls `on_failure(error)`.
        """
        while len(self._workers) < count:
            ours, theirs = self._spawner.Pipe()
            process = self._spawner.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        try:
            for index, (_, pipe) in enumerate(self._workers[:count]):
                pipe.send((function, (index, *args), on_failure))
            return self._collect(count)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for _, pipe in self._workers:
            pipe.close()
        deadline = time.monotonic() + 5
        for process, _ in self._workers:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join(GRACE)
        self._workers = []

    def _collect(self, count):
        pending = {pipe: index for index, (_, pipe) in enumerate(self._workers[:count])}
        outcomes = {}
        deadline = time.monotonic() + DEADLINE
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                index = pending.pop(pipe)
                outcomes[index] = self._receive(index)
                if outcomes[index].status == "failed":
                    deadline = min(deadline, time.monotonic() + GRACE)
        for index in pending.values():
            os.kill(self._workers[index][0].pid, signal.SIGUSR1)
            outcomes[index] = Outcome("hung", "its stack is in the captured stderr")
        return outcomes

    def _receive(self, index):
        process, pipe = self._workers[index]
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            process.join(GRACE)
            return Outcome("died", f"exit code {process.exitcode}")


def _serve(pipe):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    while True:
        on_failure = None
        try:
            try:
                function, args, on_failure = pipe.recv()
            except EOFError:
                return
            function(*args)
        except pytest.skip.Exception as skip:
            pipe.send(Outcome("skipped", skip.msg))
        except (Exception, pytest.fail.Exception) as error:
            pipe.send(Outcome("failed", _describe(error)))
            if on_failure:
                on_failure(error)
        else:
            pipe.send(Outcome("passed"))


def _describe(error):
    """The traceback, and the test's short locals, which say what case a loop had reached."""
    text = "".join(traceback.format_exception(error))
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name.startswith("test_"):
            for name, value in frame.f_locals.items():
                # Printing a tensor could wait for a kernel that never ends.
                if isinstance(value, int | float | str) or type(value).__name__ == "dtype":
                    text += f"    {name} = {value!r}\n"
    return text
