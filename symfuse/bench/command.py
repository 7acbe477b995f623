"""`symfuse bench` and `symfuse tune`: from their flags to checked options, and to a run."""

import argparse
import dataclasses
import json
import sys
from typing import Any

import torch

from symfuse.bench import changes, nccl_tests, plot, stored, table
from symfuse.bench.arguments import NAMES, PRESETS, refuse
from symfuse.bench.engine import display
from symfuse.bench.engine.command import bench_engine
from symfuse.bench.engine.report import EngineReport
from symfuse.bench.layers import SHAPES
from symfuse.bench.options import (
    ALL,
    COLLECTIVES,
    DECODE_STEP,
    ENGINE,
    FLOATS,
    MATMUL_SUM,
    MATMULS,
    MOE_LAYER,
    PEERS,
    PLAIN,
    ROW_PARALLEL,
    SOAK,
    SUMS_OF_A_GEMM,
    TRAINING_STEPS,
    TUNABLE,
    WITH_A_LIMIT_OF_SMS,
    Options,
)
from symfuse.bench.plan import sweep
from symfuse.bench.report import Report
from symfuse.fused.moe.routing import MAX_EXPERTS, MAX_TOP_K
from symfuse.fused.rows import MAX_HIDDEN
from symfuse.launchers.discovery import launched
from symfuse.launchers.run import run

_SOAK_ONLY = {"total_calls", "seed", "flaw"}
_QUICK = ["all-reduce", "all-reduce-norm"]
_MOST_SIZES = 1024


def bench(args: argparse.Namespace) -> int:
    if args.plot and (problem := plot.problem(args.plot)):
        refuse(problem)
    if bool(args.load) == bool(args.operations or args.quick):
        refuse(f"name operations ({NAMES}), or try --quick, or else name reports after --load")
    if args.load:
        return _show(args.load, args.plot)
    if ENGINE in args.operations:
        return bench_engine(args)
    if (
        args.engine
        or args.models
        or args.prefill
        or args.rounds
        or {*(args.peers or ())} - {*PEERS}
    ):
        refuse("--engine, --model, --prefill, --rounds and the peers own and limit are for engine")
    remarks = nccl_tests.check(args)
    defaults = nccl_tests.defaults(args) | _layers(args) | {"operations": _QUICK}
    if args.blocking:
        if args.replays:
            refuse("-z waits for each call, which a graph cannot: leave out -z or -G")
        defaults["replays"] = 0
    options = _options(args, **defaults | _training(args))
    _check_circumstances(options)
    for remark in remarks:
        print(f"symfuse: {remark}", file=sys.stderr)
    return _start(options, args)


def tune(args: argparse.Namespace) -> int:
    for operation in args.operations:
        if operation not in TUNABLE:
            refuse(f"{operation} has no algorithms to choose from")
    if args.dtype == ALL:
        refuse("one table serves all types: give -d one of them")
    peers = [] if args.operations == [MATMUL_SUM] else ["nccl"]
    return _start(_options(args, operations=list(PLAIN), factor=2, tuning=True, peers=peers), args)


def _layers(args: argparse.Namespace) -> dict[str, Any]:
    """The named layers, unless the flags describe another."""
    sizes = args.experts, args.top_k, args.intermediate, args.hidden, args.weights, args.preset
    if args.layers and MOE_LAYER not in args.operations:
        refuse(f"--layer is for {MOE_LAYER}")
    if args.layers and any(sizes):
        refuse(
            "--layer has its own sizes and weights: leave it out, or else --experts, --top-k, "
            "--intermediate, --hidden, --weights and --preset"
        )
    return {"layers": [*SHAPES]} if MOE_LAYER in args.operations and not any(sizes) else {}


def _training(args: argparse.Namespace) -> dict[str, Any]:
    """A model that is small enough for many ranks on one GPU, in eager steps."""
    if not (steps := [name for name in args.operations if name in TRAINING_STEPS]):
        return {}
    if others := [name for name in args.operations if name not in steps]:
        refuse(f"{steps[0]} has its own sizes and settings: time {others[0]} in another run")
    if args.replays or args.algorithm:
        refuse(f"{steps[0]} runs eagerly, as a user calls it: leave out -G and --algorithm")
    on_gpu = args.device != "cpu" and torch.cuda.device_count()
    return {"hidden": 2048 if on_gpu else 128, "replays": 0}


