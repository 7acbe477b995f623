"""From each algorithm's times to a tuning table."""

import math

from symfuse.api.operations import OPERATIONS, algorithms_of
from symfuse.bench.options import TUNABLE
from symfuse.bench.report import Point, Report
from symfuse.bench.table import short_size
from symfuse.runtime.startup import tuning

# A new algorithm must win by more than the noise, or the table would flip between near equals.
_MARGIN = 1.03


def store(report: Report) -> str:
    """Save the table, and describe it."""
    choices = {
        f"{TUNABLE[operation]}/{placement}": steps
        for operation, points in report.by_operation().items()
        for placement in ("heap", "ordinary")
        if (steps := crossovers(_times(points, TUNABLE[operation], placement)))
    }
    kept = tuning.load(
        report.hardware, report.world_size, algorithms_of(*OPERATIONS)
    )  # the others'
    path = tuning.save(report.hardware, report.world_size, kept | choices)
    lines = [
        f"{key}: " + ", ".join(f"{name} from {short_size(size)}" for size, name in steps)
        for key, steps in choices.items()
    ]
    return "\n".join([report.where, *lines, f"Stored in {path}"])


def crossovers(times: dict[int, dict[str, float]]) -> list[tuple[int, str]]:
    """Ascending (from bytes, algorithm), given the time of each algorithm that ran at each size."""
    steps: list[tuple[int, str]] = []
    previous = 0
    for size, ran in sorted(times.items()):
        if not ran:
            continue
        best = min(ran, key=ran.__getitem__)
        if not steps:
            steps.append((0, best))
        elif (current := steps[-1][1]) not in ran:
            steps.append((previous + 1, best))  # it is known to serve no more than that
        elif ran[current] > _MARGIN * ran[best]:
            steps.append((math.isqrt(previous * size) + 1, best))
        previous = size
    return steps


def _times(points: list[Point], operation: str, placement: str) -> dict[int, dict[str, float]]:
    return {
        point.size: {
            algorithm: result.time_us
            for algorithm in algorithms_of(operation)
            if (result := point.results.get(f"symfuse/{placement}/{algorithm}"))
        }
        for point in points
    }
