"""The result of a run, and its JSON form. docs/benchmarks.md describes each field."""

from dataclasses import dataclass, field
from typing import Any, Self

from symfuse.bench.stored import Stored, build


@dataclass(kw_only=True)
class Result:
    """One contender at one size, in the best of its settings."""

    graph_us: float | None
    eager_us: float
    wrong: int | None
    setting: str
    tried: dict[str, float | str] = field(default_factory=dict)

    @property
    def time_us(self) -> float:
        return self.eager_us if self.graph_us is None else self.graph_us


@dataclass(kw_only=True)
class Point:
    """One operation at one size."""

    operation: str
    size: int
    count: int
    dtype: str
    reduction: str | None
    rows: int | None
    hidden: int | None
    quant: str | None
    memory_bytes: int
    link_bytes: int
    floor_us: float
    calls: int
    copies: int
    results: dict[str, Result] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class Report(Stored):
    FORMAT = "symfuse-bench"

    hardware: str
    world_size: int
    ranks_per_gpu: int
    copy_gb_per_s: float
    rotated: bool
    replays: int
    software: dict[str, str]
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    complete: bool = False
    points: list[Point] = field(default_factory=list)

    @property
    def where(self) -> str:
        return f"{self.world_size} rank{'s' * (self.world_size > 1)} on {self.hardware}"

    def by_operation(self) -> dict[str, list[Point]]:
        groups: dict[str, list[Point]] = {}
        for point in self.points:
            groups.setdefault(point.operation, []).append(point)
        return groups

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return build(cls, data | {"points": [_point(point) for point in data["points"]]})


def is_ours(contender: str) -> bool:
    return contender.startswith("symfuse/")


def contenders(points: list[Point]) -> list[str]:
    """Those with a result, in the order they ran."""
    return list(dict.fromkeys(name for point in points for name in point.results))


def _point(data: dict[str, Any]) -> Point:
    results = {name: build(Result, result) for name, result in data["results"].items()}
    return build(Point, data | {"results": results})
