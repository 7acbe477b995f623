"""One unchanged script under every launcher. A launcher that is not installed is skipped."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.census import family, listeners, mapped_files, state_of, wait_until
from symfuse.launchers import startup

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parents[2]
SYMFUSE_RUN = [sys.executable, "-m", "symfuse", "run"]
BANNERS = {"Open MPI": ("Open MPI", "OpenRTE"), "MPICH": ("HYDRA",)}

SCRIPT = """
import json, pathlib, sys
import torch, torch.distributed as dist
import symfuse

for _ in range(2):
    with symfuse.init(device=sys.argv[1], timeout=120) as ctx:
        gathered = symfuse.all_gather(torch.tensor([ctx.rank], device=ctx.device), ctx)
        counts = [torch.ones(1), torch.ones(1, device=ctx.device)]
        for count in counts:
            dist.all_reduce(count)
        report = [gathered.tolist(), [count.item() for count in counts], ctx.device.index]
    assert not dist.is_initialized()
pathlib.Path(__file__).with_name(f"{ctx.rank}.json").write_text(json.dumps(report))
"""


@pytest.fixture
def job(tmp_path, pytestconfig):
    (tmp_path / "job.py").write_text(SCRIPT)
    return [str(tmp_path / "job.py"), pytestconfig.getoption("device")]


def check_reports(job, ranks):
    script, device = job
    for rank in range(ranks):
        gpu = rank % torch.cuda.device_count() if device == "cuda" else None
        report = json.loads(Path(script).with_name(f"{rank}.json").read_text())
        assert report == [list(range(ranks)), [ranks, ranks], gpu]


@contextlib.contextmanager
def start(command, variables=None, **options):
    environment = os.environ | (variables or {})
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def finish(command, variables=None):
    with start(command, variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output, _ = process.communicate(timeout=240)
    print(output)
    return process.returncode, output


def choose(launcher):
    """The value of --launcher, and the variables that make it this very launcher."""
    if launcher == "torchrun":
        return launcher, {}
    if importlib.util.find_spec("mpi4py") is None:
        pytest.skip("mpi4py is not installed")
    # scripts/setup keeps MPICH apart, because both have bin/mpirun and lib/libmpi.so.
    for folder in (Path(sys.prefix, "mpich", "bin"), Path(sys.prefix, "bin"), None):
        if mpirun := shutil.which("mpirun", path=folder):
            version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
            if any(banner in version for banner in BANNERS[launcher]):
                prefix = Path(mpirun).parents[1]
                variables = {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}
                if (prefix / "lib" / "libmpi.so").exists():
                    variables["MPI4PY_LIBMPI"] = str(prefix / "lib")
                return "mpirun", variables
    pytest.skip(f"{launcher} is not installed")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_plain_python(job):
    assert finish([sys.executable, *job], {"PYTHONPATH": str(ROOT)})[0] == 0
    check_reports(job, 1)


@pytest.mark.parametrize("launcher", ["torchrun", "Open MPI", slow("MPICH")])
def test_real_launchers(job, launcher):
    name, variables = choose(launcher)
    variables |= {"RANK": "0", "WORLD_SIZE": "1"}  # left over from some scheduler
    # "--n" is ambiguous among torchrun's options, but it is the script's.
    assert finish([*SYMFUSE_RUN, "-n", "3", "--launcher", name, *job, "--n"], variables)[0] == 0
    check_reports(job, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "command", "stale"),
    [
        ("Open MPI", "mpirun --oversubscribe --allow-run-as-root", True),
        ("Open MPI", "prterun --map-by :oversubscribe --allow-run-as-root", False),
        ("MPICH", "mpiexec", True),
        ("MPICH", "mpiexec -pmi-port", False),
    ],
)
def test_mpi_launchers_called_directly(job, launcher, command, stale):
    """Some tell no size. Others start in a container that has a rank of its own."""
    variables = choose(launcher)[1] | {"PYTHONPATH": str(ROOT), "OMPI_MCA_btl": "self,vader"}
    if not shutil.which(command.split()[0], path=variables["PATH"]):
        pytest.skip(f"this {launcher} has no {command.split()[0]}")
    variables |= {"RANK": "0", "WORLD_SIZE": "1"} if stale else {}
    assert finish([*command.split(), "-n", "2", sys.executable, *job], variables)[0] == 0
    check_reports(job, 2)


PARENT = """
import os, socket, subprocess, sys
import symfuse

