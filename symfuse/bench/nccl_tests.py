"""What nccl-tests' command lines mean here, as of its release 2.19.

Its flags that symfuse has too are in `arguments.py`. These are the others, and its programs' names.
"""

import argparse
import re
from typing import Any, NamedTuple

_PROGRAMS = {
    "all_reduce": "all-reduce",
    "reduce_scatter": "reduce-scatter",
    "all_gather": "all-gather",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
}
_NEAREST = {
    "reduce": "all_reduce",
    "gather": "all_gather",
    "hypercube": "all_gather",
    "scatter": "broadcast",
    "sendrecv": "alltoall",
    "alltoallv": "alltoall",
}
_SUFFIX = re.compile(r"_perf(_\w+)?$")  # A build may add its own, as in all_reduce_perf_mpi.
_USUAL_SIZE, _USUAL_STEP = 2**25, 2**20


class Flag(NamedTuple):
    short: str
    long: str
    usual: int | None
    advice: str
    changes_times: bool = True
    """If so, any value but the usual one is refused. If not, it gets the advice as a remark."""


_ONE_GPU_EACH = "each GPU needs a process of its own, so type --ranks {value} in its place"
_IN_THE_JSON = "--json saves the time of each replay"
_FLAGS = (
    Flag("-g", "--ngpus", 1, _ONE_GPU_EACH),
    Flag("-t", "--nthreads", 1, _ONE_GPU_EACH),
    Flag(
        "-m", "--agg_iters", 1, "symfuse groups no calls, so type -n {value} for as many in a row"
    ),
    Flag("-y", "--stream_null", 0, "a graph cannot capture the default stream, so leave it out"),
    Flag(
        "-C", "--report_cputime", 0, "leave it out, and read the eager column for the host's work"
    ),
    Flag("-u", "--unalign", 0, "every tensor starts at a multiple of 512 bytes, so leave it out"),
    Flag("-x", "--cta_policy", 0, "set NCCL_CTA_POLICY={value} in its place"),
    Flag("-D", "--device_implementation", 0, "those are nccl-tests' own kernels, so leave it out"),
    Flag("-V", "--device_cta_count", None, "type --sms {value} to limit symfuse and NCCL alike"),
    Flag("-R", "--local_register", 0, "see the contenders symfuse/heap and nccl-registered", False),
    Flag("-p", "--parallel_init", 0, "the ranks are processes, and always start together", False),
    Flag("-S", "--report_timestamps", 0, "the lines of progress have the times", False),
    Flag("-M", "--memory", 0, "only the MoE layers report their memory", False),
    Flag("-I", "--per_iter_timing", 0, _IN_THE_JSON, False),
    Flag("-K", "--per_iter_skip", 0, _IN_THE_JSON, False),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag in _FLAGS:
        parser.add_argument(flag.short, flag.long, type=int, help=argparse.SUPPRESS)


def check(args: argparse.Namespace) -> list[str]:
    """Refuse the flags that cannot apply. Returns a remark on each that has no effect."""
    remarks = []
    for flag in _FLAGS:
        if (value := getattr(args, flag.long[2:])) not in (None, flag.usual):
            advice = flag.advice.format(value=value)
            if flag.changes_times:
                raise argparse.ArgumentError(None, f"{flag.short} {value} cannot apply: {advice}")
            remarks.append(f"{flag.short} {value} has no effect: {advice}")
    return remarks


class Program(str):
    """An operation's name, where the user typed that of a program."""


def operation(text: str) -> str | None:
    """The operation of a program, with or without its folder and its suffix."""
    name, suffixes = _SUFFIX.subn("", text.rpartition("/")[2])
    if name in _NEAREST:
        message = f"symfuse has no {name}: the nearest is {_NEAREST[name]}_perf"
        raise argparse.ArgumentTypeError(message)
    if name in ("mpirun", "mpiexec", "srun"):
        raise argparse.ArgumentTypeError(f"put {name} and its options before `symfuse bench`")
    if name not in _PROGRAMS:
        return None
    return Program(_PROGRAMS[name]) if suffixes else _PROGRAMS[name]


def defaults(args: argparse.Namespace) -> dict[str, Any]:
    """A program's name brings its type and sizes, so that a pasted line measures the same."""
    if not any(isinstance(name, Program) for name in args.operations):
        return {}
    if args.rows or args.preset or args.quick or args.behind_gemm:
        return {"dtype": "float32"}
    first = args.min_bytes or min(_USUAL_SIZE, args.max_bytes or _USUAL_SIZE)
    sizes = {"min_bytes": first, "max_bytes": max(first, _USUAL_SIZE), "step_bytes": _USUAL_STEP}
    return {"dtype": "float32", **sizes}
