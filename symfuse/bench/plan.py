"""From options to the cases of a run."""

from collections.abc import Callable

import torch

from symfuse.bench.case import Case
from symfuse.bench.collectives import Barrier, Collective
from symfuse.bench.decode import DecodeStep
from symfuse.bench.experts import SharedExpert
from symfuse.bench.fusions import AllGatherQuant, AllReduceQuant, Dequantize, Norm, Quantize
from symfuse.bench.matmuls import Matmul
from symfuse.bench.options import COLLECTIVES, DECODE_STEP, MATMULS, Options
from symfuse.bench.routing import DispatchCombine, Layer
from symfuse.bench.team import Team

_ROWWISE: dict[str, Callable[..., Case]] = {
    "fused-norm": Norm,
    "all-reduce-norm": Norm,
    "all-gather-quant": AllGatherQuant,
    "all-reduce-quant": AllReduceQuant,
    "quantize": Quantize,
    "dequantize": Dequantize,
    "shared-expert": SharedExpert,
    "dispatch-combine": DispatchCombine,
    "moe": Layer,
    **dict.fromkeys(MATMULS, Matmul),
    DECODE_STEP: DecodeStep,
}


def plan(options: Options, team: Team) -> list[Case]:
    cases = [case for name in options.operations for case in _cases(name, options, team)]
    # Rounding to equal shards can make two sizes one.
    return list({(case.operation, case.size): case for case in cases}.values())


def _cases(operation: str, options: Options, team: Team) -> list[Case]:
    if operation == "barrier":
        return [Barrier(operation, options, team)]
    row_bytes = options.hidden * getattr(torch, options.dtype).itemsize
    if operation in COLLECTIVES:
        sizes = [rows * row_bytes for rows in options.rows or []]
        if not sizes or options.min_bytes or options.max_bytes:
            sizes += _sweep(options, team.on_gpu)
        return [Collective(operation, options, team, size) for size in sorted(sizes)]
    counts = options.rows or _usual_rows(operation, options, team.on_gpu)
    return [_ROWWISE[operation](operation, options, team, rows) for rows in sorted(counts)]


def _sweep(options: Options, on_gpu: bool) -> list[int]:
    first = options.min_bytes or min(2**10, options.max_bytes or 2**10)
    last = options.max_bytes or max(first, 2**28 if on_gpu else 2**16)
    return _geometric(first, last, options.factor)


def _usual_rows(operation: str, options: Options, on_gpu: bool) -> list[int]:
    most = 8192 if on_gpu else 8  # the interpreter takes seconds over more
    if options.tuning:
        return _geometric(1, most, options.factor)
    if operation == DECODE_STEP:
        return [1, 8] if on_gpu else [1]
    if operation == "shared-expert" and on_gpu:
        return [16, 128, 1024]
    if operation in MATMULS and on_gpu:
        return [16, 128, 1024, 8192]
    if operation in ("dispatch-combine", "moe"):
        return [8, 128] if on_gpu else [2]
    decode = [1] if operation == "all-reduce-norm" else []
    return [rows for rows in (*decode, 8, 128, 1024, 8192) if rows <= most]


def _geometric(first: int, last: int, factor: int) -> list[int]:
    return [first, *_geometric(first * factor, last, factor)] if first <= last else []
