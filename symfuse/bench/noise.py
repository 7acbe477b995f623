"""When two times differ by more than their noise."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

# Repeats follow one another within milliseconds, and so agree better than two runs do.
LEAST_NOISE = 0.015
_FEWEST_REPEATS = 3


class Timing(NamedTuple):
    median: float
    spread: float | None
    """The range of the repeats, less their fastest and slowest quarter. None if too few to tell."""

    @classmethod
    def of(cls, repeats: Sequence[float]) -> Self:
        ordered, cut = sorted(repeats), len(repeats) // 4
        spread = ordered[-1 - cut] - ordered[cut] if len(repeats) >= _FEWEST_REPEATS else None
        return cls(statistics.median(ordered), spread)

    @property
    def noise(self) -> float:
        return max(self.spread or 0.0, LEAST_NOISE * abs(self.median))

    def beats(self, other: "Timing") -> bool:
        return other.median - self.median > self.noise + other.noise


Timings = dict[tuple[str, str, str], Timing]
"""By the title of a table, a size in it, and a contender."""
