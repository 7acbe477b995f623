"""Two saved reports, case by case: the change of each time, beside its noise."""

from collections import Counter

from symfuse.bench.engine.report import EngineReport
from symfuse.bench.noise import LEAST_NOISE, Timing
from symfuse.bench.report import Report
from symfuse.bench.table import align, comments

AnyReport = Report | EngineReport


def render(before: AnyReport, after: AnyReport, names: tuple[str, str]) -> str:
    return "\n".join(comments(_lines(before, after, f"from {names[0]} to {names[1]}")))


def _lines(before: AnyReport, after: AnyReport, which: str) -> list[str]:
    if before.world_size != after.world_size:
        return [f"No changes {which}: they have {before.world_size} and {after.world_size} ranks."]
    old, new = before.timings(), after.timings()
    if not (shared := [key for key in old if key in new]):
        return [f"No changes {which}: they have no case in common."]
    lines = [f"Changes {which}, in {before.UNIT}.", *_other_differences(before, after)]
    tables: dict[str, list[list[str]]] = {}
    for key in shared:
        title, size, contender = key
        head = ["size", "before", "after", "change", "noise", "contender", "outcome"]
        cells = [size, *_figures(old[key], new[key]), contender, _outcome(old[key], new[key])]
        tables.setdefault(title, [head]).append(cells)
    for title, rows in tables.items():
        lines += ["", title, *align(rows, text_columns=2)]

    counts = Counter(_outcome(old[key], new[key]) for key in shared)
    lines += ["", ", ".join(f"{counts[word]} {word}" for word in ("faster", "SLOWER", "level"))]
    lines[-1] += ". Level is a change within the noise."
    if any(None in (old[key].spread, new[key].spread) for key in shared):
        lines.append(f"? Too few repeats to tell the noise: it is at least {2 * LEAST_NOISE:.0%}.")
    if alone := len(old.keys() ^ new.keys()):
        lines.append(f"Left out: {alone} that only one of the reports has a right result for.")
    return lines


def _other_differences(before: AnyReport, after: AnyReport) -> list[str]:
    old, new = before.conditions(), after.conditions()
    return [
        f"The {name} changed from {old.get(name) or 'none'} to {new.get(name) or 'none'}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _figures(old: Timing, new: Timing) -> list[str]:
    times = [f"{old.median:.3f}", f"{new.median:.3f}"]
    if old.median <= 0:  # An engine's step is a difference of two times.
        return [*times, "-", "-"]
    noise = f"{(old.noise + new.noise) / old.median:.1%}" + "?" * (None in (old.spread, new.spread))
    return [*times, f"{new.median / old.median - 1:+.1%}", noise]


def _outcome(old: Timing, new: Timing) -> str:
    return "faster" if new.beats(old) else "SLOWER" if old.beats(new) else "level"