symfuse.init(device="cpu").close()
with socket.create_server(("127.0.0.1", 0)) as free:
    own_port = str(free.getsockname()[1])
for port in (own_port, os.environ["MASTER_PORT"]):
    world = os.environ | {"WORLD_SIZE": "2", "MASTER_PORT": port}
    ranks = [
        subprocess.Popen([sys.executable, *sys.argv[1:]], env=world | {"RANK": r, "LOCAL_RANK": r})
        for r in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
"""


@pytest.mark.slow
def test_a_rank_starts_a_job_of_its_own(job, tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    assert finish([*SYMFUSE_RUN, "-n", "1", tmp_path / "parent.py", *job])[0] == 0
    check_reports(job, 2)


AGAIN = """
import os, time
import torch, torch.distributed as dist
import symfuse

rank = int(os.environ["RANK"])
x = torch.ones(1, device=f"cuda:{rank % gpus}" if (gpus := torch.cuda.device_count()) else "cpu")
for late in (0, 1, None):
    dist.init_process_group("symfuse")
    dist.all_reduce(x)
    dist.barrier(dist.new_group())
    dist.destroy_process_group()
    time.sleep(0.5 * (rank == late))
assert x.item() == 8
"""


@pytest.mark.slow
def test_the_backends_default_group_is_made_again_under_torchrun(tmp_path):
    (tmp_path / "again.py").write_text(AGAIN)
    assert finish([*SYMFUSE_RUN, "-n", "2", tmp_path / "again.py"])[0] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("marked", "expected"), [("00", [0, 1]), ("10", [1, 0])])
def test_ranks_that_bring_a_group_get_a_gpu_each(ctx, monkeypatch, marked, expected):
    """Children of `mp.spawn` all inherit their parent's local rank."""
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    task = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": marked[ctx.rank]}
    with (
        mock.patch.dict(os.environ, task),
        mock.patch.object(startup, "select_device", return_value=ctx.device) as select,
        symfuse.init(heap_size="1MiB") as made,
    ):
        assert made.group is dist.group.WORLD
    select.assert_called_once_with(None, expected[ctx.rank])


def test_slurm_variables(job):
    step = {
        "PYTHONPATH": str(ROOT),
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": "2",
    }
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(
                start([sys.executable, *job], step | {"SLURM_PROCID": n, "SLURM_LOCALID": n})
            )
            for n in "01"
        ]
        assert [task.wait(timeout=240) for task in tasks] == [0, 0]
    check_reports(job, 2)


@pytest.mark.gpu
def test_mps(job):
    if not shutil.which("nvidia-cuda-mps-control") or "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        pytest.skip("MPS is not installed, or is running already")
    assert finish([*SYMFUSE_RUN, "-n", "2", "--mps", *job])[0] == 0
    check_reports(job, 2)


@pytest.mark.parametrize(("launcher", "status"), [("torchrun", 1), ("Open MPI", 7), ("MPICH", 7)])
def test_the_launchers_status_is_passed_on(tmp_path, launcher, status):
    name, variables = choose(launcher)
    (tmp_path / "failing.py").write_text("raise SystemExit(7)")
    command = [*SYMFUSE_RUN, "-n", "1", "--launcher", name, "-m", "failing"]
    assert finish(command, variables | {"PYTHONPATH": str(tmp_path)})[0] == status


@pytest.mark.parametrize("launcher", [slow("Open MPI"), "MPICH"])
def test_an_exception_on_one_mpi_rank_ends_the_job(tmp_path, launcher):
    name, variables = choose(launcher)
    script = tmp_path / "crash.py"
    script.write_text(
        "import signal, symfuse\nsignal.pause() if symfuse.init(device='cpu').rank else 1 / 0"
    )
    status, output = finish([*SYMFUSE_RUN, "-n", "2", "--launcher", name, script], variables)
    assert status != 0
    assert "ZeroDivisionError" in output


