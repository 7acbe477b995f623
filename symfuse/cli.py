"""The `symfuse` command."""

import argparse
import os
from collections.abc import Sequence

from symfuse.bench.arguments import add_bench_arguments, add_tune_arguments
from symfuse.bench.command import bench, tune
from symfuse.doctor.command import add_doctor_arguments, doctor
from symfuse.launchers.run import LAUNCHERS, run
from symfuse.runtime.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        return args.handler(args)
    except (argparse.ArgumentError, FileNotFoundError, ChildProcessError) as error:
        parser.exit(2, f"symfuse: error: {error}\n")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="symfuse",
        description="Fused multi-GPU communication for LLM serving.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"symfuse {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, add_arguments, handler in (
        ("run", "start a script as several ranks on this node", _add_run_arguments, _run),
        ("bench", "check and time an operation beside its peers", add_bench_arguments, bench),
        ("tune", "measure which algorithm is best on this machine", add_tune_arguments, tune),
        ("doctor", "check this machine, and say how to fix it", add_doctor_arguments, doctor),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_arguments(command)
        command.set_defaults(handler=handler)
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [--launcher LAUNCHER] [--mps] (SCRIPT | -m MODULE) [ARGS ...]"
    add = parser.add_argument
    add("-n", "--ranks", type=_count, required=True, metavar="N", help="number of ranks")
    add("--launcher", choices=LAUNCHERS, default="torchrun", help="default: %(default)s")
    add("--mps", action="store_true", help="let ranks share a GPU at full speed, under CUDA MPS")
    add("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="followed by its arguments")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise argparse.ArgumentError(None, "name a script to run, or a module after -m")
    if args.module:
        program = ["-m", *program]
    elif not os.path.exists(program[0]):
        raise FileNotFoundError(f"no such script: {program[0]}")
    return run(program, args.ranks, args.launcher, args.mps)
