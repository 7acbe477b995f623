"""The arguments and the output of `symfuse doctor`."""

import argparse
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator

from symfuse.doctor import checks
from symfuse.doctor.checks import Finding
from symfuse.doctor.links import link_matrix
from symfuse.doctor.self_test import self_test
from symfuse.doctor.toolchain import toolchain
from symfuse.runtime.device.layout import MAX_RANKS

_INDENT = " " * 11


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=int, metavar="N", help="of the self-test (default: one a GPU, at least 2)")
    add("--device", choices=("cpu", "cuda"), help="default: the GPUs if there are any")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="default: %(default)s")


def device_and_ranks(device: str | None, ranks: int | None) -> tuple[str, int]:
    """With their defaults: the GPUs if there are any, and a rank on each, but at least two."""
    device = device or ("cuda" if checks.gpu_count() else "cpu")
    return device, ranks or min(max(checks.gpu_count() * (device == "cuda"), 2), MAX_RANKS)


def doctor(args: argparse.Namespace) -> int:
    """Returns 1 if any check failed."""
    if args.ranks is not None and not 1 <= args.ranks <= MAX_RANKS:
        raise argparse.ArgumentError(None, f"--ranks must be from 1 to {MAX_RANKS}")
    if not 0 < args.timeout < float("inf"):
        raise argparse.ArgumentError(None, "--timeout must be a positive number of seconds")
    device, ranks = device_and_ranks(args.device, args.ranks)
    counts: Counter[str] = Counter()

    def section(title: str, findings: Iterator[Finding]) -> None:
        print(title, flush=True)
        for status, text, fix, command in _despite_errors(findings):
            counts[status] += 1
            text = _without_home(text)
            print(f"  {status:9}{textwrap.indent(text, _INDENT)[len(_INDENT) :]}", flush=True)
            if fix:
                print(textwrap.indent(textwrap.fill(f"Fix: {fix}", 88), _INDENT))
            if command:
                print(f"{_INDENT}  {command}")

    section("Versions", checks.versions(device))
    section("Devices", checks.devices(device))
    section("Settings", checks.settings())
    section("Links", link_matrix())
    section("Compiler and cache", toolchain(device))
    section("MPS", checks.mps())
    section("MPI", checks.mpi())
    section("Shared memory", checks.shared_memory(device, ranks))
    skipped = iter([Finding("note", "skipped until the failures above are fixed")])
    section("Self-test", skipped if counts["FAILED"] else self_test(device, ranks, args.timeout))
    print(f"\nFailures: {counts['FAILED']}. Warnings: {counts['warning']}.")
    return int(counts["FAILED"] > 0)


def _without_home(text: str) -> str:
    """The output is for bug reports, which need not name the user."""
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text) if home else text


def _despite_errors(findings: Iterator[Finding]) -> Iterator[Finding]:
    """On a broken machine any query may raise, and the other checks still have to run."""
    try:
        yield from findings
    except Exception as error:
        fix = "Repair what the error names. `python -m torch.utils.collect_env` may tell more."
        yield Finding("FAILED", f"this check raised {type(error).__name__}: {error}", fix)
