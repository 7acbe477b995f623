"""An algorithm, and the choice among those of an operation's table.

The choice sees only what ranks agree on, so all of them choose alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Literal, TypeVar

from symfuse.comms.cost import Cost
from symfuse.comms.schedule import Offer, Route
from symfuse.runtime.calls import Buffers, Planner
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


class Routed(Algorithm[Job]):
    """A kernel with two routes, as two algorithms: "streamed" and "direct".

    The first takes all data through the staging buffers. With the second, peers access in place
    whatever is on the heap.

    Ranks may differ in what they have in the pool, so the choice treats such a tensor as an
    ordinary one. The kernel accesses it in place all the same, unless "streamed" was forced.
    """

    needs: str
    """Which tensor "direct" needs on the heap."""

    def __init__(self, name: Literal["direct", "streamed"]) -> None:
        self.name = name

    @abstractmethod
    def shared(self, job: Job) -> tuple[Buffers, Buffers]:
        """What peers could pull from, and what they could push to."""

    def route(self, plan: Planner, job: Job) -> Route:
        sides = self.shared(job) if self.name == "direct" else ()
        return Route(*(bool(side) and plan.on_heap(*side) for side in sides))

    def unmet(self, plan: Planner, job: Job) -> str | None:
        if self.name == "direct" and self.route(plan, job) == Route():
            if not (plan.forced == self.name and self._has_pooled(plan, job)):
                return f"{self.needs} must be a heap tensor, contiguous and 16-byte aligned"
        return None

    def _has_pooled(self, plan: Planner, job: Job) -> bool:
        return any(side and all(map(plan.in_pool, side)) for side in self.shared(job))

    def offer(self, plan: Planner, job: Job) -> Offer:
        """For the launch. The symmetric tensors on the route must lie alike in every heap."""
        route, (pulled, pushed) = self.route(plan, job), self.shared(job)
        for name, taken, side in ("x at", route.pull, pulled), ("out at", route.push, pushed):
            plan.terms[name] = [*map(plan.heap_offset, side)] if taken else None
        if plan.forced == "direct" and route == Route():
            plan.terms["algorithm"] = "streamed"  # Peers cannot tell, so they may differ in it.
        # A new output may yet land in the pool, so the kernel looks for itself.
        heap_bytes = 0 if plan.forced == "streamed" else len(plan.comm.heap.addresses)
        if heap_bytes and self._has_pooled(plan, job):
            plan.record_instead("direct", of="streamed")
        pull, push = (heap_bytes * (not plan.on_heap(*side)) for side in (pulled, pushed))
        return Offer(route, pull, push)


def names_of(table: Iterable[Algorithm[Any]]) -> tuple[str, ...]:
    return tuple(algorithm.name for algorithm in table)


def choose(
    plan: Planner,
    table: Sequence[Algorithm[Job]],
    job: Job,
    forced: str | None,
    nbytes: int,
    operation: str = "",
) -> Algorithm[Job]:
    """The forced, tuned or cheapest algorithm. Of equally cheap ones, the table's first.

    `operation` is the one whose table it is, if that runs as a step of another.
    """
    by_name = {algorithm.name: algorithm for algorithm in table}
    if forced is not None:
        plan.forced = forced
        known = isinstance(forced, str) and forced in by_name
        reason = (
            by_name[forced].unmet(plan, job)
            if known
            else f"it has {' or '.join(map(repr, by_name))}"
        )
        if reason:
            raise ValueError(f"{plan.operation} cannot use algorithm={forced!r}: {reason}")
        return by_name[forced]
    able = {name: it for name, it in by_name.items() if not it.unmet(plan, job)}
    key = f"{operation or plan.operation}/{'heap' if 'direct' in able else 'ordinary'}"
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
