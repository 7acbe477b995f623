"""Starting every contender, and timing them in turn."""

import importlib.metadata
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from symfuse.bench.engine.lineup import CONTENDERS, ENGINES, OURS, Load
from symfuse.bench.engine.models import Model
from symfuse.bench.engine.process import Engine, EngineError
from symfuse.bench.engine.report import EngineReport, Step
from symfuse.bench.engine.steps import decode_length, time_step
from symfuse.bench.progress import Progress
from symfuse.runtime.sizes import ceil_div, round_up
from symfuse.runtime.version import __version__

_LARGEST_PAGE = 128


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    ranks: int
    engine: str = "vllm"
    models: list[str] = field(default_factory=lambda: ["deep", "shallow"])
    rows: list[int] = field(default_factory=lambda: [1, 32, 256])
    prefill: int = 4096
    peers: list[str] = field(default_factory=lambda: [*CONTENDERS[1:]])
    rounds: int = 9
    calls: int = 100
    """Decode steps in a round."""
    mps: bool = False
    timeout: float = 900.0
    json: str | None = None
    plot: str | None = None


def run(options: EngineOptions, models: list[Model], logs: Path) -> EngineReport:
    gpus = torch.cuda.device_count()
    versions = {name: importlib.metadata.version(name) for name in (options.engine, "torch")}
    report = EngineReport(
        engine=options.engine,
        hardware=torch.cuda.get_device_name() if gpus else "CPU",
        world_size=options.ranks,
        ranks_per_gpu=gpus and ceil_div(options.ranks, gpus),
        software={"symfuse": __version__, **versions},
    )
    work = [*(("decode", batch) for batch in options.rows), ("prefill", options.prefill)]
    progress = Progress(len(models) * (options.rounds + 1), _say)
    for model in models:
        steps = [
            Step(model=model.name, layers=model.layers, phase=phase, tokens=tokens)
            for phase, tokens in work
        ]
        report.steps += steps
        with _contenders(options, model, logs) as engines:
            for number in range(options.rounds + 1):
                progress.begin(f"{model.name}, {f'round {number}' if number else 'untimed round'}")
                # Each has another place in each round, so that drift falls on all alike.
                order = [*engines][number % len(engines) :] + [*engines][: number % len(engines)]
                for step in steps:
                    times = {name: _time(options, name, engines[name], step) for name in order}
                    for name in engines if number else ():
                        step.times_ms.setdefault(name, []).append(times[name])
                progress.end()
                if options.json:
                    report.save(options.json)
    report.complete = True
    return report


def _time(options: EngineOptions, contender: str, engine: Engine, step: Step) -> float:
    try:
        return time_step(ENGINES[options.engine], engine, step, options.calls)
    except EngineError as error:
        raise EngineError(f"{contender} on {step.model}: {error}") from None


@contextmanager
def _contenders(options: EngineOptions, model: Model, logs: Path) -> Iterator[dict[str, Engine]]:
    decoded = decode_length(options.calls)
    length = max(decoded, options.prefill + 1) + 1
    cached = max(max(options.rows) * round_up(decoded + 1, _LARGEST_PAGE), length)
    load = Load(model, options.ranks, options.rows, length, cached + 2 * _LARGEST_PAGE)
    settings = {"ranks": options.ranks, "timeout": options.timeout, "mps": options.mps}
    _say(f"{model.name}: starting the engines, whose logs are in {logs}")
    with ExitStack() as stack:
        engines = {}
        for name in dict.fromkeys([OURS, *options.peers]):
            launch, log = ENGINES[options.engine].launch(name, load), logs / f"{name}.log"
            engines[name] = stack.enter_context(Engine(*launch, log, **settings))  # type: ignore[arg-type]
        for engine in engines.values():
            engine.wait_until_ready()
        if "serves group" not in engines[OURS].log:
            raise EngineError(
                f"symfuse serves no group of this engine: see {logs / OURS}.log, and check that "
                f"symfuse is installed in the environment of {options.engine}"
            )
        if moe := re.search("symfuse .* MoE layers.*", engines[OURS].log):
            _say(f"{model.name}: {moe[0]}")
        yield engines


def _say(text: str) -> None:
    print(f"# {text}", file=sys.stderr, flush=True)