def _options(args: argparse.Namespace, **defaults: Any) -> Options:
    given = {
        field.name: value
        for field in dataclasses.fields(Options)
        if (value := getattr(args, field.name, None)) is not None
    }
    given["operations"] = list(dict.fromkeys(args.operations)) or defaults["operations"]
    options = Options(**defaults | PRESETS.get(args.preset, {}) | given)

    if (args.factor or 0) > 1:  # As in nccl-tests, it overrides a step.
        options = dataclasses.replace(options, step_bytes=None)

    _check_soak(options)
    _check_sweep(options)
    if (inner := options.intermediate or 0) > MAX_HIDDEN:
        refuse(f"--intermediate is at most {MAX_HIDDEN}, not {inner}")
    if options.top_k > MAX_TOP_K or (options.experts or 0) > MAX_EXPERTS:
        refuse(f"--top-k is at most {MAX_TOP_K}, and --experts at most {MAX_EXPERTS}")
    has_a_model = {DECODE_STEP, ROW_PARALLEL} & {*options.operations}
    if options.algorithm and (options.backend or has_a_model):
        refuse("the backend chooses its own algorithms: leave out --algorithm")
    if options.pool and (options.backend or options.training or DECODE_STEP in options.operations):
        refuse("--pool is for symfuse's own functions, not for calls through the backend")
    for operation in ("moe", *MATMULS):
        if options.weights and operation in options.operations:
            refuse(f"{operation} has plain weights: --weights is for shared-expert and {MOE_LAYER}")
    if options.weights == "mxfp4" and (options.hidden % 2 or inner % 2):
        refuse("mxfp4 weights need even hidden and intermediate sizes")
    for operation in options.operations:
        if operation in COLLECTIVES or operation == "barrier":
            continue
        if options.dtype not in (*FLOATS, ALL):
            refuse(f"{operation} takes {', '.join(FLOATS)}, not {options.dtype}")
        if options.hidden > MAX_HIDDEN:
            refuse(f"{operation} takes a hidden size up to {MAX_HIDDEN}, not {options.hidden}")
        if options.quant == "none" and "quant" in operation:
            refuse(f"{operation} needs a format: --quant none is for the norms")
        if options.quant in ("mxfp4", "nvfp4") and options.hidden % 2:
            refuse(f"{options.quant} needs an even hidden size, not {options.hidden}")
    return options


def _check_sweep(options: Options) -> None:
    if options.min_bytes and options.max_bytes and options.min_bytes > options.max_bytes:
        refuse(f"-b is {options.min_bytes} bytes, which is above -e, {options.max_bytes}")
    if options.factor == 1 and not options.step_bytes:
        refuse("-f must be an integer from 2, unless -i gives a step")
    if (count := len(sweep(options, on_gpu=True))) > _MOST_SIZES and not options.quick:
        refuse(f"steps of {options.step_bytes} bytes make {count} sizes: add -f 2, or a larger -i")


def _check_circumstances(options: Options) -> None:
    if options.behind_gemm:
        if {*options.operations} - {*SUMS_OF_A_GEMM}:
            refuse(f"--behind-gemm is for {', '.join(SUMS_OF_A_GEMM)}")
        if options.min_bytes or options.max_bytes or options.dtype not in FLOATS:
            refuse(f"--behind-gemm takes --rows, not -b or -e, and one of {', '.join(FLOATS)}")
    if options.sms:
        if options.backend or {*options.operations} - {*PLAIN, "all-reduce-quant"}:
            refuse("--sms is for the collectives and their fusions with a norm, without --backend")
        if unlimited := {*(options.peers or ())} - {*WITH_A_LIMIT_OF_SMS}:
            refuse(f"--sms cannot limit {min(unlimited)}: leave it out of --peers")
    if options.layout and "dispatch-combine" not in options.operations:
        refuse("--layout is for dispatch-combine")
    if options.backend and MOE_LAYER in options.operations:
        refuse(f"torch.distributed has no {MOE_LAYER}: leave out --backend")


def _check_soak(options: Options) -> None:
    usual = dataclasses.asdict(Options(operations=[SOAK]))
    changed = {name for name, value in dataclasses.asdict(options).items() if value != usual[name]}
    if SOAK not in options.operations:
        if changed & _SOAK_ONLY:
            refuse("--calls, --seed and --break are for soak")
    elif changed - _SOAK_ONLY - {"device", "timeout"}:
        refuse(
            "soak runs alone, and takes only --calls, --seed, --break, --ranks, --mps, --device "
            "and --timeout"
        )
    if options.seed >= 1 << 64:
        refuse(f"--seed must be below 2**64, not {options.seed}")


def _start(options: Options, args: argparse.Namespace) -> int:
    if args.ranks is None:
        if args.mps:
            refuse("--mps needs --ranks")
        from symfuse.bench.rank import main  # only a rank needs the kernels and the peers

        return main(options)
    if launched():
        refuse("--ranks starts a launcher, but this process already runs under one")
    if problem := options.problem(args.ranks):
        refuse(problem)
    argv = ["-m", "symfuse.bench.rank", json.dumps(dataclasses.asdict(options))]
    return run(argv, args.ranks, mps=args.mps)


def _show(paths: list[str], plot_path: str | None) -> int:
    try:
        reports: list[Any] = [stored.load(path, Report, EngineReport) for path in paths]
    except (ValueError, OSError) as error:
        refuse(str(error))
    if len(kinds := {*map(type, reports)}) > 1:
        refuse("reports of engine and of other operations cannot be shown together")
    render, draw = (table.render, plot.draw) if Report in kinds else (display.render, display.draw)
    print("\n\n".join(map(render, reports)))
    for path, report in zip(paths[1:], reports[1:], strict=True):
        print(f"\n{changes.render(reports[0], report, (paths[0], path))}")
    if plot_path:
        draw(reports, plot_path)
    return 0
