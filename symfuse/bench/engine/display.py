"""An engine report as a table and as a picture."""

from pathlib import Path

from symfuse.bench.engine.lineup import CONTENDERS, NCCL, OURS
from symfuse.bench.engine.report import EngineReport, Step
from symfuse.bench.table import align, comments


def render(report: EngineReport) -> str:
    preamble = [
        f"symfuse bench engine: {report.where}",
        "Ranks share a GPU: no byte crosses a link, so separate GPUs will differ."
        * (report.ranks_per_gpu > 1),
        ", ".join(f"{name} {version}" for name, version in report.software.items()),
        "Milliseconds a step: the median of the rounds, and half the range of their middle half.",
        "own is the engine's own all-reduce, and limit the engine with no communication.",
        "removed is symfuse's share of the gap from nccl to limit, if that is beyond the noise.",
        "This run did not finish." * (not report.complete),
    ]
    lines = comments([*filter(None, preamble)])
    for model, steps in report.by_model().items():
        names = _contenders(steps)
        rows = [["step", *names, "removed", "against the best peer"]]
        for step in steps:
            share = step.share_removed()
            times = [_time(step, name) for name in names]
            rows.append(
                [step.label, *times, "-" if share is None else f"{share:.0%}", _verdict(step)]
            )
        head, *body = align(rows, text_columns=1)
        lines += ["", *comments([model, head]), *(f"  {line}" for line in body)]
    return "\n".join(lines)


def _contenders(steps: list[Step]) -> list[str]:
    return [name for name in CONTENDERS if any(name in step.times_ms for step in steps)]


def _time(step: Step, contender: str) -> str:
    if contender not in step.times_ms:
        return "-"
    low, median, high = step.spread(contender)
    return f"{median:.3f} +-{(high - low) / 2:.3f}"


def _verdict(step: Step) -> str:
    if (peer := step.best_peer()) is None or OURS not in step.times_ms:
        return "-"
    change = abs(step.spread(OURS).median / step.spread(peer).median - 1)
    if step.is_faster(OURS, peer):
        return f"{change:.1%} less than {peer}"
    return f"{change:.1%} MORE than {peer}" if step.is_faster(peer, OURS) else f"level with {peer}"


def draw(reports: list[EngineReport], path: str | Path) -> None:
    """A panel for each model of each report, with times relative to NCCL's."""
    from matplotlib.figure import Figure

    panels = [report.by_model() for report in reports]
    height = max(1, *map(len, panels))
    figure = Figure(figsize=(6.5 * len(reports), 3.6 * height), layout="constrained")
    grid = figure.add_gridspec(height, len(reports))
    for column, (report, models) in enumerate(zip(reports, panels, strict=True)):
        for row, (model, steps) in enumerate(models.items()):
            axes, names = figure.add_subplot(grid[row, column]), _contenders(steps)
            base, width = NCCL if NCCL in names else names[0], 0.8 / len(names)
            steps = [step for step in steps if {*names} <= step.times_ms.keys()]
            for index, name in enumerate(names):
                spreads = [[t / s.spread(base).median for t in s.spread(name)] for s in steps]
                axes.bar(
                    [place - 0.4 + (index + 0.5) * width for place in range(len(steps))],
                    [median for _, median, _ in spreads],
                    width,
                    yerr=[[abs(spread[end] - spread[1]) for spread in spreads] for end in (0, 2)],
                    color=f"C{CONTENDERS.index(name)}",
                    label=name,
                )
            labels = [f"{step.label}\n{step.spread(base).median:.2f} ms" for step in steps]
            axes.set_xticks(range(len(steps)), labels)
            axes.set_title(f"{model}\n{report.where}", fontsize="medium", parse_math=False)
            axes.set_ylabel(f"time a step, over {base}'s")
            axes.legend(fontsize="small", ncols=len(names), loc="lower center")
    figure.savefig(path, dpi=120)
