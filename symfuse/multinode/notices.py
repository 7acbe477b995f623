"""What a rank tells all others outside any call: that it has failed, or that it is compiling.

Each has a standing receive from every peer, which Gloo fills with no thread waiting for it.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np

from symfuse.multinode.network import ALARM_TAG, COMPILING_TAG, FAULT_TAG, Network, from_records
from symfuse.runtime.errors import SymfuseError

_KINDS = {kind.__name__.encode(): kind for kind in SymfuseError.__subclasses__()}
_DELIVERY = timedelta(milliseconds=500)


class Notices:
    """A peer's fault sets the byte `alarm` too, which a kernel can see before any thread runs."""

    def __init__(self, network: Network, alarm: Any) -> None:
        self._network = network
        # Bytes arrive in order, so the last field tells that a record is whole.
        fields = ("kind", "S32"), ("text", "S4063"), ("dead", "?", (network.size,)), ("whole", "?")
        self._faults = np.zeros(network.size, list(fields))
        self._compiling = np.zeros(network.size, "?")
        self._receives: dict[tuple[int, int], Any] = {}
        self._sends: list[Any] = []  # Gloo needs them until they are done, and does not say when.
        for peer in network.peers:
            self._listen(self._faults[peer : peer + 1], peer, FAULT_TAG)
            self._listen(alarm, peer, ALARM_TAG)
            self._listen(self._compiling[peer : peer + 1], peer, COMPILING_TAG)

    def _listen(self, slot: Any, peer: int, tag: int) -> None:
        self._receives[peer, tag] = self._network.gloo.recv([from_records(slot)], peer, tag)

    def _tell_all(self, record: Any, tag: int) -> list[Any]:
        sends = []
        for peer in self._network.peers:
            with suppress(RuntimeError):  # That peer is gone.
                sends.append(self._network.gloo.send([from_records(record)], peer, tag))
        self._sends += sends
        return sends

    def say_failed(self, error: SymfuseError, dead: Sequence[int]) -> None:
        """A rank does so once, before it closes its connections."""
        record = np.zeros(1, self._faults.dtype)
        record["kind"], record["text"] = type(error).__name__, str(error).encode(errors="replace")
        record["dead"][0, dead], record["whole"] = True, True
        for send in self._tell_all(record, FAULT_TAG) + self._tell_all(np.ones(1, "?"), ALARM_TAG):
            with suppress(RuntimeError):
                send.wait(_DELIVERY)

    def said_dead(self) -> list[int]:
        """The ranks that peers had found dead when they failed."""
        return np.flatnonzero(self._faults["dead"].any(axis=0)).tolist()

    def has_failed(self, peer: int) -> bool:
        return bool(self._faults["whole"][peer])

    def fault(self, patience: float = 0.0) -> SymfuseError | None:
        deadline = time.monotonic() + patience
        while not self._faults["whole"].any():
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.005)
        notice = self._faults[self._faults["whole"].argmax()]
        return _KINDS.get(notice["kind"], SymfuseError)(notice["text"].decode(errors="replace"))

    def say_compiling(self) -> None:
        self._tell_all(np.ones(1, "?"), COMPILING_TAG)

    def peers_compiling(self) -> bool:
        """Whether any has said so since this was last asked."""
        peers = np.flatnonzero(self._compiling).tolist()
        for peer in peers:
            self._compiling[peer] = False
            with suppress(RuntimeError):
                self._listen(self._compiling[peer : peer + 1], peer, COMPILING_TAG)
        return bool(peers)

    def close(self) -> None:
        self._receives.clear()
        self._sends.clear()
