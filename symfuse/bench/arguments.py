"""The flags of `symfuse bench` and `symfuse tune`, and how each value is read."""

import argparse
import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from symfuse.api.operations import algorithms_of
from symfuse.api.weights import WEIGHT_FORMATS
from symfuse.bench import nccl_tests
from symfuse.bench.engine.lineup import ENGINES, LIMIT, OWN
from symfuse.bench.formats import FORMATS
from symfuse.bench.layers import SHAPES
from symfuse.bench.options import (
    ALL,
    DECODE_STEP,
    DTYPES,
    ENGINE,
    EVERY_ROOT,
    FLAWS,
    LAYOUTS,
    MATMUL_SUM,
    MOE_LAYER,
    OPERATIONS,
    OVER_RANKS,
    PEERS,
    PLAIN,
    REDUCTIONS,
    ROUTINGS,
    ROW_PARALLEL,
    SOAK,
    TABLES,
    TRAINING_STEPS,
)
from symfuse.runtime.sizes import parse_size

PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3": {"hidden": 7168, "quant": "fp8_per_group", "rows": [1, 8, 128, 1024, 8192]},
    "llama-70b": {"hidden": 8192, "quant": "fp8_per_token", "rows": [1, 8, 128, 1024, 8192]},
}

_NCCL_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_OTHERS = (MOE_LAYER, DECODE_STEP, ROW_PARALLEL, *TRAINING_STEPS, ENGINE, SOAK)
NAMES = ", ".join([*OPERATIONS, *_OTHERS])
_PEERS = (*PEERS, OWN, LIMIT)


