"""From options to the cases of a run."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from symfuse.bench.case import Case
from symfuse.bench.collectives import Barrier, Collective
from symfuse.bench.decode import DecodeStep
from symfuse.bench.experts import SharedExpert
from symfuse.bench.fusions import AllGatherQuant, AllReduceQuant, Dequantize, Norm, Quantize
from symfuse.bench.gradients import NormGrad
from symfuse.bench.layers import MoeLayer
from symfuse.bench.matmuls import Matmul
from symfuse.bench.moe_norm import MoeNorm
from symfuse.bench.options import (
    ALL,
    COLLECTIVES,
    DECODE_STEP,
    DTYPES,
    EVERY_ROOT,
    FLOATS,
    LAYOUTS,
    MATMUL_SUM,
    MATMULS,
    MOE_LAYER,
    MOE_NORM,
    NORM_GRADS,
    REDUCTIONS,
    ROUTINGS,
    ROW_PARALLEL,
    TRAINING_STEPS,
    Options,
)
from symfuse.bench.routing import DispatchCombine, Layer
from symfuse.bench.row_parallel import RowParallel
from symfuse.bench.team import Team
from symfuse.bench.training import TrainingStep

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
    MOE_LAYER: MoeLayer,
    **dict.fromkeys(MATMULS, Matmul),
    DECODE_STEP: DecodeStep,
    ROW_PARALLEL: RowParallel,
    MOE_NORM: MoeNorm,
    **dict.fromkeys(NORM_GRADS, NormGrad),
    **dict.fromkeys(TRAINING_STEPS, TrainingStep),
}


def plan(options: Options, team: Team) -> list[Case]:
    return [
        case
        for operation in options.operations
        for variant in _variants(operation, options, team.world_size)
        # Rounding to equal shards can make two sizes one.
        for case in {case.size: case for case in _cases(operation, variant, team)}.values()
    ]


def _variants(operation: str, options: Options, world_size: int) -> list[Options]:
    """The options of each of the operation's tables, with one value where these name several."""
    choices: dict[str, Sequence[Any]] = {"sms": [[sms] for sms in options.sms or ()] or [None]}
    if operation == MOE_LAYER and options.layers:
        choices["layers"] = [[name] for name in options.layers]
    if options.dtype == ALL:
        choices["dtype"] = DTYPES if operation in COLLECTIVES else FLOATS
        if operation == "barrier":
            choices["dtype"] = FLOATS[:1]
    if options.reduction == ALL and operation in ("all-reduce", "reduce-scatter"):
        choices["reduction"] = REDUCTIONS
    if options.root == EVERY_ROOT and operation == "broadcast":
        choices["root"] = range(world_size)
    if operation in (MOE_LAYER, "dispatch-combine", "moe"):
        usual = ALL if operation == MOE_LAYER and not options.quick else "uniform"
        routing = options.routing or usual
        choices["routing"] = ROUTINGS if routing == ALL else [routing]
    layouts = LAYOUTS if options.layout == ALL else [options.layout]
    choices["layout"] = layouts if operation == "dispatch-combine" else [None]
    return [
        dataclasses.replace(options, **dict(zip(choices, values, strict=True)))
        for values in itertools.product(*choices.values())
    ]


def _cases(operation: str, options: Options, team: Team) -> list[Case]:
    if operation == "barrier":
        return [Barrier(operation, options, team)]
    row_bytes = options.hidden * getattr(torch, options.dtype).itemsize
    counts = options.rows or _thinned(_usual_rows(operation, options, team.on_gpu), options)
    if operation not in COLLECTIVES:
        return [_ROWWISE[operation](operation, options, team, rows) for rows in sorted(counts)]
    sizes = [rows * row_bytes for rows in counts] if options.rows or options.behind_gemm else []
    if not sizes or options.min_bytes or options.max_bytes:
        sizes += _thinned(sweep(options, team.on_gpu), options)
    return [Collective(operation, options, team, size) for size in sorted(sizes)]


def sweep(options: Options, on_gpu: bool) -> Sequence[int]:
    first = options.min_bytes or min(2**10, options.max_bytes or 2**10)
    last = options.max_bytes or max(first, 2**28 if on_gpu else 2**16)
    if options.step_bytes:
        return range(first, last + 1, options.step_bytes)
    return _geometric(first, last, options.factor)


def _thinned(sizes: Sequence[int], options: Options) -> Sequence[int]:
    return sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]}) if options.quick else sizes


def _usual_rows(operation: str, options: Options, on_gpu: bool) -> list[int]:
    most = 8192 if on_gpu else 8  # the interpreter takes seconds over more
    if options.tuning:
        return _geometric(1, most, options.factor)
    if options.behind_gemm:
        return [1, 8, 64] if on_gpu else [1]
    if operation == MOE_LAYER:
        return [1, 32, 512, 8192] if on_gpu else [2]
    if operation == DECODE_STEP:
        return [1, 8] if on_gpu else [1]
    if operation == ROW_PARALLEL and on_gpu:
        return [1024, 8192]
    if operation in TRAINING_STEPS and on_gpu:
        return [512, 4096]
    if operation == MOE_NORM and on_gpu:
        return [1, 8, 128, 1024]
    if operation == "shared-expert" and on_gpu:
        return [16, 128, 1024]
    if operation in MATMULS and on_gpu:
        return [1] * (operation == MATMUL_SUM) + [16, 128, 1024, 8192]
    if operation in ("dispatch-combine", "moe"):
        return [8, 128] if on_gpu else [2]
    decode = [1] if operation == "all-reduce-norm" else []
    return [rows for rows in (*decode, 8, 128, 1024, 8192) if rows <= most]


def _geometric(first: int, last: int, factor: int) -> list[int]:
    return [first, *_geometric(first * factor, last, factor)] if first <= last else []
