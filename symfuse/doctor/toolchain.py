"""What Triton needs to build kernels for a GPU. The CPU's interpreter needs none of it."""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import triton

from symfuse.doctor.checks import Finding, output_of
from symfuse.runtime.sizes import format_size

_LEAST_CACHE_BYTES = 256 << 20


def toolchain(device: str) -> Iterator[Finding]:
    for finding in (_compiler(), _headers(), _cache()):
        is_needless = finding.status == "FAILED" and device == "cpu"
        yield finding._replace(status="warning") if is_needless else finding


def _compiler() -> Finding:
    """The one that Triton picks."""
    fix = "On a GPU, Triton builds a small C module when it first runs."
    named = os.environ.get("CC")
    if (compiler := shutil.which("gcc") or shutil.which("clang")) is None and named is None:
        return Finding("FAILED", "no C compiler: neither gcc nor clang", fix, "apt-get install gcc")
    try:
        banner = output_of(str(compiler if named is None else named), "--version")
    except ChildProcessError as error:
        command = (
            "unset CC" if named is not None and compiler else "apt-get install --reinstall gcc"
        )
        return Finding("FAILED", f"the C compiler does not run: {error}", fix, command)
    return Finding("ok", banner.partition("\n")[0])


def _headers() -> Finding:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's.
    folder = Path(sysconfig.get_path("include", scheme))
    if (folder / "Python.h").exists():
        return Finding("ok", "Python's headers are installed")
    command = f"apt-get install python{sysconfig.get_python_version()}-dev"
    return Finding("FAILED", f"no Python.h in {folder}", "Triton's C module needs it.", command)


def _cache() -> Finding:
    folder = Path(triton.knobs.cache.dir)
    fix = "Name a folder that has room, and in which you may write and execute."
    command = "export TRITON_CACHE_DIR=$(mktemp -d -p /var/tmp)"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
        system = os.statvfs(folder)
    except OSError as error:
        return Finding(
            "FAILED", f"Triton cannot write its cache in {folder}: {error}", fix, command
        )
    if system.f_flag & os.ST_NOEXEC:
        text = f"Triton cannot load modules from its cache in {folder}, which is mounted noexec"
        return Finding("FAILED", text, fix, command)
    free = system.f_bavail * system.f_frsize
    text = f"Triton's cache is {folder}, with {format_size(free)} free"
    return (
        Finding("warning", text, fix, command) if free < _LEAST_CACHE_BYTES else Finding("ok", text)
    )
