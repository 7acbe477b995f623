"""The arguments of `symfuse bench` and `symfuse tune`."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from symfuse.bench import plot, table
from symfuse.bench.formats import FORMATS
from symfuse.bench.options import (
    COLLECTIVES,
    DECODE_STEP,
    FLAWS,
    MATMULS,
    OPERATIONS,
    PEERS,
    SOAK,
    TUNABLE,
    Options,
)
from symfuse.bench.report import Report
from symfuse.fused.matmul.choice import MATMUL_ALGORITHMS
from symfuse.fused.moe.routing import MAX_EXPERTS, MAX_TOP_K
from symfuse.fused.moe.weights import WEIGHT_FORMATS
from symfuse.launchers.discovery import launched
from symfuse.launchers.run import run
from symfuse.runtime.sizes import parse_size
from symfuse.runtime.tuning import ALGORITHMS

PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3": {"hidden": 7168, "quant": "fp8_per_group", "rows": [1, 8, 128, 1024, 8192]},
    "llama-70b": {"hidden": 8192, "quant": "fp8_per_token", "rows": [1, 8, 128, 1024, 8192]},
}

_FLOATS = ("bfloat16", "float16", "float32")
_DTYPES = (*_FLOATS, "float64", "int8", "uint8", "int32", "int64")
_NCCL_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_MAX_HIDDEN = 32768
_NAMES = ", ".join([*OPERATIONS, DECODE_STEP, SOAK])
_SOAK_ONLY = {"total_calls", "seed", "flaw"}


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operations", nargs="*", type=_operation, metavar="OP", help=_NAMES)
    _add_common_arguments(parser)

    add = parser.add_argument_group("experts and matrix products").add_argument
    add("--experts", type=_at_least(1), metavar="E", help="routed, over all ranks (default: 256)")
    add("--top-k", type=_at_least(1), metavar="K", help="experts a token (default: 8)")
    add("--shared-experts", type=_at_least(1), metavar="E", help="default: 1")
    add(
        "--intermediate",
        type=_at_least(1),
        metavar="I",
        help="an expert's channels (default: 2048), or a product's (3.5 x hidden)",
    )
    add("--weights", choices=WEIGHT_FORMATS, metavar="FORMAT", help=", ".join(WEIGHT_FORMATS))

    add = parser.add_argument_group("contenders").add_argument
    algorithms = (*ALGORITHMS, *MATMUL_ALGORITHMS, "all")
    add("--algorithm", choices=algorithms, help="force one, or time each of them too")
    add("--backend", action="store_true", help="call symfuse through torch.distributed")
    add("--peers", type=_peers, metavar="A,B", help=f"none, or some of {', '.join(PEERS)}")

    add = parser.add_argument_group("method, with nccl-tests' flags").add_argument
    add("-n", "--iters", dest="calls", type=_at_least(1), help="calls a replay (default: by size)")
    add("-w", "--warmup_iters", dest="warmup", type=_at_least(0), help="warm-up calls (default: 1)")
    add("-G", "--cudagraph", dest="replays", type=_at_least(0), help="timed replays (default: 5)")
    add("-c", "--check", type=lambda text: _at_least(0)(text) > 0, help="0 skips the check")
    add("-o", "--op", dest="reduction", choices=("sum", "avg", "min", "max"), help="default: sum")
    add("--no-rotate", dest="rotate", action="store_false", help="let inputs stay in the L2")

    add = parser.add_argument_group("soak").add_argument
    add("--calls", dest="total_calls", type=_at_least(1), metavar="N", help="default: ten million")
    add("--seed", type=_at_least(0), help="of the calls, data and delays (default: 0)")
    add("--break", dest="flaw", choices=FLAWS, help="mix in a broken all-reduce, to see it caught")

    add = parser.add_argument_group("output").add_argument
    add("--plot", type=_writable, metavar="FILE", help="draw the times, such as to times.png")
    add("--load", nargs="+", metavar="JSON", help="print and plot saved reports; measure nothing")


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operations",
        nargs="*",
        type=_operation,
        metavar="OP",
        help=f"default: {', '.join(TUNABLE)}",
    )
    _add_common_arguments(parser)


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=_at_least(1), metavar="N", help="start N ranks (default: the launcher's)")
    add("--mps", action="store_true", help="let those ranks share a GPU at full speed")
    add("--device", choices=("cpu", "cuda"), help="default: the GPUs if there are any")
    add("--timeout", type=_seconds, metavar="SECONDS", help="limit on any one step (default: 120)")
    add("--json", type=_writable, metavar="FILE", help="save the report, as it grows")

    add = parser.add_argument_group("sizes and types").add_argument
    add("-b", "--minbytes", dest="min_bytes", type=_size, metavar="SIZE", help="default: 1K")
    add("-e", "--maxbytes", dest="max_bytes", type=_size, metavar="SIZE", help="default: 256M")
    add("-f", "--stepfactor", dest="factor", type=_at_least(2), help="default: 4; 2 for tune")
    add("-d", "--datatype", dest="dtype", type=_dtype, help="default: bfloat16")
    add("--rows", type=_rows, metavar="A,B", help="row counts, such as 1,8,128")
    add("--hidden", type=_at_least(1), help="elements a row (default: 7168)")
    add("--quant", choices=(*FORMATS, "none"), metavar="FORMAT", help=", ".join([*FORMATS, "none"]))
    add("--preset", type=str.lower, choices=PRESETS, help="a model's rows, hidden size and format")


def bench(args: argparse.Namespace) -> int:
    if args.plot and (problem := plot.problem(args.plot)):
        _refuse(problem)
    if bool(args.load) == bool(args.operations):
        _refuse(f"name operations ({_NAMES}), or else reports after --load")
    return _show(args.load, args.plot) if args.load else _start(_options(args), args)


def tune(args: argparse.Namespace) -> int:
    for operation in args.operations:
        if operation not in TUNABLE:
            _refuse(f"{operation} has no algorithms to choose from")
    defaults = {"operations": list(TUNABLE), "factor": 2}
    return _start(_options(args, **defaults, tuning=True, peers=[]), args)


def _options(args: argparse.Namespace, **defaults: Any) -> Options:
    given = {
        field.name: value
        for field in dataclasses.fields(Options)
        if (value := getattr(args, field.name, None)) is not None
    }
    given["operations"] = list(dict.fromkeys(args.operations)) or defaults["operations"]
    options = Options(**defaults | PRESETS.get(args.preset, {}) | given)

    _check_soak(options)
    if options.min_bytes and options.max_bytes and options.min_bytes > options.max_bytes:
        _refuse(f"-b is {options.min_bytes} bytes, which is above -e, {options.max_bytes}")
    if (inner := options.intermediate or 0) > _MAX_HIDDEN:
        _refuse(f"--intermediate is at most {_MAX_HIDDEN}, not {inner}")
    if options.top_k > MAX_TOP_K or (options.experts or 0) > MAX_EXPERTS:
        _refuse(f"--top-k is at most {MAX_TOP_K}, and --experts at most {MAX_EXPERTS}")
    if options.algorithm and (options.backend or DECODE_STEP in options.operations):
        _refuse("the backend chooses its own algorithms: leave out --algorithm")
    for operation in ("moe", *MATMULS):
        if options.weights and operation in options.operations:
            _refuse(f"{operation} is compared with plain weights: --weights is for shared-expert")
    if options.weights == "mxfp4" and (options.hidden % 2 or inner % 2):
        _refuse("mxfp4 weights need even hidden and intermediate sizes")
    for operation in options.operations:
        if operation in COLLECTIVES or operation == "barrier":
            continue
        if options.dtype not in _FLOATS:
            _refuse(f"{operation} takes {', '.join(_FLOATS)}, not {options.dtype}")
        if options.hidden > _MAX_HIDDEN:
            _refuse(f"{operation} takes a hidden size up to {_MAX_HIDDEN}, not {options.hidden}")
        if options.quant == "none" and "quant" in operation:
            _refuse(f"{operation} needs a format: --quant none is for the norms")
        if options.quant in ("mxfp4", "nvfp4") and options.hidden % 2:
            _refuse(f"{options.quant} needs an even hidden size, not {options.hidden}")
    return options


def _check_soak(options: Options) -> None:
    usual = dataclasses.asdict(Options(operations=[SOAK]))
    changed = {name for name, value in dataclasses.asdict(options).items() if value != usual[name]}
    if SOAK not in options.operations:
        if changed & _SOAK_ONLY:
            _refuse("--calls, --seed and --break are for soak")
    elif changed - _SOAK_ONLY - {"device", "timeout"}:
        _refuse(
            "soak runs alone, and takes only --calls, --seed, --break, --ranks, --mps, --device "
            "and --timeout"
        )
    if options.seed >= 1 << 64:
        _refuse(f"--seed must be below 2**64, not {options.seed}")


def _start(options: Options, args: argparse.Namespace) -> int:
    if args.ranks is None:
        if args.mps:
            _refuse("--mps needs --ranks")
        from symfuse.bench.rank import main  # only a rank needs the kernels and the peers

        return main(options)
    if launched():
        _refuse("--ranks starts a launcher, but this process already runs under one")
    argv = ["-m", "symfuse.bench.rank", json.dumps(dataclasses.asdict(options))]
    return run(argv, args.ranks, mps=args.mps)


def _show(paths: list[str], plot_path: str | None) -> int:
    try:
        reports = [Report.load(path) for path in paths]
    except (ValueError, OSError) as error:
        _refuse(str(error))
    print("\n\n".join(map(table.render, reports)))
    if plot_path:
        plot.draw(reports, plot_path)
    return 0


def _refuse(message: str) -> NoReturn:
    raise argparse.ArgumentError(None, message)


def _operation(text: str) -> str:
    for name, function in (OPERATIONS | {DECODE_STEP: "decode_step", SOAK: SOAK}).items():
        if text.replace("-", "_") in (name.replace("-", "_"), function):
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {_NAMES}")


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    for name in names:
        if name not in PEERS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PEERS)}")
    return names


def _dtype(text: str) -> str:
    if (name := _NCCL_DTYPES.get(text, text)) in _DTYPES:
        return name
    known = ", ".join([*_DTYPES, *_NCCL_DTYPES])
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {known}")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and int(text) >= least):
            raise argparse.ArgumentTypeError(f"must be an integer from {least}, not {text!r}")
        return int(text)

    return parse


def _rows(text: str) -> list[int]:
    return list(map(_at_least(1), text.split(",")))


def _size(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (size := parse_size(text)) > 0:
            return size
    raise argparse.ArgumentTypeError(f"must be a size such as 8K or 1g, not {text!r}")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")


def _writable(text: str) -> str:
    """Found now, a bad path costs no measurements."""
    path = Path(text)
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return text
