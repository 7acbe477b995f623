"""The result of a run, and its JSON form. docs/benchmarks.md describes each field."""

from dataclasses import dataclass, field

from symfuse.bench.noise import Timing, Timings
from symfuse.bench.options import OVER_RANKS
from symfuse.bench.stored import Stored
from symfuse.runtime.sizes import format_size


@dataclass(kw_only=True)
class Result:
    """One contender at one size, in the best of its settings."""

    graph_us: float | None
    eager_us: float
    wrong: int | None
    setting: str
    tried: dict[str, float | str] = field(default_factory=dict)
    repeats_us: list[float] | None = None
    host_us: float | None = None
    gemm_us: float | None = None
    peak_bytes: int | None = None

    def __post_init__(self) -> None:
        if min(self.time_us, self.eager_us) <= 0:
            raise ValueError("its times must be positive")

    @property
    def time_us(self) -> float:
        return self.eager_us if self.graph_us is None else self.graph_us

    @property
    def timing(self) -> Timing:
        return Timing(self.time_us, Timing.of(self.repeats_us or [self.time_us]).spread)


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
    variant: str | None = None
    flops: int | None = None
    routed_bytes: int | None = None
    results: dict[str, Result] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """Of its table, in which only the size changes."""
        parts = [self.operation, self.hidden and f"hidden {self.hidden}", self.size and self.dtype]
        parts += [None if self.reduction == "sum" else self.reduction, self.quant, self.variant]
        return ", ".join(str(part) for part in parts if part)

    @property
    def label(self) -> str:
        return str(self.rows) if self.rows else short_size(self.size)

    @property
    def size_in_words(self) -> str:
        return f"{self.rows} row{'s' * (self.rows > 1)}" if self.rows else format_size(self.size)


@dataclass(kw_only=True)
class Report(Stored):
    FORMAT = "symfuse-bench"
    UNIT = "microseconds"

    hardware: str
    world_size: int
    ranks_per_gpu: int
    copy_gb_per_s: float
    gemm_tflop_per_s: float | None = None
    rotated: bool
    replays: int
    timed_on: str | None = None
    blocking: int | None = None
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

    def by_table(self) -> dict[str, list[Point]]:
        groups: dict[str, list[Point]] = {}
        for point in self.points:
            groups.setdefault(point.title, []).append(point)
        return groups

    @property
    def method(self) -> str:
        how = f"median of {self.replays} graph replays" if self.replays else "eager calls"
        how += f", each awaited (-z {self.blocking})" if self.blocking else ""
        cache = "inputs rotated past the L2" if self.rotated else "inputs may sit in cache"
        return f"{self.timed_on or OVER_RANKS[-1]}: {how}, {cache}"

    def conditions(self) -> dict[str, str]:
        """What the times depend on, beside the cases."""
        versions = {f"version of {name}": version for name, version in self.software.items()}
        variables = {f"variable {name}": value for name, value in self.environment.items()}
        usual = {"hardware": self.hardware, "timing": self.method, "notes": " ".join(self.notes)}
        return usual | versions | variables

    def timings(self) -> Timings:
        # Sizes are exact here, because labels are rounded, and two may be the same.
        return {
            (title, point.size_in_words if point.rows else str(point.size), name): result.timing
            for title, points in self.by_table().items()
            for name in contenders(points)
            for point in points
            if (result := point.results.get(name)) and not result.wrong
        }


def is_ours(contender: str) -> bool:
    return contender.startswith("symfuse/")


def is_reference(contender: str) -> bool:
    """It is no rival: it does only part of the work, or is symfuse without a fusion."""
    return contender in ("bare-gemm", "unfused") or contender.endswith("/bare")


def contenders(points: list[Point]) -> list[str]:
    """Those with a result, in the order they ran."""
    return list(dict.fromkeys(name for point in points for name in point.results))


def short_size(size: int) -> str:
    for suffix, unit in (("G", 2**30), ("M", 2**20), ("K", 2**10)):
        if size >= unit:
            return f"{size / unit:.4g}{suffix}"
    return str(size)
