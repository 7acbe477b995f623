"""The self-test. Its ranks are processes of their own, so a crash or a hang is only a finding."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from symfuse.doctor.checks import Finding, last_words
from symfuse.launchers.agent import loopback

MARK = "symfuse-doctor:"

_RANK = (sys.executable, "-m", "symfuse.doctor.rank")
_TOO_SLOW = (
    "A busy machine may need a longer --timeout. If that does not help, look for a stuck process "
    "on the GPUs, and try fewer of them with CUDA_VISIBLE_DEVICES."
)
_NO_PEER_ACCESS = (
    "Jobs on these GPUs are right, but run at NCCL's speed or less. Let each rank see all GPUs, "
    "without MIG, and use at most 8 over PCIe. If data is lost or wrong, turn off PCIe ACS, or "
    "boot with iommu=pt. `nvidia-smi topo -p2p w` shows what the driver claims."
)
# Words in a rank's error, and what to do about it.
_FIXES = {
    "wrong result": (
        "Do not use symfuse on these devices yet. Between GPUs the usual cause is PCIe ACS or the "
        "IOMMU: turn them off, and check with CUDA's simpleP2P sample. Otherwise report it."
    ),
    "C compiler": "Triton builds a small C module: install gcc and Python's headers.",
    "CalledProcessError": "Triton builds a small C module: install gcc and Python's headers.",
    "Ipc": "Ranks must share one IPC and one PID namespace, and a driver that allows GPU IPC.",
    "out of memory": "Free some GPU memory: nvidia-smi or rocm-smi shows who holds it.",
    "busy or unavailable": "The GPU is in exclusive mode: give each rank its own, or use MPS.",
    "PermissionError": "If that is Triton's cache, set TRITON_CACHE_DIR to a folder of your own.",
    "shared memory": "Ranks must run as one user, in one PID namespace, with /proc mounted.",
    "gloo": "Set GLOO_SOCKET_IFNAME to an interface that is up, or unset it.",
    "PeerTimeoutError": _TOO_SLOW,
}


def self_test(device: str, ranks: int, seconds: float) -> Iterator[Finding]:
    started, what = time.monotonic(), f"{ranks} rank{'s' * (ranks > 1)} on {device}"
    with ExitStack() as cleanup:
        logs = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="symfuse-doctor-")))
        processes = []
        for rank, environment in enumerate(_environments(ranks)):
            # Their own waits end first, which gives the better error and kills no running kernel.
            process = subprocess.Popen(
                [*_RANK, device, str(seconds / 2)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=cleanup.enter_context((logs / str(rank)).open("w")),
                stderr=subprocess.STDOUT,
            )
            cleanup.callback(_stop, process)
            processes.append(process)

        while None in (statuses := [process.poll() for process in processes]):
            if any(statuses) or time.monotonic() - started > seconds:
                break
            time.sleep(0.05)
        failed = {rank: status for rank, status in enumerate(statuses) if status}
        if failed:
            rank = min(failed)
            error = last_words((logs / str(rank)).read_text(errors="replace"), failed[rank])
            yield Finding("FAILED", f"{what}: rank {rank} ended with {error}", _fix(error, ranks))
        elif None in statuses:
            yield Finding("FAILED", f"{what} did not finish within {seconds:g} s", _TOO_SLOW)
        else:
            took = time.monotonic() - started
            yield Finding("ok", f"{what}: all-reduces and a fused norm are right ({took:.0f} s)")
            said = (logs / "0").read_text(errors="replace").partition(MARK)[2]
            obstacle, paths = json.loads(said.partition("\n")[0])
            if obstacle:
                yield Finding("warning", f"peer access failed: {obstacle}", _NO_PEER_ACCESS)
            yield Finding("note", f"paths of {what}:\n{paths}")


def _environments(ranks: int) -> list[dict[str, str]]:
    host = loopback()
    with socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]) as probe:
        port = probe.getsockname()[1]
    common = {name: text for name, text in os.environ.items() if "TORCHELASTIC" not in name}
    common |= {"MASTER_ADDR": host, "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    common |= {"OMP_NUM_THREADS": "1"}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver may never end.
        process.wait(5)


def _fix(error: str, ranks: int) -> str:
    unknown = f"`symfuse bench all-reduce --ranks {ranks} --peers none` shows the whole error."
    return next((fix for words, fix in _FIXES.items() if words in error), unknown)
