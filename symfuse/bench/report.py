"""The result of a run, and its JSON form. docs/benchmarks.md describes each field."""

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypeVar

FORMAT = "symfuse-bench"
VERSION = 1

_T = TypeVar("_T")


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
class Report:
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

    def save(self, path: str | Path) -> None:
        """Replace the file in one step, so that a killed run leaves a whole one."""
        text = json.dumps(
            {"format": FORMAT, "version": VERSION} | vars(self), default=vars, indent=1
        )
        target = Path(path)
        if target.is_symlink() or (target.exists() and not target.is_file()):  # as /dev/stdout
            target.write_text(text + "\n")
            return
        partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
        partial.write_text(text + "\n")
        partial.replace(target)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            data = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError(f"{path} is not a report of `symfuse bench`")
        if data.get("version") != VERSION:
            raise ValueError(
                f"{path} has format version {data.get('version')!r}, "
                f"and this symfuse reads version {VERSION}"
            )
        try:
            return _build(cls, data | {"points": [_point(point) for point in data["points"]]})
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from None


def is_ours(contender: str) -> bool:
    return contender.startswith("symfuse/")


def contenders(points: list[Point]) -> list[str]:
    """Those with a result, in the order they ran."""
    return list(dict.fromkeys(name for point in points for name in point.results))


def _point(data: dict[str, Any]) -> Point:
    results = {name: _build(Result, result) for name, result in data["results"].items()}
    return _build(Point, data | {"results": results})


def _build(kind: type[_T], data: dict[str, Any]) -> _T:
    """Unknown fields are ignored: adding one needs no new version."""
    return kind(**{field.name: data[field.name] for field in fields(kind)})  # type: ignore[arg-type]