@pytest.mark.parametrize(
    ("launcher", "number"),
    [("torchrun", signal.SIGINT), ("Open MPI", signal.SIGTERM), ("MPICH", signal.SIGTERM)],
)
def test_a_signal_reaches_the_rank(tmp_path, launcher, number):
    name, variables = choose(launcher)
    script, fifo = tmp_path / "idle.py", tmp_path / "fifo"
    script.write_text("import signal, sys\nheld = open(sys.argv[1], 'w')\nsignal.pause()")
    os.mkfifo(fifo)
    command = [*SYMFUSE_RUN, "-n", "1", "--launcher", name, script, fifo]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    restore = functools.partial(signal.signal, number, signal.SIG_DFL)
    # Opening the pipe waits for the rank to start, and reading it waits for the rank to end.
    with start(command, variables, preexec_fn=restore) as process, fifo.open() as held:
        process.send_signal(number)
        assert process.wait(timeout=120) == 128 + number
        assert held.read() == ""


STUCK = """
import os, pathlib, signal, sys, time
import symfuse

folder = pathlib.Path(__file__).parent
with symfuse.init(device=sys.argv[1], timeout=3600) as ctx:
    symfuse.barrier(ctx)
    ctx.synchronize()
    (folder / f"{ctx.rank}-{os.getpid()}.pid").touch()
    while ctx.rank == 1:
        time.sleep(0.05)
        assert not (folder / "raise").exists()
    symfuse.barrier(ctx)
    ctx.synchronize()
"""


@pytest.mark.parametrize(
    ("launcher", "event", "status"),
    [
        ("torchrun", "Ctrl-C", 128 + signal.SIGINT),
        slow("torchrun", "a rank is killed", 1),
        slow("torchrun", "a rank raises", 1),
        slow("torchrun", "the launcher is killed", -signal.SIGKILL),
        slow("Open MPI", "a rank is killed", 128 + signal.SIGKILL),
        slow("MPICH", "Ctrl-C", 128 + signal.SIGINT),
    ],
)
def test_a_job_listens_on_loopback_and_leaves_nothing_behind(job, launcher, event, status):
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        pytest.skip("a client that dies in mid-kernel can take the MPS server with it")
    name, variables = choose(launcher)
    script = Path(job[0])
    script.write_text(STUCK)
    command = [*SYMFUSE_RUN, "-n", "2", "--launcher", name, *job]
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start(command, variables, preexec_fn=restore) as process:
        wait_until(lambda: len(list(script.parent.glob("*.pid"))) == 2, 240)
        ranks = [int(path.stem[2:]) for path in sorted(script.parent.glob("*.pid"))]
        members = family(process.pid)
        if launcher != "MPICH":  # Neither it nor any mpirun can be told where to listen.
            ours = members if launcher == "torchrun" else ranks
            addresses = [address for pid in ours for address in listeners(pid)]
            assert len(addresses) >= 3  # the store, and each rank's Gloo
            assert all(address.is_loopback for address in addresses), addresses
        named = {file for pid in ranks for file in mapped_files(pid) if file.startswith("/dev/shm")}
        if event == "a rank raises":
            script.with_name("raise").touch()
        elif event == "a rank is killed":
            os.kill(ranks[1], signal.SIGKILL)
        else:
            process.send_signal(signal.SIGINT if event == "Ctrl-C" else signal.SIGKILL)
        assert process.wait(timeout=120) == status
    # A GPU's memory and a nameless file both go with the last process that has them.
    wait_until(lambda: all(state_of(pid) == "Z" for pid in members))
    if launcher == "torchrun":  # MPI has shared memory of its own.
        assert not any(map(os.path.exists, named))


UNGUARDED = """
import os, sys, time
import symfuse

ctx = symfuse.init(device=sys.argv[1], timeout=3600)
if ctx.rank == 1:
    eval(sys.argv[2])
try:
    symfuse.barrier(ctx)
    ctx.synchronize()
finally:
    ctx.close()
    print("closed")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("1 / 0", "rank 1 left the context with ZeroDivisionError"),
        ("os._exit(3)", "rank 1 died, and rank 0 waited in call 1, barrier()"),
    ],
)
def test_without_a_launcher_the_survivor_ends_by_itself(job, end, message):
    Path(job[0]).write_text(UNGUARDED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    world["PYTHONPATH"] = str(ROOT)
    with start([sys.executable, *job, end], world | {"RANK": "1"}):
        status, output = finish([sys.executable, *job, end], world | {"RANK": "0"})
    assert status == 1
    assert "closed\n" in output
    assert message in output
    assert "timed out" not in output  # PyTorch's warning, had it waited for rank 1 in the store
