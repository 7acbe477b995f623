"""A report in a few lines: where symfuse wins, ties and loses against the fastest peer."""

import itertools
from collections import Counter
from typing import NamedTuple

from symfuse.bench.noise import LEAST_NOISE
from symfuse.bench.report import Point, Report, contenders, is_ours, is_reference

_ON_SPECIAL_MEMORY = ("nccl-registered", "torch-symm")  # as symfuse's heap is
_WIDEST_TIE = 2


class Match(NamedTuple):
    size: str
    outcome: str
    peer: str = ""
    speedup: float = 0.0
    noise_is_known: bool = True


def verdict(report: Report) -> list[str]:
    lines, matches = [], []
    for title, points in report.by_table().items():
        rows = []
        for ours in _as_users_call_it(contenders(points)):
            if found := [match for point in points if (match := _match(point, ours))]:
                runs = itertools.groupby(found, lambda match: match.outcome)
                rows.append(f"  {ours} {'; '.join(_describe([*run]) for _, run in runs)}")
                matches += found
        lines += [title, *rows] if rows else []
    if not matches:
        return ["No verdict: symfuse and a peer have no size in common."]
    counts = Counter(match.outcome for match in matches)
    outcomes = dict.fromkeys(["wins", "ties", "loses", *counts])
    total = ", ".join(f"{outcome} {counts[outcome]}" for outcome in outcomes)
    ties = "A tie is a difference within the noise."
    if not all(match.noise_is_known for match in matches):
        ties = f"Too few repeats to tell the noise: a tie is within {2 * LEAST_NOISE:.0%}."
    head = f"Verdict for {report.where}: symfuse's speed over the fastest right peer's."
    return [head, *lines, f"In all, symfuse {total}. {ties}"]


def _as_users_call_it(names: list[str]) -> list[str]:
    """Forced algorithms count only if symfuse's own choice did not run."""
    ours = list(filter(is_ours, names))
    return [name for name in ours if name.count("/") == 1] or ours


def _match(point: Point, ours: str) -> Match | None:
    if (result := point.results.get(ours)) is None:
        return None
    if result.wrong:
        return Match(point.size_in_words, "is WRONG")
    unfair = () if ours.startswith(("symfuse/heap", "symfuse/pool")) else _ON_SPECIAL_MEMORY
    peers = {
        name: theirs.timing
        for name, theirs in point.results.items()
        if not (is_ours(name) or is_reference(name) or name in unfair or theirs.wrong)
    }
    if not peers:
        return None
    peer = min(peers, key=lambda name: peers[name].median)
    own, best = result.timing, peers[peer]
    outcome = "wins" if own.beats(best) else "loses" if best.beats(own) else "ties"
    if outcome == "ties" and not 1 / _WIDEST_TIE < best.median / own.median < _WIDEST_TIE:
        outcome = "is too noisy to tell"
    known = None not in (own.spread, best.spread)
    return Match(point.size_in_words, outcome, peer, best.median / own.median, known)


def _describe(run: list[Match]) -> str:
    """Neighbouring sizes with one outcome."""
    text = f"{run[0].outcome} at {_span(run[0].size, run[-1].size)}"
    if not run[0].peer:
        return text
    speedups = [match.speedup for match in run]
    by = _span(f"{min(speedups):.3g}x", f"{max(speedups):.3g}x")
    return f"{text} ({by} {', '.join(dict.fromkeys(match.peer for match in run))})"


def _span(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"
