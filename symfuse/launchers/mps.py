"""A private CUDA MPS daemon, under which ranks that share a GPU run at once, not in turns."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

MPS_CONTROL = "nvidia-cuda-mps-control"

# `read` returns when our end of the pipe closes, so this runs even if we are killed outright.
_STOP_WHEN_STDIN_CLOSES = f'read -r _; echo "quit -t 10" | {MPS_CONTROL}; rm -rf "$1"'


@contextlib.contextmanager
def private_mps() -> Iterator[dict[str, str]]:
    """Run a daemon, and yield the variables that a new process needs to become its client.

    The daemon is an ordinary user process with its own pipes. It changes no setting of the GPU.
    """
    if shutil.which(MPS_CONTROL) is None:
        raise FileNotFoundError(
            f"MPS needs {MPS_CONTROL}, part of NVIDIA's driver, on the PATH: "
            "install it, or leave out --mps"
        )
    folder = tempfile.mkdtemp(prefix="symfuse-mps-")
    variables = {
        "CUDA_MPS_PIPE_DIRECTORY": os.path.join(folder, "pipe"),
        "CUDA_MPS_LOG_DIRECTORY": os.path.join(folder, "log"),
    }
    for directory in variables.values():
        os.mkdir(directory)
    environment = os.environ | variables
    with subprocess.Popen(
        ["/bin/sh", "-c", _STOP_WHEN_STDIN_CLOSES, "sh", folder],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        _start_daemon(environment, Path(folder, "start.log"))
        yield variables | _renumbered_gpus()


def _start_daemon(environment: dict[str, str], log: Path) -> None:
    # Not a pipe: the daemon may inherit it, and then it would never reach its end.
    with log.open("w") as output:
        status = subprocess.call(
            [MPS_CONTROL, "-d"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    if status != 0:
        raise ChildProcessError(
            f"the MPS daemon did not start: {log.read_text().strip()}\n"
            "Without --mps, ranks take turns on a shared GPU, which is right but slow."
        )


def _renumbered_gpus() -> dict[str, str]:
    """The daemon numbers the GPUs that it sees from 0, and its clients must use those numbers."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if not all(gpu.strip().isdecimal() for gpu in visible):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(visible))))}
