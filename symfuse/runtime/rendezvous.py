"""Start-up exchanges through a process group's store: JSON only, and always with a deadline."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from symfuse.runtime import errors

_POLL_SECONDS = 0.002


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
        self._timeout = timeout
        # A group can carry many contexts, which its ranks create in the same order.
        self._context = self._store.add(f"symfuse/contexts/{self.rank}", 1)

    @contextmanager
    def step(self, name: str) -> Iterator[Step]:
        """A block that ends when every rank's has. If it raises on one rank, it raises on all."""
        keys = [f"symfuse/{self._context}/{name}/{rank}" for rank in range(self.world_size)]
        step = Step()
        try:
            yield step
        except Exception as error:
            report = {"error": type(error).__name__, "message": str(error)}
            self._store.set(keys[self.rank], json.dumps(report))
            raise
        self._store.set(keys[self.rank], json.dumps({"result": step.offer}))
        deadline = time.monotonic() + self._timeout
        step.results = [self._read(rank, key, deadline) for rank, key in enumerate(keys)]

    def _read(self, rank: int, key: str, deadline: float) -> Any:
        while not self._store.check([key]):
            if time.monotonic() > deadline:
                raise errors.PeerTimeoutError(
                    f"rank {rank} did not join the context within {self._timeout:g} s"
                )
            time.sleep(_POLL_SECONDS)
        report = json.loads(self._store.get(key))
        if "error" in report:
            kind = getattr(errors, report["error"], errors.SymfuseError)
            raise kind(f"rank {rank} could not join the context: {report['message']}")
        return report["result"]
