"""The host's side of the status page: sticky faults, refusals, and which ranks are still there."""

import mmap
import textwrap
import time

from symfuse.runtime import advice, process
from symfuse.runtime.device import layout
from symfuse.runtime.device.layout import Fault
from symfuse.runtime.errors import MismatchError, PeerTimeoutError, SymfuseError
from symfuse.runtime.faults.presence import Presence
from symfuse.runtime.faults.recorder import RECORDER_BYTES, Recorder, read_text

TICKS = layout.MAX_RANKS * layout.RECORD_WORDS
"""Behind the records is a word for each rank, which is odd while it waits in a call of NCCL's."""
RECORDS_BYTES = max(mmap.PAGESIZE, 8 * (TICKS + layout.MAX_RANKS))
"""The part that kernels see."""

# After the records, each rank has room for the exception that it left with, and its recorder.
_NOTE_BYTES = 256
_RANK_BYTES = _NOTE_BYTES + RECORDER_BYTES

PATIENCE_AFTER_FAULT = 2.0
"""Seconds. A peer may be stuck, and an error should not wait for it."""


def status_bytes(world_size: int) -> int:
    return RECORDS_BYTES + world_size * _RANK_BYTES


def to_ns(seconds: float) -> int:
    """A time limit as kernels take it."""
    return int(min(seconds * 1e9, 1 << 62))


