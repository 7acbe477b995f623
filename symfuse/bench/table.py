"""A report as text. As in nccl-tests, every line but a measurement starts with #."""

from collections.abc import Callable, Sequence

from symfuse.bench.options import COLLECTIVES
from symfuse.bench.report import (
    Point,
    Report,
    Result,
    contenders,
    is_ours,
    is_reference,
    short_size,
)
from symfuse.bench.verdict import verdict


def render(report: Report) -> str:
    lines = comments(_preamble(report))
    for title, points in report.by_table().items():
        lines += ["", *comments([title])]
        lines += _measurements(points, points[0].operation in COLLECTIVES)
        lines += comments(
            [*_comparison(points), *_host_times(points), *_memory(points), *_skips(points)]
        )
    return "\n".join([*lines, "", *comments([*verdict(report), *_warnings(report)])])


def _warnings(report: Report) -> list[str]:
    """What limits the verdict."""
    lines = [] if report.complete else ["This run did not finish."]
    if report.ranks_per_gpu > 1:
        lines.append("Ranks share a GPU: no byte crosses a link, so separate GPUs will differ.")
    elif report.ranks_per_gpu == 0:
        lines.append(
            "On the CPU symfuse runs in Triton's interpreter, which is not built for speed."
        )
    return lines


def _preamble(report: Report) -> list[str]:
    lines = [
        f"symfuse bench: {report.where}",
        *_warnings(report),
        ", ".join(f"{name} {version}" for name, version in report.software.items()),
        " ".join(f"{name}={value}" for name, value in report.environment.items()),
        f"Time a call on {report.method}.",
        f"Floor: the least memory traffic, at a copy's measured {report.copy_gb_per_s:.0f} GB/s.",
    ]
    if rate := report.gemm_tflop_per_s:
        lines.append(
            f"Or if that is more, the FLOPs at a GEMM's measured {rate:.3g} TFLOP/s, "
            "and twice that rate in 8 bits."
        )
    return list(filter(None, [*lines, *report.notes]))


def _measurements(points: list[Point], plain: bool) -> list[str]:
    names = ["size", "count", "type", "redop"] if plain else ["size", "rows"]
    units = ["(B)", "(elements)", "", ""] if plain else ["(B)", ""]
    rows = [
        [*names, "time", "algbw", "busbw", "#wrong", "eager", "contender", "setting"],
        [*units, "(us)", "(GB/s)", "(GB/s)", "", "(us)", "", ""],
    ]
    for name in contenders(points):
        for point in points:
            if result := point.results.get(name):
                what = [point.count, point.dtype, point.reduction or "none"]
                first = [point.size, *(what if plain else [point.rows or "-"])]
                rows.append([*map(str, first), *_figures(point, result), name, result.setting])
    lines = align(rows, text_columns=2)
    return comments(lines[:2]) + [f"  {line}" for line in lines[2:]]


def _figures(point: Point, result: Result) -> list[str]:
    return [
        f"{result.time_us:.2f}",
        f"{point.size / result.time_us / 1e3:.2f}",
        f"{point.link_bytes / result.time_us / 1e3:.2f}",
        "N/A" if result.wrong is None else str(result.wrong),
        f"{result.eager_us:.2f}",
    ]


def _comparison(points: list[Point]) -> list[str]:
    names = contenders(points)
    peers = [name for name in names if not is_ours(name)]
    lines = []
    for ours in filter(is_ours, names):
        rows = [["rows" if points[0].rows else "size", "link bytes", "floor", ours, *peers]]
        for point in points:
            if result := point.results.get(ours):
                cells = [point.label, short_size(point.link_bytes), f"{point.floor_us:.2f}"]
                times = [_time(point.results.get(peer), result) for peer in peers]
                rows.append([*cells, _time(result), *times])
        lines += ["", *align(rows)]
    caption = "Times in us. In brackets, how many times faster symfuse is."
    return [*lines, caption] if lines and peers else lines


def _time(result: Result | None, ours: Result | None = None) -> str:
    if result is None:
        return "-"
    if result.wrong:
        return "wrong"
    speedup = f" ({result.time_us / ours.time_us:.2f}x)" if ours and not ours.wrong else ""
    return f"{result.time_us:.2f}{speedup}"


def _memory(points: list[Point]) -> list[str]:
    peaks = [{name: r.peak_bytes for name, r in point.results.items()} for point in points]
    names = [name for name in contenders(points) if any(peak.get(name) for peak in peaks)]
    if not (names := [name for name in names if not is_reference(name)]):
        return []
    if not points[0].routed_bytes:
        return _beside(points, "Peak memory in MiB.", lambda it: (it.peak_bytes or 0) / 2**20)
    rows = [["rows", "routed rows", *names]]
    for point, peak in zip(points, peaks, strict=True):
        if routed := point.routed_bytes:
            sizes = map(peak.get, names)
            cells = [
                f"{size / 2**20:.1f} ({size / routed:.2f}x)" if size else "-" for size in sizes
            ]
            rows.append([point.label, f"{routed / 2**20:.1f}", *cells])
    return ["", *align(rows), "Peak memory in MiB. In brackets, over the routed rows, in and out."]


def _host_times(points: list[Point]) -> list[str]:
    if points[0].operation != "dispatch-combine":
        return []
    caption = "The host's time in an eager call, in us, without the wait for the device."
    return _beside(points, caption, lambda result: result.host_us)


def _beside(
    points: list[Point], caption: str, figure: Callable[[Result], float | None]
) -> list[str]:
    """One more figure of each contender, if any has it."""
    names = contenders(points)
    figures = [{name: figure(result) for name, result in it.results.items()} for it in points]
    if not any(any(row.values()) for row in figures):
        return []
    rows = [
        [point.label, *(f"{row[name]:.1f}" if row.get(name) else "-" for name in names)]
        for point, row in zip(points, figures, strict=True)
    ]
    return ["", *align([["rows", *names], *rows]), caption]


def _skips(points: list[Point]) -> list[str]:
    """One line for each reason why a contender, or one of its settings, was left out."""
    sizes: dict[tuple[str, str], list[str]] = {}
    for point in points:
        left_out = list(point.skipped.items()) + [
            (f"{name} ({setting})", outcome)
            for name, result in point.results.items()
            for setting, outcome in result.tried.items()
            if isinstance(outcome, str)
        ]
        for key in left_out:
            sizes.setdefault(key, []).append(point.label)
    names: dict[str, list[str]] = {}
    for (name, reason), labels in sizes.items():
        where = "" if len(labels) == len(points) else f" at {', '.join(labels)}"
        names.setdefault(f"{where}: {reason}", []).append(name)
    return [f"No {', '.join(group)}{why}" for why, group in names.items()]


def align(rows: Sequence[Sequence[str]], text_columns: int = 0) -> list[str]:
    """Pad to columns: numbers to the right, and the last `text_columns` to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = ">" * (len(widths) - text_columns) + "<" * text_columns
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return [layout.format(*row).rstrip() for row in rows]


def comments(lines: Sequence[str]) -> list[str]:
    return [f"# {part}".rstrip() for line in lines for part in line.split("\n")]
