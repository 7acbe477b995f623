"""One sticky fault for all ranks, wherever it arose, and the watchdog that looks out for it."""

import atexit
import logging
import math
import mmap
import sys
import textwrap
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch

from symfuse.multinode import checkpoints
from symfuse.multinode.nccl import Message
from symfuse.multinode.network import Network
from symfuse.multinode.notices import Notices
from symfuse.multinode.roll import call_roll, name_ranks
from symfuse.runtime.calls.node import NodeExecutor
from symfuse.runtime.errors import MismatchError, PeerTimeoutError, SymfuseError
from symfuse.runtime.faults import watchdog
from symfuse.runtime.faults.blocking import DeviceWait
from symfuse.runtime.faults.recorder import RECORDER_BYTES, Description, Recorder
from symfuse.runtime.faults.status import PATIENCE_AFTER_FAULT
from symfuse.runtime.memory.cpu import HostRegion
from symfuse.runtime.threads import Helper

# Seconds:
_PERIOD = 0.05
_PROBE_PERIOD = 1.0
_LOG_AFTER = 1.0
_NOTICE_PATIENCE = 1.0  # A fault's effects can arrive before the notice that explains it.
_DEVICE_PATIENCE = 10.0  # For NCCL's kernels to stop, once it has been told to abort.

_logger = logging.getLogger("symfuse.hosts")
_never_released: list["Guard"] = []