class StatusPage:
    def __init__(
        self,
        memory: mmap.mmap,
        rank: int,
        world_size: int,
        timeout: float,
        presence: Presence | None = None,
    ) -> None:
        self.rank, self._kernels_ns = rank, to_ns(timeout)
        self.timeout = timeout
        """It may be changed. The watchdog tells the kernels, also those in graphs."""
        self.reported = False
        """Whether this rank's program has been given the fault."""
        self._presence, self._pid = presence or Presence(rank), process.pid
        whole = memoryview(memory)
        self._records = whole.cast("q")[: world_size * layout.RECORD_WORDS]
        self._verdicts, self._closed = self._column(layout.VERDICT), self._column(layout.CLOSED)
        self._ticks = whole.cast("q")[TICKS:]
        starts = range(RECORDS_BYTES, status_bytes(world_size), _RANK_BYTES)
        self._notes = [whole[start : start + _NOTE_BYTES] for start in starts]
        self._recorders = [Recorder(whole[s + _NOTE_BYTES : s + _RANK_BYTES]) for s in starts]
        self.sign = self._recorders[rank].sign

    def _column(self, field: int) -> memoryview:
        """One field of every rank's record."""
        return self._records[field :: layout.RECORD_WORDS]

    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the rank, and so must not speak for it."""
        return process.pid != self._pid

    def refuse(self, first: int, last: int) -> None:
        """Tell peers that wait in these calls that this rank will not come."""
        first, last = first & layout.COUNT_MASK, last & layout.COUNT_MASK
        self._column(layout.REFUSED)[self.rank] = 1 << 48 | first << 24 | last

    def _has_refused(self, rank: int, signature: int) -> bool:
        run, count = self._column(layout.REFUSED)[rank], signature >> layout.COUNT_SHIFT
        first = run >> 24
        return run != 0 and (count - first) & layout.COUNT_MASK <= (run - first) & layout.COUNT_MASK

    def forget_refusals(self) -> None:
        self._column(layout.REFUSED)[self.rank] = 0

    def abandon(self, cause: BaseException | None = None) -> None:
        """End every wait on every rank."""
        if self.failed() or self.is_inherited():
            return
        note = f"{type(cause).__name__}: {cause}".removesuffix(": ") if cause else "an exception"
        text = note.partition("\n")[0].encode(errors="replace")[:_NOTE_BYTES]
        self._notes[self.rank][: len(text)] = text
        self._verdicts[self.rank] = Fault.ABANDONED << 8

    def ticks(self) -> int:
        return self._ticks[self.rank]

    def time_out(self) -> None:
        """End a wait that no kernel of symfuse's times, in the call that the record names."""
        if not self.failed():
            self._verdicts[self.rank] = Fault.TIMEOUT << 8 | [*self.find_dead(), self.rank][0]

    def say_compiling(self) -> None:
        self._column(layout.COMPILING)[self.rank] += 1

    def peers_compiling(self) -> int:
        """A number that grows while any peer compiles."""
        column = self._column(layout.COMPILING)
        return sum(column) - column[self.rank]

    def set_patience(self, seconds: float) -> None:
        """How long this rank's waits may take from now on, those under way included."""
        self._column(layout.EXTRA_NS)[self.rank] = to_ns(seconds) - self._kernels_ns

    def find_dead(self) -> list[int]:
        """The ranks whose process ended with the context open. Waits for them then fail."""
        for rank in range(len(self._closed)):
            # A rank that closes says so before it lets go, hence the order of these two.
            if self._presence.is_gone(rank) and not self._closed[rank]:
                self._closed[rank] = layout.DIED
        return [rank for rank, how in enumerate(self._closed) if how == layout.DIED]

    def say_closed(self) -> None:
        self._closed[self.rank] = layout.LEFT

    def leave(self, patience: float) -> list[int]:
        """Close, wait for the others to close or die, and return those that did neither."""
        self.say_closed()
        deadline = time.monotonic() + patience
        try:
            while True:
                self.find_dead()
                if all(self._closed) or (now := time.monotonic()) > deadline:
                    return [rank for rank, how in enumerate(self._closed) if not how]
                if self.failed():
                    deadline = min(deadline, now + PATIENCE_AFTER_FAULT)
                time.sleep(0.001)
        finally:
            self._presence.close()

    def failed(self) -> bool:
        return any(self._verdicts)

    def raise_if_failed(self, preface: str = "") -> None:
        if any(self._verdicts):
            self.reported = True
            error = self.error()
            raise type(error)(f"{preface}{error}")

    def was_abandoned(self) -> bool:
        """Whether the gravest fault is that a rank gave up."""
        return max(self._verdicts) >> 8 == Fault.ABANDONED

    def error(self) -> SymfuseError:
        kind, message, cure = self._diagnose()
        return kind(f"{message}\n{cure}\n{self.flight_record()}")

    def flight_record(self) -> str:
        """Every rank's last calls. Ranks with the same story share it."""
        stories: dict[tuple[str, tuple[str, ...]], list[int]] = {}
        for rank, recorder in enumerate(self._recorders):
            stories.setdefault((self._state(rank), recorder.last_calls()), []).append(rank)
        lines = ["Last calls, by rank:"]
        for (state, calls), ranks in stories.items():
            lines.append(f"  {', '.join(map(str, ranks))}{state}:")
            lines.append(textwrap.indent("\n".join(calls) or "none", "    "))
        return "\n".join(lines)

    def _state(self, rank: int) -> str:
        if how := self._closed[rank]:
            return " (dead)" if how == layout.DIED else " (closed)"
        return " (stopped)" if self._presence.is_stopped(rank) else ""

    def _diagnose(self) -> tuple[type[SymfuseError], str, str]:
        """The most telling fault that any rank has posted, and what to do about it.

        It is this rank's own if that is as good.
        """
        verdicts, dead = self._verdicts.tolist(), self.find_dead()
        faults = [divmod(verdict, 256) for verdict in verdicts]

        def telling(rank: int) -> tuple[bool, int, bool, bool]:
            # A peer may have closed or died because of another fault, and is then not to blame.
            fault, peer = faults[rank]
            return fault not in (0, Fault.ABSENT), fault, not verdicts[peer], rank == self.rank

        rank = max(range(len(verdicts)), key=telling)
        fault, peer = faults[rank]
        signature = self._column(layout.OWN_SIGNATURE)[rank]
        call = self._recorders[rank].quote(signature)
        if fault == Fault.MISMATCH:
            theirs = self._recorders[peer].quote(self._column(layout.PEER_SIGNATURE)[rank])
            message = f"ranks disagree:\n  rank {rank}: {call}\n  rank {peer}: {theirs}"
            return MismatchError, message, advice.DISAGREE
        if fault == Fault.SIZES:
            message = f"in {call}, rank {peer} sends another size than rank {rank} expects from it"
            return MismatchError, message, advice.SIZES
        # Ranks may have died since, because of this very fault. Only blame one that was awaited.
        lost = [peer] if peer in dead and not self._has_refused(peer, signature) else []
        patience = self._kernels_ns + self._column(layout.EXTRA_NS)[rank]
        if fault == Fault.TIMEOUT and patience < to_ns(self.timeout):
            lost = lost or dead  # The wait was cut short on their account.
        if lost and fault in (Fault.ABSENT, Fault.TIMEOUT):
            message = f"rank {lost[0]} died, and rank {rank} waited in {call}"
            return PeerTimeoutError, message, advice.DIED
        if fault == Fault.ABSENT:
            return (
                MismatchError,
                f"rank {rank} made {call}, but rank {peer} refused it or had closed its context",
                f"Look for an error on rank {peer}. If it has none, it made fewer calls.",
            )
        if fault == Fault.TIMEOUT:
            late, cure = self._awaited(rank, peer)
            message = f"rank {rank} waited {self.timeout:g} s for {late} in {call}"
            return PeerTimeoutError, message, cure
        if fault == Fault.OVERLAP:
            return (
                SymfuseError,
                f"on rank {rank}, {call} overlapped another call on the same context",
                "Order graph replays with other work, or give each stream its own context.",
            )
        if fault == Fault.BAD_VALUE:
            value = self._column(layout.BAD_VALUE)[rank]
            complaint = self._recorders[rank].complaint(signature).replace("{}", str(value))
            cure = "Correct that input on that rank, and make a new context."
            return SymfuseError, f"rank {rank}'s {complaint}, in {call}", cure
        message = f"rank {rank} left the context with {read_text(self._notes[rank])}"
        return SymfuseError, message, advice.LEFT

    def _awaited(self, rank: int, peer: int) -> tuple[str, str]:
        """What a wait that timed out was for, and what to do about it."""
        if peer != rank:
            return f"rank {peer}", advice.LATE
        if self._ticks[rank] % 2:
            return "NCCL", "Look for a stopped rank below. NCCL_DEBUG=WARN may tell more."
        cure = "If contexts run at once on one GPU, divide its SMs among them with `programs`."
        return "a program that waited for a peer", cure
