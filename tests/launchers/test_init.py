"""`init` in one process: who owns the process group, and what a failed start leaves behind."""

import os
import socket
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

import symfuse
from symfuse.launchers import rendezvous
from symfuse.launchers.discovery import Placement

pytestmark = pytest.mark.tooling


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(rendezvous, "_connections", {})
    before = dict(os.environ)
    yield
    monkeypatch.undo()
    assert not dist.is_initialized()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == before.get("GLOO_SOCKET_IFNAME")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def become_rank_0_of_2(monkeypatch, port):
    variables = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def test_a_group_of_its_own_goes_with_the_context():
    for _ in range(2):
        with symfuse.init(device="cpu") as ctx:
            assert (ctx.rank, ctx.world_size, dist.get_world_size()) == (0, 1, 1)
            group = weakref.ref(ctx.group)
        assert not dist.is_initialized()
        assert group() is None


@pytest.mark.parametrize("first", [0, 1])
def test_a_group_of_its_own_lives_until_its_last_context_closes(first):
    contexts = [symfuse.init(device="cpu") for _ in range(2)]
    contexts.pop(first).close()
    dist.barrier(contexts[0].group)
    assert dist.is_initialized()
    contexts[0].close()
    assert not dist.is_initialized()


def test_the_users_group_stays():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD
    symfuse.init(device="cpu").close()
    assert dist.group.WORLD is group
    dist.destroy_process_group()


def test_the_user_may_destroy_the_group_first():
    with symfuse.init(device="cpu"):
        dist.destroy_process_group()
    assert not dist.is_initialized()


@pytest.mark.parametrize("arguments", [{"heap_size": "lots"}, {"timeout": 0}, {"device": "gpu"}])
def test_a_refused_call_leaves_no_group(arguments):
    with pytest.raises(ValueError, match=r"lots|timeout|gpu"):
        symfuse.init(**{"device": "cpu", **arguments})
    assert not dist.is_initialized()


def test_a_missing_master_is_named(monkeypatch):
    become_rank_0_of_2(monkeypatch, port="")
    with pytest.raises(ValueError, match="MASTER_PORT is unset"):
        symfuse.init(device="cpu")


def test_a_busy_port_is_named(monkeypatch, listener):
    port = listener.getsockname()[1]
    become_rank_0_of_2(monkeypatch, port)
    with pytest.raises(OSError, match=f"cannot listen on port {port}; set MASTER_PORT"):
        symfuse.init(device="cpu")


def test_an_absent_rank_is_named_and_awaited_on_loopback(monkeypatch, listener):
    port = listener.getsockname()[1]
    listener.close()
    become_rank_0_of_2(monkeypatch, port)
    with pytest.raises(symfuse.PeerTimeoutError, match=r"waiting for ranks \[1\]"):
        symfuse.init(device="cpu", timeout=0.5)
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listening = {local for _, local, _, state, *_ in sockets if state == "0A"}
    assert f"0100007F:{port:04X}" in listening


def meet():
    """Two ranks, each of them a thread."""

    def attend(rank):
        placement = Placement("torchrun", "master", rank, 2, rank)
        with rendezvous.meeting(placement, 60) as store:
            return rendezvous.roll_call(store, placement, {"rank": str(rank)})

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(attend, range(2))) == [[{"rank": "0"}, {"rank": "1"}]] * 2


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_ranks_meet_over_ipv6(monkeypatch, host):
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6) as free:
            become_rank_0_of_2(monkeypatch, free.getsockname()[1])
    except OSError:
        pytest.skip("this node has no IPv6")
    monkeypatch.setenv("MASTER_ADDR", host)
    meet()


@pytest.mark.parametrize("own_port", [False, True])
def test_rank_0_serves_unless_torchrun_does(monkeypatch, listener, own_port):
    port = listener.getsockname()[1]
    become_rank_0_of_2(monkeypatch, port)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    if own_port:
        listener.close()
    else:
        agent = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    meet()
    assert sum(connection.serves for connection in rendezvous._connections.values()) == own_port
    assert own_port or agent.num_keys() > 4


def test_a_process_that_was_alone_can_join_a_job(monkeypatch, listener):
    symfuse.init(device="cpu").close()
    become_rank_0_of_2(monkeypatch, listener.getsockname()[1])
    listener.close()
    meet()


def test_mpi_without_mpi4py_says_what_to_install(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"Open MPI.*pip install mpi4py"):
        symfuse.init(device="cpu")
