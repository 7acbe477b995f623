"""What can be found out without starting ranks. Each check yields its findings."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
import triton

from symfuse.launchers.mps import MPS_CONTROL
from symfuse.launchers.run import find_mpirun, is_open_mpi
from symfuse.runtime.arch import arch_of
from symfuse.runtime.errors import SymfuseError, UnsupportedDeviceError
from symfuse.runtime.memory.cpu import HostRegion, map_host_region
from symfuse.runtime.sizes import format_size
from symfuse.runtime.version import __version__

_DEFAULT_HEAP = 256 << 20
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd")
_NVIDIA_VERSION = Path("/proc/driver/nvidia/version")
# Not all of NCCL's, some of which name hosts.
_STEERS = re.compile(r"SYMFUSE_|TRITON_|\w+_VISIBLE_DEVICES$|NCCL_(P2P|SHM|NVLS|MULTI_RANK)_|CC$")
_ASK_MPI4PY = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
    "print(MPI.get_vendor()[0])"
)


class Finding(NamedTuple):
    status: Literal["ok", "note", "warning", "FAILED"]
    """A warning costs speed or an optional feature. After a failure symfuse does not work."""
    text: str
    fix: str = ""
    command: str = ""
    """The line to type, which is never wrapped."""


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def versions(device: str) -> Iterator[Finding]:
    yield Finding("ok", f"symfuse {__version__}, Python {platform.python_version()}")
    yield Finding("ok", platform.platform())
    for package, version, oldest in (
        ("torch", str(torch.__version__), (2, 11)),
        ("triton", triton.__version__, (3, 6)),
    ):
        if tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest:
            yield Finding("ok", f"{package} {version}")
        else:
            wanted = f"{package}>={oldest[0]}.{oldest[1]}"
            yield Finding("FAILED", f"{package} {version} is too old", f"pip install '{wanted}'")
    if device == "cuda" and torch.version.hip:
        yield Finding("ok", f"HIP {torch.version.hip}")
    elif device == "cuda" and (cuda := torch.version.cuda):
        try:
            yield Finding("ok", f"CUDA {cuda}, cuda-bindings {metadata.version('cuda-bindings')}")
        except metadata.PackageNotFoundError:
            fix = f"pip install 'cuda-bindings=={cuda.partition('.')[0]}.*'"
            yield Finding("FAILED", f"CUDA {cuda}, but no cuda-bindings", fix)
    with suppress(OSError):
        for number in re.findall(r"\d+\.\d+[.\d]*", _NVIDIA_VERSION.read_text())[:1]:
            yield Finding("ok", f"NVIDIA's driver {number}")
    if device == "cuda" and dist.is_nccl_available():
        nccl = dist.ProcessGroupNCCL.get_runtime_nccl_version()  # type: ignore[call-arg]
        yield Finding("ok", f"NCCL {'.'.join(map(str, nccl))}")


def settings() -> Iterator[Finding]:
    lines = [f"{name}={text}" for name, text in sorted(os.environ.items()) if _STEERS.match(name)]
    yield Finding("note", "\n".join(lines) or "no variable that steers symfuse is set")


def devices(device: str) -> Iterator[Finding]:
    if not gpu_count():
        yield _no_gpu(wanted=device == "cuda")
    for index in range(gpu_count()):
        gpu = torch.cuda.get_device_properties(index)
        text = (
            f"cuda:{index} {gpu.name}, {gpu.multi_processor_count} SMs, "
            f"{format_size(gpu.total_memory)}"
        )
        try:
            yield Finding("ok", f"{text}, {arch_of(torch.device('cuda', index))}")
        except UnsupportedDeviceError as error:
            fix = "Hide this GPU with CUDA_VISIBLE_DEVICES, or use the CPU."
            yield Finding("FAILED" if device == "cuda" else "warning", f"{text}: {error}", fix)


def _no_gpu(wanted: bool) -> Finding:
    if not (wanted or any(map(os.path.exists, _DRIVER_FILES))):
        return Finding("note", "no GPU: kernels run on the CPU, in Triton's interpreter")
    if torch.version.cuda or torch.version.hip:
        fix = (
            "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi or rocm-smi shows a driver that is "
            "new enough for this PyTorch. A container needs its GPUs: docker run --gpus all."
        )
    else:
        fix = "This PyTorch is built for the CPU only: install a CUDA or ROCm build."
    return Finding("FAILED" if wanted else "warning", "PyTorch sees no GPU", fix)


def mps() -> Iterator[Finding]:
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    if not (gpu_count() and torch.version.cuda):
        yield Finding("note", "no NVIDIA GPU")
    elif os.path.exists(pipes / "control"):
        yield Finding("ok", f"a daemon has its pipes in {pipes}")
    elif shutil.which(MPS_CONTROL):
        yield Finding("ok", "no daemon runs; --mps starts one for ranks that share a GPU")
    else:
        fix = f"Put {MPS_CONTROL}, part of NVIDIA's driver, on the PATH."
        yield Finding("warning", "not installed, so ranks that share a GPU take turns", fix)


def mpi() -> Iterator[Finding]:
    if (mpirun := find_mpirun()) is None:
        yield Finding("note", "no mpirun; torchrun and srun do not need it")
        return
    try:
        banner = output_of(mpirun, "--version")
    except ChildProcessError as error:
        yield Finding(
            "warning", f"{mpirun} does not run: {error}", "Reinstall it, or use torchrun."
        )
        return
    open_mpi = is_open_mpi(banner)
    yield Finding("ok", f"{mpirun} ({'Open MPI' if open_mpi else 'of the MPICH family'})")
    library = "Set MPI4PY_LIBMPI to the libmpi.so that belongs to this mpirun."
    try:
        vendor = output_of(sys.executable, "-c", _ASK_MPI4PY).strip()  # Loading it may crash.
    except ChildProcessError as error:
        fix = "pip install mpi4py" if "No module named" in str(error) else library
        yield Finding("warning", f"ranks under mpirun need mpi4py: {error}", fix)
        return
    if (vendor == "Open MPI") == open_mpi:
        yield Finding("ok", f"mpi4py loads {vendor}")
    else:
        yield Finding("warning", f"mpi4py loads {vendor}, which is another MPI", library)


def output_of(*argv: str) -> str:
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ChildProcessError(str(error)) from error
    if done.returncode:
        raise ChildProcessError(last_words(done.stderr, done.returncode))
    return done.stdout


def last_words(output: str, status: int) -> str:
    """Why a process failed: Python's last error, or else the last line that it wrote."""
    errors = re.findall(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception): .*)", output, re.MULTILINE)
    return (errors or output.strip().splitlines() or [f"exit status {status}"])[-1]


