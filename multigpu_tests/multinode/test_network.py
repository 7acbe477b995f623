"""Two torchrun agents on the CPU, in network namespaces that one virtual cable joins."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parents[2]
ADDRESSES = ("10.0.0.1", "10.0.0.2")  # The namespaces reach nothing else.
RANKS = (2, 1)
CABLE = "cable"
TIMEOUT = 5.0
DEADLINE = 240.0
OWN_PROCESSES = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=30)


@pytest.fixture
def namespaces():
    names = [f"symfuse-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            ends = [(CABLE, "netns", name) for name in names]
            ip("link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1])
            ip("netns", "exec", names[0], *OWN_PROCESSES, "true")
        except FileNotFoundError:
            pytest.skip("needs iproute2")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make namespaces here: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", CABLE)
            for link in (CABLE, "lo"):
                ip("-n", name, "link", "set", link, "up")
        yield names


@contextlib.contextmanager
def agents(namespaces, folder, layout, ending):
    """Nodes with different letters in `layout` also get PID namespaces of their own."""
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": CABLE,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    }
    started = []
    try:
        with (folder / "log").open("w") as log:
            for node, (name, ranks) in enumerate(zip(namespaces, RANKS, strict=True)):
                command = [
                    *("ip", "netns", "exec", name, *OWN_PROCESSES * (len(set(layout)) > 1)),
                    *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2"),
                    *(f"--node-rank={node}", f"--nproc-per-node={ranks}"),
                    *(f"--master-addr={ADDRESSES[0]}", "--master-port=29500"),
                    *("-m", "multigpu_tests.nodes_job", folder, layout, str(TIMEOUT), ending),
                ]
                started.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        yield started
    finally:
        # torchrun gives its ranks sessions of their own, but they cannot leave the namespace.
        for name in namespaces:
            for pid in subprocess.check_output(["ip", "netns", "pids", name], timeout=30).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        for agent in started:
            agent.kill()
            agent.wait()
        print((folder / "log").read_text())


def reports(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(sum(RANKS))]


def test_a_link_that_is_cut_in_mid_run_fails_every_rank(namespaces, tmp_path):
    with agents(namespaces, tmp_path, "aab", "cut") as running:
        deadline = time.monotonic() + DEADLINE
        while len(list(tmp_path.glob("*.running"))) < sum(RANKS):
            assert time.monotonic() < deadline and all(agent.poll() is None for agent in running)
            time.sleep(0.05)
        time.sleep(0.5)
        ip("-n", namespaces[1], "link", "set", CABLE, "down")
        assert all(agent.wait(DEADLINE) for agent in running)
    for report in reports(tmp_path):
        assert report["paths"] == ["two-level"]
        assert report["kind"] == "PeerTimeoutError" and "all_reduce" in report["error"]
        assert report["s"] < 6 * TIMEOUT


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["aab", "aaa"])
def test_ranks_share_memory_if_they_can_whatever_their_network(namespaces, tmp_path, layout):
    with agents(namespaces, tmp_path, layout, "close") as running:
        assert not any(agent.wait(DEADLINE) for agent in running)
    for report in reports(tmp_path):
        assert (report["paths"] == ["two-level"]) == (layout == "aab")