def refuse(message: str) -> NoReturn:
    raise argparse.ArgumentError(None, message)


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operations", nargs="*", type=_operation, metavar="OP", help=NAMES)
    parser.add_argument(
        "--quick",
        action="store_true",
        help="three sizes and the main peers; of all-reduce and its fused norm if no OP is named",
    )
    _add_common_arguments(parser)

    add = parser.add_argument_group("experts and GEMMs").add_argument
    add("--experts", type=_at_least(1), metavar="E", help="routed, over all ranks (default: 256)")
    add("--top-k", type=_at_least(1), metavar="K", help="experts a token (default: 8)")
    add("--shared-experts", type=_at_least(1), metavar="E", help="default: 1")
    add(
        "--intermediate",
        type=_at_least(1),
        metavar="I",
        help="an expert's channels (default: 2048), or a GEMM's (3.5 x hidden)",
    )
    add("--weights", choices=WEIGHT_FORMATS, metavar="FORMAT", help=", ".join(WEIGHT_FORMATS))
    add(
        "--layer",
        dest="layers",
        type=_some_of(*SHAPES),
        metavar="A,B",
        help=f"for {MOE_LAYER}: some of {', '.join(SHAPES)} (default: all)",
    )
    add("--routing", choices=(*ROUTINGS, ALL), help=f"default: uniform, or all for {MOE_LAYER}")
    add("--layout", choices=(*LAYOUTS, ALL), help="for dispatch-combine (default: padded)")

    add = parser.add_argument_group("as in a model").add_argument
    add("--behind-gemm", action="store_true", help="the time added to the GEMM that writes x")
    add("--sms", type=_counts, metavar="A,B", help="limit symfuse and NCCL to so many SMs a rank")

    add = parser.add_argument_group("contenders").add_argument
    algorithms = (*algorithms_of(*TABLES.values()), "all")
    add("--algorithm", choices=algorithms, help="force one, or time each of them too")
    add("--backend", action="store_true", help="call symfuse through torch.distributed")
    add("--pool", action="store_true", help="time symfuse on tensors from ctx.pool() too")
    add("--peers", type=_peers, metavar="A,B", help=f"none, or some of {', '.join(_PEERS)}")

    add = parser.add_argument_group("method, with nccl-tests' flags").add_argument
    add("-n", "--iters", dest="calls", type=_at_least(1), help="calls a replay (default: by size)")
    add("-w", "--warmup_iters", dest="warmup", type=_at_least(0), help="warm-up calls (default: 1)")
    add("-G", "--cudagraph", dest="replays", type=_at_least(0), help="timed replays (default: 5)")
    add("-c", "--check", type=lambda text: _at_least(0)(text) > 0, help="0 skips the check")
    add("-o", "--op", dest="reduction", choices=(*REDUCTIONS, ALL), help="default: sum")
    add("-r", "--root", type=_root, help="a broadcast's source, or all (default: 0)")
    add("-i", "--stepbytes", dest="step_bytes", type=_size, metavar="SIZE", help="in place of -f")
    add("-N", "--run_cycles", dest="cycles", type=_at_least(1), help="times as many repeats")
    add("-z", "--blocking", type=int, choices=range(4), help="await each call; with 2, no barrier")
    add(
        "-a",
        "--average",
        dest="over_ranks",
        type=int,
        choices=range(4),
        help=f"the time of {', '.join(OVER_RANKS)} (default)",
    )
    add("-T", dest="timeout", type=_seconds, help=argparse.SUPPRESS)
    add("-J", "--output_file", dest="json", type=_writable, help=argparse.SUPPRESS)
    nccl_tests.add_arguments(parser)
    add("--no-rotate", dest="rotate", action="store_false", help="let inputs stay in the L2")

    add = parser.add_argument_group("engine").add_argument
    add("--engine", choices=ENGINES, help="default: vllm")
    add(
        "--model",
        dest="models",
        action="append",
        metavar="MODEL",
        help="deep, shallow, or a folder with a config.json; may be repeated (default: both)",
    )
    add("--prefill", type=_at_least(1), metavar="TOKENS", help="default: 4096")
    add("--rounds", type=_at_least(1), metavar="N", help="turns of each contender (default: 9)")

    add = parser.add_argument_group("soak").add_argument
    add("--calls", dest="total_calls", type=_at_least(1), metavar="N", help="default: ten million")
    add("--seed", type=_at_least(0), help="of the calls, data and delays (default: 0)")
    add("--break", dest="flaw", choices=FLAWS, help="mix in a broken all-reduce, to see it caught")

    add = parser.add_argument_group("output").add_argument
    add("--plot", type=_writable, metavar="FILE", help="draw the times, such as to times.png")
    add("--load", nargs="+", metavar="JSON", help="print, compare and plot saved reports")


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operations",
        nargs="*",
        type=_operation,
        metavar="OP",
        help=f"default: {', '.join(PLAIN)}. {MATMUL_SUM} is tuned only by name",
    )
    _add_common_arguments(parser)
    parser.add_argument(
        "--intermediate",
        type=_at_least(1),
        metavar="I",
        help=f"{MATMUL_SUM}'s inner size, over all ranks (default: 3.5 x hidden)",
    )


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
    add("-f", "--stepfactor", dest="factor", type=_at_least(1), help="default: 4; 2 for tune")
    add("-d", "--datatype", dest="dtype", type=_dtype, help="default: bfloat16")
    add("--rows", type=_counts, metavar="A,B", help="row counts, such as 1,8,128")
    add("--hidden", type=_at_least(1), help="elements a row (default: 7168; 2048 to train)")
    add("--quant", choices=(*FORMATS, "none"), metavar="FORMAT", help=", ".join([*FORMATS, "none"]))
    add("--preset", type=str.lower, choices=PRESETS, help="a model's rows, hidden size and format")


def _operation(text: str) -> str:
    others = {name: name for name in _OTHERS}
    if program := nccl_tests.operation(text):
        return program
    for name, function in (OPERATIONS | others).items():
        if text.replace("-", "_") in (name.replace("-", "_"), function):
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {NAMES}")


def _some_of(*known: str) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.lower().split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def _peers(text: str) -> list[str]:
    return [] if text == "none" else _some_of(*_PEERS)(text)


def _dtype(text: str) -> str:
    if (name := _NCCL_DTYPES.get(text, text)) in (*DTYPES, ALL):
        return name
    known = ", ".join([*DTYPES, *_NCCL_DTYPES, ALL])
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {known}")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and int(text) >= least):
            raise argparse.ArgumentTypeError(f"must be an integer from {least}, not {text!r}")
        return int(text)

    return parse


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(_at_least(1), text.split(","))))


def _root(text: str) -> int:
    return EVERY_ROOT if text in (ALL, str(EVERY_ROOT)) else _at_least(0)(text)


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
