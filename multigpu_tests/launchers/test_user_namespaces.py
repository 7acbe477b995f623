"""Ranks in user namespaces of their own, as Apptainer starts them."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from multigpu_tests.launchers.test_launchers import ROOT, start

pytestmark = pytest.mark.tooling

OWN_USERS = ["unshare", "--user", "--map-root-user"]

JOB = """
import json, os, sys
import torch, torch.distributed as dist
import symfuse
from multigpu_tests.census import open_files, wait_until

rank, size, store, device = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
group = dist.ProcessGroup(dist.FileStore(store), rank, size)
before = sum("socket:" in name for name in open_files())
try:
    ctx = symfuse.Context(group, heap_size="1MiB", device=device, timeout=120)
except symfuse.SymfuseError as error:
    print(json.dumps({"error": f"{type(error).__name__}: {error}"}))
    sys.exit()
sockets = sum("socket:" in name for name in open_files()) - before
gathered = symfuse.all_gather(torch.tensor([rank], device=device), ctx).tolist()
paths, everyone = [*ctx.stats()["all_gather"]["paths"]], ctx.survivors()
symfuse.barrier(ctx)
ctx.synchronize()
report = {"gathered": gathered, "paths": paths, "sockets": sockets * (device == "cpu")}
if rank == size - 1:
    print(json.dumps(report), flush=True)
    wait_until(lambda: group.get_group_store().check(["all were alive"]))
    os._exit(0)
assert everyone == [*range(size)]
if group.get_group_store().add("counted", 1) == size - 1:
    group.get_group_store().set("all were alive", "")
wait_until(lambda: size - 1 not in ctx.survivors())
ctx.close()
print(json.dumps(report))
"""


@pytest.fixture
def run_ranks(tmp_path, pytestconfig):
    """Each rank has its own prefix to its command line."""
    try:
        subprocess.run([*OWN_USERS, "true"], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("may not make user namespaces here")

    def run(*prefixes):
        rest = [str(len(prefixes)), str(tmp_path / "store"), pytestconfig.getoption("device")]
        variables = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
        with contextlib.ExitStack() as ranks:
            commands = [
                [*prefix, sys.executable, "-c", JOB, str(rank), *rest]
                for rank, prefix in enumerate(prefixes)
            ]
            processes = [
                ranks.enter_context(start(it, variables, stdout=subprocess.PIPE)) for it in commands
            ]
            return [json.loads(process.communicate(timeout=240)[0]) for process in processes]

    return run


@pytest.mark.parametrize(
    "prefixes",
    [[OWN_USERS] * 2, pytest.param([[], [], OWN_USERS], marks=pytest.mark.slow)],
    ids=["each its own", "only one"],
)
def test_they_share_memory_and_see_each_other_die(run_ranks, prefixes):
    report = {"gathered": [*range(len(prefixes))], "paths": ["packets"], "sockets": 0}
    assert run_ranks(*prefixes) == [report] * len(prefixes)


@pytest.mark.slow
def test_a_namespace_that_cannot_tell_users_apart_is_refused_on_all_ranks(run_ranks):
    for report in run_ranks(OWN_USERS, ["unshare", "--user"]):
        assert report["error"].startswith("UnsupportedDeviceError")
        assert "one user whom each namespace maps" in report["error"]
