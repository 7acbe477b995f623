"""Reports as a picture: a row of panels for each table, a column for each report."""

import textwrap
from pathlib import Path
from typing import Any

from symfuse.bench.report import Point, Report, contenders, is_ours
from symfuse.runtime.sizes import ceil_div


def problem(path: str) -> str | None:
    """Why `draw` could not write this file."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        return "--plot needs matplotlib: pip install matplotlib"
    kinds = FigureCanvasBase.get_supported_filetypes()
    if Path(path).suffix[1:].lower() not in kinds:
        return f"--plot {path}: the name must end in one of {', '.join(kinds)}"
    return None


def draw(reports: list[Report], path: str | Path) -> None:
    from matplotlib.figure import Figure

    points = [point for report in reports for point in report.points]
    titles = list(dict.fromkeys(point.title for point in points))
    colours = {name: f"C{index}" for index, name in enumerate(contenders(points))}
    figure = Figure(figsize=(5.5 * len(reports), 4 * len(titles)), layout="constrained")
    grid = figure.add_gridspec(len(titles), len(reports))
    for column, report in enumerate(reports):
        for title, group in report.by_table().items():
            axes = figure.add_subplot(grid[titles.index(title), column])
            heading = f"{textwrap.fill(title, 56)}\n{report.where}"
            axes.set_title(heading, fontsize="medium")
            _panel(axes, group, colours)
    figure.savefig(path, dpi=120)


def _panel(axes: Any, points: list[Point], colours: dict[str, str]) -> None:
    def place(point: Point) -> int:
        return point.rows or point.size or 1  # a barrier has no size

    for name in contenders(points):
        right = [
            point for point in points if name in point.results and not point.results[name].wrong
        ]
        times = [point.results[name].time_us for point in right]
        style = "o-" if is_ours(name) else ".--"
        axes.loglog(list(map(place, right)), times, style, color=colours[name], label=name)
    # The floor of a small message is far below any launch, and would flatten the rest.
    axes.set_ylim(axes.get_ylim())
    floors = [point.floor_us for point in points]
    axes.plot(
        list(map(place, points)),
        floors,
        ":",
        color="grey",
        label="floor" if points[0].flops else "memory floor",
    )
    ticks = points[:: ceil_div(len(points), 10)]
    axes.set_xticks(list(map(place, ticks)), [point.label for point in ticks])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="rows" if points[0].rows else "bytes", ylabel="microseconds a call")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
