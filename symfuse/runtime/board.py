"""The host's side of the board: sticky faults, refusals, and the descriptions of calls."""

import mmap
import time
import zlib
from functools import lru_cache
from typing import NamedTuple

from symfuse.runtime import layout
from symfuse.runtime.errors import MismatchError, PeerTimeoutError, SymfuseError
from symfuse.runtime.layout import Fault

RECORDS_BYTES = max(mmap.PAGESIZE, 8 * layout.MAX_RANKS * layout.RECORD_WORDS)
"""The part that kernels see."""

# After the records, each rank has a table from hashes to the descriptions of its calls.
_ENTRIES = 2048
_ENTRY_BYTES = 512


def board_bytes(world_size: int) -> int:
    return RECORDS_BYTES + world_size * _ENTRIES * _ENTRY_BYTES


class Description(NamedTuple):
    """What ranks must agree on in a call."""

    digest: int
    text: bytes


@lru_cache(maxsize=4096)
def describe(operation: str, terms: tuple[tuple[str, object], ...]) -> Description:
    text = f"{operation}({', '.join(f'{name}={value}' for name, value in terms)})".encode()
    return Description(zlib.crc32(text), text[: _ENTRY_BYTES - 8].ljust(_ENTRY_BYTES - 8, b"\0"))


class Board:
    def __init__(self, memory: mmap.mmap, rank: int, world_size: int, timeout: float) -> None:
        self._memory, self._rank, self._timeout = memory, rank, timeout
        self._words = memoryview(memory).cast("q")
        self._records = self._words[: world_size * layout.RECORD_WORDS]
        self._verdicts = self._column(layout.VERDICT)

    def _column(self, field: int) -> memoryview:
        """One field of every rank's record."""
        return self._records[field :: layout.RECORD_WORDS]

    def _entry(self, rank: int, digest: int) -> int:
        return RECORDS_BYTES + (rank * _ENTRIES + digest % _ENTRIES) * _ENTRY_BYTES

    def sign(self, count: int, description: Description) -> int:
        """The signature of a call. Its description is posted, for any rank's error to quote."""
        digest, text = description
        entry = self._entry(self._rank, digest)
        if self._words[entry // 8] != digest:
            self._memory[entry + 8 : entry + _ENTRY_BYTES] = text
            self._words[entry // 8] = digest
        return (count & layout.COUNT_MASK) << layout.COUNT_SHIFT | digest

    def _quote(self, rank: int, signature: int) -> str:
        count, digest = signature >> layout.COUNT_SHIFT & layout.COUNT_MASK, signature & 0xFFFFFFFF
        entry = self._entry(rank, digest)
        if self._words[entry // 8] != digest:
            return f"call {count}"  # A graph outlived its description.
        text = self._memory[entry + 8 : entry + _ENTRY_BYTES].rstrip(b"\0").decode(errors="replace")
        return f"call {count}, {text}"

    def refuse(self, first: int, last: int) -> None:
        """Tell peers that wait in these calls that this rank will not come."""
        first, last = first & layout.COUNT_MASK, last & layout.COUNT_MASK
        self._column(layout.REFUSED)[self._rank] = 1 << 48 | first << 24 | last

    def forget_refusals(self) -> None:
        self._column(layout.REFUSED)[self._rank] = 0

    def abandon(self) -> None:
        """End every wait on every rank."""
        if not self.failed():
            self._verdicts[self._rank] = Fault.ABANDONED << 8

    def leave(self, patience: float) -> list[int]:
        """Mark this rank closed, wait for the others, and return those that did not close."""
        closed = self._column(layout.CLOSED)
        closed[self._rank] = 1
        deadline = time.monotonic() + patience
        while not all(closed) and time.monotonic() < deadline:
            time.sleep(0.001)
        return [rank for rank, done in enumerate(closed) if not done]

    def failed(self) -> bool:
        return any(self._verdicts)

    def error(self) -> SymfuseError:
        """The most telling fault that any rank has posted, this rank's own if that is as good."""
        verdicts = self._verdicts.tolist()
        faults = [divmod(verdict, 256) for verdict in verdicts]

        def telling(rank: int) -> tuple[bool, int, bool, bool]:
            # A peer may have closed because of another fault, and is then not to blame.
            fault, peer = faults[rank]
            return fault not in (0, Fault.ABSENT), fault, not verdicts[peer], rank == self._rank

        rank = max(range(len(verdicts)), key=telling)
        fault, peer = faults[rank]
        call = self._quote(rank, self._column(layout.OWN_SIGNATURE)[rank])
        if fault == Fault.MISMATCH:
            theirs = self._quote(peer, self._column(layout.PEER_SIGNATURE)[rank])
            return MismatchError(f"ranks disagree:\n  rank {rank}: {call}\n  rank {peer}: {theirs}")
        if fault == Fault.SIZES:
            return MismatchError(
                f"in {call}, rank {peer} sends another size than rank {rank} expects from it"
            )
        if fault == Fault.ABSENT:
            return MismatchError(
                f"rank {rank} made {call}, but rank {peer} refused it or had closed its context"
            )
        if fault == Fault.TIMEOUT:
            late = f"rank {peer}" if peer != rank else "a program that waited for a peer"
            return PeerTimeoutError(f"rank {rank} waited {self._timeout:g} s for {late} in {call}")
        if fault == Fault.OVERLAP:
            return SymfuseError(
                f"on rank {rank}, {call} overlapped another call on the same context: "
                "order graph replays with other work, or give each stream its own context"
            )
        if fault == Fault.EXPERT:
            stray = self._column(layout.STRAY_ID)[rank]
            return SymfuseError(
                f"rank {rank}'s topk_ids has the id {stray}, which is neither -1 nor an expert's, "
                f"in {call}"
            )
        return SymfuseError(f"rank {rank} left the context with an exception")