def shared_memory(device: str, ranks: int) -> Iterator[Finding]:
    try:
        region = HostRegion(4096)
        map_host_region(region.handle).close()
    except (OSError, SymfuseError) as error:
        fix = "Mount /proc, and let the sandbox's seccomp profile allow memfd_create."
        yield Finding("FAILED", f"cannot share a memfd: {error}", fix)

    free = _available_memory()
    text = f"{format_size(free)} of host memory is available; symfuse takes none from /dev/shm"
    if device == "cpu" and free < ranks * _DEFAULT_HEAP:
        fix = f"{ranks} heaps of the default size do not fit: pass a smaller heap_size."
        yield Finding("warning", text, fix)
    else:
        yield Finding("ok", text)

    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    text = f"{format_size(free)} is free in /dev/shm"
    if free < (1 << 30 if gpu_count() > 1 else 16 << 20):
        fix = (
            "NCCL and the serving engines need room there. Delete what dead jobs have left, start "
            "the container with `docker run --shm-size=1g`, or as root:"
        )
        yield Finding("warning", text, fix, "mount -o remount,size=8G /dev/shm")
    else:
        yield Finding("ok", text)


def _available_memory() -> int:
    facts = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(facts["MemAvailable"].split()[0]) << 10
    with suppress(OSError, ValueError):  # A container's limit, unless it is "max".
        limit, used = (
            Path("/sys/fs/cgroup", f"memory.{n}").read_text() for n in ("max", "current")
        )
        free = min(free, max(int(limit) - int(used), 0))
    return free
