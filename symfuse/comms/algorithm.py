"""An algorithm, and the choice among those of an operation's table.

The choice sees only what ranks agree on, so all of them choose alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from symfuse.comms.cost import Cost
from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.startup import tuning

Job = TypeVar("Job")
"""What the algorithms of one table work on: dense buffers, and how those are divided."""


class Algorithm(ABC, Generic[Job]):
    name: str
    """For `algorithm=`, tuning tables and the statistics."""

    def unmet(self, plan: Planner, job: Job) -> str | None:
        """What it needs and the job lacks, if anything."""
        return None

    @abstractmethod
    def cost(self, plan: Planner, job: Job) -> Cost: ...

    @abstractmethod
    def launch(self, plan: Planner, job: Job) -> None: ...


def needs_heap(name: str, on_heap: bool) -> str | None:
    return None if on_heap else f"{name} must be a heap tensor, contiguous and 16-byte aligned"


def names_of(table: Iterable[Algorithm[Any]]) -> tuple[str, ...]:
    return tuple(algorithm.name for algorithm in table)


def choose(
    plan: Planner, table: Sequence[Algorithm[Job]], job: Job, forced: str | None, nbytes: int
) -> Algorithm[Job]:
    """The forced, tuned or cheapest algorithm. Of equally cheap ones, the table's first."""
    by_name = {algorithm.name: algorithm for algorithm in table}
    if forced is not None:
        known = isinstance(forced, str) and forced in by_name
        reason = (
            by_name[forced].unmet(plan, job) if known else f"it has {', '.join(map(repr, by_name))}"
        )
        if reason:
            raise ValueError(f"{plan.operation} cannot use algorithm={forced!r}: {reason}")
        return by_name[forced]
    able = {name: it for name, it in by_name.items() if not it.unmet(plan, job)}
    key = f"{plan.operation}/{'heap' if 'direct' in able else 'ordinary'}"
    tuned = able.get(tuning.lookup(plan.comm.choices, key, nbytes) or "")
    return tuned or min(able.values(), key=lambda it: it.cost(plan, job).microseconds(plan.comm))


def launch_best(
    plan: Planner, table: Sequence[Algorithm[Job]], job: Job, forced: str | None, nbytes: int
) -> None:
    """Choose, tell the peers and the statistics, and launch. `nbytes` is the largest tensor's."""
    algorithm = choose(plan, table, job, forced, nbytes)
    plan.terms["algorithm"] = algorithm.name
    plan.record(algorithm.name, nbytes)
    algorithm.launch(plan, job)
