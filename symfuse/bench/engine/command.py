"""From the flags of `symfuse bench engine` to a run, and to its table, JSON and plot."""

import argparse
import dataclasses
import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

from symfuse.bench.arguments import add_bench_arguments, refuse
from symfuse.bench.engine import display
from symfuse.bench.engine.lineup import CONTENDERS
from symfuse.bench.engine.models import find_model
from symfuse.bench.engine.run import EngineOptions, run
from symfuse.bench.engine.steps import FEWEST_STEPS
from symfuse.bench.options import ENGINE
from symfuse.launchers.discovery import launched


def bench_engine(args: argparse.Namespace) -> int:
    options = _options(args)
    # The folder of a model is in the key of the engine's compile cache, so it stays the same.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "symfuse", "models")
    try:
        models = [find_model(name, cache) for name in dict.fromkeys(options.models)]
    except ValueError as error:
        refuse(str(error))
    if options.engine == "sglang" and any(model.is_expert_parallel for model in models):
        refuse("expert parallelism is timed with --engine vllm only")
    if importlib.util.find_spec(options.engine) is None:
        refuse(f"{options.engine} is not installed here: pip install {options.engine}")
    logs = Path(tempfile.mkdtemp(prefix="symfuse-engines-"))
    report = run(options, models, logs)
    shutil.rmtree(logs)  # After an error they stay.
    print(display.render(report))
    if options.json:
        report.save(options.json)
    if options.plot:
        display.draw([report], options.plot)
    return 0


def _options(args: argparse.Namespace) -> EngineOptions:
    add_bench_arguments(parser := argparse.ArgumentParser())
    usual = vars(parser.parse_args([ENGINE]))
    given = {name: vars(args)[name] for name in usual if vars(args)[name] != usual[name]}
    if given.keys() - {field.name for field in dataclasses.fields(EngineOptions)}:
        refuse(
            "engine runs alone, and takes only --ranks, --mps, --engine, --model, --rows, "
            "--prefill, --peers, --rounds, -n, --timeout, --json and --plot"
        )
    if (args.ranks or 0) < 2 or launched():
        refuse("engine starts its own ranks: run it without a launcher, with --ranks 2 or more")
    if strangers := {*(args.peers or ())} - {*CONTENDERS[1:]}:
        refuse(f"an engine's peers are {', '.join(CONTENDERS[1:])}, not {min(strangers)}")
    if (options := EngineOptions(**given)).calls < FEWEST_STEPS:
        refuse(f"an engine is timed over many decode steps: give -n {FEWEST_STEPS} or more")
    return options
