"""From each algorithm's times to a tuning table."""

import math

from symfuse.api.operations import OPERATIONS, algorithms_of
from symfuse.bench.options import TUNABLE
from symfuse.bench.report import Point, Report
from symfuse.bench.table import short_size
from symfuse.multinode import handover
from symfuse.runtime.startup import tuning
from symfuse.runtime.startup.connect import HANDOVER

# A new algorithm must win by more than the noise, or the table would flip between near equals.
_MARGIN = 1.03
_GUARD_US = 8.0  # An estimate for the two kernels around a call that is handed over.


def store(report: Report) -> str:
    """Save the table, and describe it."""
    choices = {
        f"{TUNABLE[operation]}/{placement}": steps
        for operation, points in report.by_operation().items()
        for placement in ("heap", "ordinary")
        if (steps := crossovers(_times(points, TUNABLE[operation], placement)))
    }
    choices |= {
        f"{TUNABLE[operation]}/{tuning.LIBRARY}": steps
        for operation, points in report.by_operation().items()
        if TUNABLE[operation] in handover.OPERATIONS
        and (steps := _against_nccl(points, TUNABLE[operation], report.copy_gb_per_s))
    }
    kept = tuning.load(report.hardware, report.world_size, algorithms_of(*OPERATIONS))
    path = tuning.save(report.hardware, report.world_size, kept | choices)
    lines = [
        f"{key}: " + ", ".join(f"{name} from {short_size(size)}" for size, name in steps)
        for key, steps in choices.items()
    ]
    return "\n".join([report.where, *lines, _advice(report, choices), f"Stored in {path}"])


def _advice(report: Report, choices: tuning.Choices) -> str:
    if not any(key.endswith(tuning.LIBRARY) for key in choices):
        reasons = (point.skipped.get(tuning.NCCL) for point in report.points)
        return f"Not compared with NCCL: {next(filter(None, reasons), 'it ran no such call')}"
    if any(name == tuning.NCCL for steps in choices.values() for _, name in steps):
        return f"{HANDOVER}=1 has the backend and the plugins hand NCCL the sizes at which it wins"
    return "NCCL is faster at no size"


def _against_nccl(points: list[Point], operation: str, copy_gbps: float) -> list[tuple[int, str]]:
    """On ordinary tensors, as the backend and the plugins have them."""
    times, ours = {}, _times(points, operation, "ordinary")
    for point in points:
        if not (ours[point.size] and (nccl := point.results.get(tuning.NCCL))):
            continue
        # A call that is handed over leaves the number of CTAs to NCCL, as the first setting does.
        time_us = next(iter(nccl.tried.values()), nccl.time_us)
        if isinstance(time_us, str):  # It failed, or was wrong.
            time_us = math.inf
        # PyTorch's all-reduce works in place, so a result that lies elsewhere costs a copy.
        copy_us = 2 * point.size / copy_gbps / 1e3 if operation.startswith("all_reduce") else 0
        times[point.size] = {
            tuning.OURS: min(ours[point.size].values()),
            tuning.NCCL: time_us + copy_us + _GUARD_US,
        }
    steps = crossovers(times)
    if steps and steps[0][1] == tuning.NCCL:  # Of smaller sizes, nothing is known.
        steps[:1] = [(0, tuning.OURS), (min(times), tuning.NCCL)]
    return steps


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
