"""The result of an engine benchmark, and its JSON form. docs/benchmarks.md has each field."""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from symfuse.bench.engine.lineup import LIMIT, NCCL, OURS
from symfuse.bench.noise import Timing, Timings
from symfuse.bench.stored import Stored


class Spread(NamedTuple):
    """The quartiles of a contender's rounds."""

    low: float
    median: float
    high: float


@dataclass(kw_only=True)
class Step:
    """One kind of step of one model."""

    model: str
    layers: int
    phase: str
    tokens: int
    times_ms: dict[str, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(self.times_ms.values()):
            raise ValueError("a contender has no times")

    @property
    def label(self) -> str:
        return f"{self.phase} {self.tokens}"

    def spread(self, contender: str) -> Spread:
        times = self.times_ms[contender]
        return Spread(*statistics.quantiles(times * (1 + (len(times) == 1)), method="inclusive"))

    def is_faster(self, contender: str, other: str) -> bool:
        """Beyond the noise, of which fewer than three rounds tell nothing."""
        rounds = min(len(self.times_ms[contender]), len(self.times_ms[other]))
        return rounds >= 3 and self.spread(contender).high < self.spread(other).low

    def best_peer(self) -> str | None:
        peers = self.times_ms.keys() - {OURS, LIMIT}
        return min(sorted(peers), key=lambda peer: self.spread(peer).median, default=None)

    def share_removed(self) -> float | None:
        """Of the time between NCCL and the limit, if that is beyond the noise."""
        if not ({OURS, NCCL, LIMIT} <= self.times_ms.keys() and self.is_faster(LIMIT, NCCL)):
            return None
        ours, nccl, limit = (self.spread(name).median for name in (OURS, NCCL, LIMIT))
        return (nccl - ours) / (nccl - limit)


@dataclass(kw_only=True)
class EngineReport(Stored):
    FORMAT = "symfuse-engine-bench"
    UNIT = "milliseconds"

    engine: str
    hardware: str
    world_size: int
    ranks_per_gpu: int
    software: dict[str, str]
    complete: bool = False
    steps: list[Step] = field(default_factory=list)

    @property
    def where(self) -> str:
        return f"{self.engine}, {self.world_size} ranks on {self.hardware}"

    def by_model(self) -> dict[str, list[Step]]:
        models: dict[str, list[Step]] = {}
        for step in self.steps:
            if step.times_ms:
                models.setdefault(f"{step.model}, {step.layers} layers", []).append(step)
        return models

    def conditions(self) -> dict[str, str]:
        """What the times depend on, beside the steps."""
        versions = {f"version of {name}": version for name, version in self.software.items()}
        return {"engine": self.engine, "hardware": self.hardware} | versions

    def timings(self) -> Timings:
        return {
            (model, step.label, name): Timing.of(times)
            for model, steps in self.by_model().items()
            for step in steps
            for name, times in step.times_ms.items()
        }
