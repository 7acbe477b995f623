"""Start-up exchanges through a process group's store: JSON only, and always with a deadline."""

import json
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from symfuse.runtime import advice, errors

_POLL_SECONDS = 0.002
_MAX_REPORT_BYTES = 1 << 20
_MAX_MESSAGE = 2000
_ERRORS = {kind.__name__: kind for kind in errors.SymfuseError.__subclasses__()}

_posted: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[str]]" = weakref.WeakKeyDictionary()
"""This rank's keys in each group's store."""


@dataclass
class Step:
    offer: Any = None
    """What this rank tells the others."""
    results: list[Any] = field(default_factory=list)
    """Every rank's offer, once the step has ended."""


class Rendezvous:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.world_size = group.rank(), group.size()
        self._store = group.get_group_store()
        self.timeout = timeout
        self._posted = _posted.setdefault(group, [])
        self.is_gone: Callable[[int], bool] = lambda rank: False
        """Whether a rank is known to have died, once there is a way to tell."""
        # A group can carry many contexts, which its ranks create in the same order.
        self._context = self._store.add(f"symfuse/contexts/{self.rank}", 1)

    @contextmanager
    def step(self, name: str) -> Iterator[Step]:
        """A block that ends when every rank's has. If it raises on one rank, it raises on all."""
        keys = [f"symfuse/{self._context}/{name}/{rank}" for rank in range(self.world_size)]
        step = Step()
        try:
            yield step
        except BaseException as error:
            kind = type(error).__name__
            self._post(
                keys[self.rank], {"error": kind, "message": str(error)[:_MAX_MESSAGE] or kind}
            )
            raise
        self._post(keys[self.rank], {"result": step.offer})
        deadline = time.monotonic() + self.timeout
        step.results = [self._read(rank, keys, deadline) for rank in range(self.world_size)]
        # Every rank has come this far, so none reads the earlier ones.
        while len(self._posted) > 1:
            self._store.delete_key(self._posted.pop(0))

    def store_for(self, name: str) -> dist.Store:
        """A part of the store that is this context's alone, for a group of some of its ranks."""
        return dist.PrefixStore(f"symfuse/{self._context}/{name}", self._store)

    def among(self, name: str, ranks: Sequence[int]) -> "Rendezvous":
        """A meeting of these ranks alone, which it counts from 0."""
        store = self.store_for(f"{name} {ranks[0]}")
        group = dist.ProcessGroup(store, ranks.index(self.rank), len(ranks))
        return Rendezvous(group, self.timeout)

    def _post(self, key: str, report: dict[str, Any]) -> None:
        self._store.set(key, json.dumps(report))
        self._posted.append(key)

    def _read(self, rank: int, keys: list[str], deadline: float) -> Any:
        while not self._store.check([keys[rank]]):
            for other, key in enumerate(keys):
                if self.is_gone(other) and not self._store.check([key]):
                    raise errors.PeerTimeoutError(
                        f"rank {other} died or quit while joining the context: read its output"
                    )
            if time.monotonic() > deadline:
                raise errors.PeerTimeoutError(
                    f"rank {rank} did not join the context within {self.timeout:g} s: "
                    f"{advice.ABSENT}"
                )
            time.sleep(_POLL_SECONDS)
        return _parse(rank, self._store.get(keys[rank]))


def _parse(rank: int, text: bytes) -> Any:
    try:
        report = json.loads(text) if len(text) <= _MAX_REPORT_BYTES else None
    except (ValueError, RecursionError):
        report = None
    match report:
        case {"result": result}:
            return result
        case {"error": str(name), "message": str(message)}:
            kind = _ERRORS.get(name, errors.SymfuseError)
            raise kind(f"rank {rank} could not join the context: {message}")
    raise errors.SymfuseError(
        f"rank {rank}'s start-up message is not symfuse's JSON of up to 1MiB: check that all ranks "
        "have one release of symfuse, and that no other job uses their store"
    )