class Guard:
    """All use of the network goes through it. `local` is the executor of the ranks `home`."""

    def __init__(
        self, network: Network, local: NodeExecutor, home: Sequence[int], timeout: float
    ) -> None:
        self._network, self._local, self._home, self._timeout = network, local, home, timeout
        comm = local.comm
        self._status, self._provider = comm.status, comm.provider
        self._recorder = Recorder(memoryview(mmap.mmap(-1, RECORDER_BYTES)))
        self.error: SymfuseError | None = None
        self.reported = self._severed = False
        self._device = comm.device
        self._dead: list[int] = []
        self._excused = -math.inf
        self._device_wait = DeviceWait()

        self._page = HostRegion(mmap.PAGESIZE)
        self._pulse = self._page.view(0, mmap.PAGESIZE).view(torch.int64).numpy()
        self._notices = Notices(network, self._pulse[checkpoints.SEVERED :].view("u1")[:1])
        self._mapping = ExitStack()
        exposed = comm.provider.expose(self._page.address, mmap.PAGESIZE)
        self._pulse_address = self._mapping.enter_context(exposed)

        self._failing, self._stopped = threading.RLock(), threading.Event()
        self._watchdog = Helper(target=self._watch, name="symfuse-nodes", daemon=True)
        self._watchdog.start()
        atexit.register(self._abandon_if_uncaught)

    def call_roll(self, call: str, sizes: Sequence[int] | int = 0) -> list[int]:
        def is_overdue(start: float) -> bool:
            self.raise_if_failed()
            return self._is_overdue(start)

        return call_roll(self._network, call, sizes, self._timeout, is_overdue)

    def stamp(self, number: int, description: Description) -> int:
        """Record a call, and return its signature, which is never zero."""
        return 1 << 62 | self._recorder.sign(number, description)

    def transfer(
        self,
        stamp: int,
        sends: dict[int, list[torch.Tensor]],
        receives: dict[int, list[torch.Tensor]],
    ) -> None:
        """Move bytes to and from peers. Each of them is stamped, with or without a payload."""
        stamps = torch.empty(1 + len(receives), dtype=torch.int64, device=self._device)
        own, *theirs = stamps.view(torch.uint8).split(8)

        def messages(
            payloads: dict[int, list[torch.Tensor]], heads: list[torch.Tensor]
        ) -> list[Message]:
            return [
                (peer, data)
                for head, (peer, payload) in zip(heads, payloads.items(), strict=True)
                for data in (head, *payload)
                if len(data)
            ]

        checkpoints.depart(self._local, stamps, stamp, self._pulse_address)
        if sends or receives:
            self._network.transfer(messages(sends, [own] * len(sends)), messages(receives, theirs))
        checkpoints.arrive(self._local, stamps, stamp, self._pulse_address)

    def raise_if_failed(self) -> None:
        self._look()
        if self.error:
            self.reported = True
            raise type(self.error)(self._account()) from None

    def _account(self) -> str:
        calls = textwrap.indent("\n".join(self._recorder.last_calls()) or "none", "    ")
        return f"{self.error}\nLast calls of this rank, {self._network.rank}:\n{calls}"

    def fail(self, error: SymfuseError) -> None:
        """Make `error` every rank's, unless there is one already, and end all waits."""
        with self._failing:
            if self.error or self._severed or self.is_inherited():
                return
            self.error = type(error)(*error.args)  # A traceback would hold the caller's frames.
            self._pulse[checkpoints.SEVERED] = 1
            # In this order: a notice that cannot be delivered closes every connection.
            self._notices.say_failed(error, self.find_dead())
            self._status.reported = True  # The error is this guard's to report.
            self._status.abandon(error)
            self._sever()

    def _sever(self) -> None:
        if not self._severed:
            self._severed = True
            self._network.sever()

    def abandon(self, cause: BaseException | None) -> None:
        why = f"{type(cause).__name__}: {cause}".removesuffix(": ") if cause else "an exception"
        self.reported = True
        self.fail(SymfuseError(f"rank {self._network.rank} left the context with {why}"))

    def _abandon_if_uncaught(self) -> None:
        """Without the cause, other nodes would only see this rank die."""
        if cause := getattr(sys, "last_value", None):
            self.abandon(cause)

    def blame(self, cause: BaseException, call: str) -> None:
        """Fail for an exception that has left `call` half made."""
        self._look()
        if isinstance(cause, SymfuseError):
            self.fail(cause)
        elif isinstance(cause, RuntimeError) and not self.error:
            self._look_for_dead(call)
            failure = SymfuseError(f"rank {self._network.rank} failed in {call}: {cause}")
            self.fail(self._notices.fault() or failure)
        elif not self.error:
            self.abandon(cause)

    def find_dead(self) -> list[int]:
        """The ranks whose connections closed with no word of a fault, while these were open."""
        with self._failing:
            if not self._severed:
                lost = {*self._network.lost_peers(), *self._notices.said_dead()}
                lost.discard(self._network.rank)
                self._dead = sorted(peer for peer in lost if not self._notices.has_failed(peer))
            return self._dead

    def is_inherited(self) -> bool:
        return self._status.is_inherited()

    def _look(self) -> None:
        if self.error is None and (error := self._notices.fault() or self._fault_at_home()):
            self.fail(error)

    def _look_for_dead(self, call: str) -> None:
        if dead := self.find_dead():
            rank = self._network.rank
            self.fail(
                PeerTimeoutError(f"{name_ranks(dead)} died, and rank {rank} waited in {call}")
            )

    def _fault_at_home(self) -> SymfuseError | None:
        if not self._status.failed():
            return None
        error, rejected = self._status.error(), self._pulse[checkpoints.REJECTED]
        if rejected == checkpoints.OTHER_CALL:
            return MismatchError(
                f"rank {self._network.rank} ran {self._latest_transfer()}, but a rank on another "
                "node ran something else: ranks must replay the same graphs in the same order"
            )
        # A rank abandons the status page for a reason that its notice tells better.
        if self._status.was_abandoned() and (notice := self._notices.fault(_NOTICE_PATIENCE)):
            return notice
        if rejected:
            return SymfuseError(f"a rank on another node failed in {self._latest_transfer()}")
        return type(error)(f"on the node of {name_ranks(self._home)}, counted from 0 here: {error}")

    def _latest_transfer(self) -> str:
        return self._recorder.quote(int(self._pulse[checkpoints.STAMP]))

    def _is_overdue(self, start: float) -> bool:
        """A peer that compiles lengthens a wait, up to a limit."""
        start = min(max(start, self._excused), start + watchdog.COMPILE_ALLOWANCE)
        return time.monotonic() > start + self._timeout

    def _watch(self) -> None:
        seen, since, probed, said = 0, 0.0, 0.0, -math.inf
        while self.error is None and not self._stopped.wait(_PERIOD):
            now = time.monotonic()
            self._look()
            if watchdog.is_compiling() and now > said + self._timeout / 4:
                said = now
                self._notices.say_compiling()
            if self._notices.peers_compiling():
                self._excused = now
                self._status.say_compiling()  # Kernels here may be waiting for that peer's data.
            if (ticks := int(self._pulse[checkpoints.TICKS])) != seen or ticks % 2 == 0:
                seen, since, probed = ticks, now, now
            elif self._is_overdue(since):
                peer = self._network.awaited
                whom = "other nodes" if peer is None else f"rank {peer}"
                late = f"waited {self._timeout:g} s for {whom} in {self._latest_transfer()}"
                self.fail(PeerTimeoutError(f"rank {self._network.rank} {late}"))
            elif now > probed + _PROBE_PERIOD:
                probed = now
                self._look_for_dead(self._latest_transfer())
        # A program that only replays graphs would get NaN, and never learn why.
        if not self._stopped.wait(_LOG_AFTER) and not self.reported:
            _logger.error(
                "symfuse: rank %d's context has failed: %s", self._network.rank, self._account()
            )

    def drain(self) -> bool:
        """Wait for the device, and tell whether it has finished.

        The watchdog bounds that, and so does Ctrl-C, even if NCCL's abort stops nothing.
        """
        return self._device.type == "cpu" or self._device_wait.finishes(
            self._provider.synchronize, lambda: self._severed, self.abandon, _DEVICE_PATIENCE
        )

    def shut_down(self) -> None:
        """Finish queued work, and let go of the network. It waits for no peer to do the same."""
        if self.is_inherited() or self._stopped.is_set():
            return
        atexit.unregister(self._abandon_if_uncaught)
        try:
            self.drain()
        finally:
            self._stopped.set()
            self._watchdog.join(_NOTICE_PATIENCE + PATIENCE_AFTER_FAULT)
            with self._failing:
                self._sever()
            self._notices.close()
            self._network.close()
            self._release()

    def _release(self) -> None:
        """Freeing memory waits for the device, as does an abort that has blocked."""
        with suppress(RuntimeError):  # A failed device raises the same below, having let go.
            if not self.drain():
                _never_released.append(self)
                _logger.error(
                    "symfuse: rank %d's GPU is still busy %g s after NCCL was told to abort, so "
                    "its context keeps its memory. Only ending the process frees a stuck GPU",
                    *(self._network.rank, _DEVICE_PATIENCE),
                )
                return
        # Its channels have failed once it is closed, so that no graph touches the pulse again.
        with self._mapping:
            self._local.close(quietly=True)
