"""A part of a store that no earlier group has used.

torchrun's store outlives groups, and ranks that it restarts. A count of meetings would go wrong
once a rank has missed one. So rank 0 opens a numbered session, the others sign in to the latest,
and only rank 0's answer shows that it was not an abandoned one.
"""

import json
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from symfuse.runtime import advice
from symfuse.runtime.errors import PeerTimeoutError

# Seconds:
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02


def open_session(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Collective."""
    store = dist.PrefixStore(f"symfuse/sessions of {size}", store)
    number, absent = _follow(store, rank, size, timeout) if rank else _lead(store, size, timeout)
    if absent:
        raise PeerTimeoutError(f"init: timed out waiting for ranks {absent}: {advice.ABSENT}")
    return dist.PrefixStore(str(number), store)


def _lead(store: dist.Store, size: int, timeout: float) -> tuple[int, list[int]]:
    number, absent = store.add("latest", 1), []
    try:
        store.wait([f"{number}/in/{rank}" for rank in range(1, size)], timedelta(seconds=timeout))
    except RuntimeError:  # Each kind of store has its own error.
        absent = _absent(store, number, size)
    store.set(f"{number}/absent", json.dumps(absent))
    return number, absent


def _follow(store: dist.Store, rank: int, size: int, timeout: float) -> tuple[int, list[int]]:
    seen, signed, pause = 0, False, _FIRST_PAUSE
    deadline = time.monotonic() + timeout
    with suppress(dist.DistNetworkError):  # The server has gone with rank 0.
        while True:
            latest = store.add("latest", 0)  # First: rank 0 answers before it opens another.
            if signed and store.check([f"{seen}/absent"]):
                if rank not in (absent := json.loads(store.get(f"{seen}/absent"))):
                    return seen, absent
                signed = False
            if latest != seen:
                seen, pause = latest, _FIRST_PAUSE
                if signed := not store.check([key := f"{seen}/in/{rank}"]):
                    store.set(key, "")
            if time.monotonic() > deadline:
                return seen, (signed and _absent(store, seen, size)) or [0]
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
    return seen, [0]


def _absent(store: dist.Store, number: int, size: int) -> list[int]:
    return [rank for rank in range(1, size) if not store.check([f"{number}/in/{rank}"])]
