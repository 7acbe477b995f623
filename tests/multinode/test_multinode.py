"""What needs no second rank: who stands in for whom, and the kernels that nodes add."""

import contextlib
import threading
from collections import Counter
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symfuse
from symfuse.api.operations import INTERNAL, OPERATIONS
from symfuse.comms.barrier import Agreement
from symfuse.multinode import checkpoints, executor, fold, nccl, network
from symfuse.runtime.startup.topology import Topology
from tests import reference
from tests.comms.test_compile import GPUS
from tests.offline import offline_context
from tests.tensors import assert_same_bits, random


@pytest.mark.parametrize("sizes", [(8,) * 64, (16, 3, 1), (1, 1)])
def test_every_rank_has_one_proxy_on_each_node(sizes):
    # Ranks are dealt out to the nodes in turn.
    identities = [node for turn in range(16) for node, size in enumerate(sizes) if turn < size]
    views = [Topology.of(identities, rank) for rank in range(len(identities))]
    pairs = Counter((view.rank, proxy) for view in views for proxy in view.proxies)
    assert pairs == Counter((client, view.rank) for view in views for client in view.clients)
    for view in views[:20]:
        assert [identities[proxy] for proxy in view.proxies] == list(range(len(sizes)))
        assert view.rank in view.proxies
        assert not view.is_even or view.clients == view.proxies


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_an_average_over_more_ranks_than_a_byte_can_count(pytestconfig, dtype):
    terms = random((3, 50), dtype).to(pytestconfig.getoption("device"))
    total = reference.reduce(
        [term.cpu().float() if dtype != torch.int8 else term.cpu() for term in terms]
    )
    expected = (total.double() / 200).float() if dtype != torch.int8 else total.int() / 200
    assert_same_bits(fold.fold(terms, torch.empty_like(terms[0]), "avg", 200), expected.to(dtype))


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=[pytest.mark.slow] * (arch != "sm_90")) for arch in GPUS]
)
def test_kernels_build_without_spills(arch):
    stamps, terms = torch.empty(9, dtype=torch.int64), torch.empty(8, 4096)
    with offline_context(arch, 8) as (ctx, built):
        checkpoints.depart(ctx._executor, stamps, 1, 0)
        checkpoints.arrive(ctx._executor, stamps, 1, 0)
        ctx._executor.run(checkpoints.Seal, {"results": [terms]})
        fold.fold(terms, terms[0].bfloat16(), "avg", 24)
    assert [kernel.spilled for kernel in built] == [0] * 4
    assert "ld.global.v4" in built[-1].assembly or "global_load_dwordx4" in built[-1].assembly


@pytest.fixture
def communicator(monkeypatch):
    """An `Nccl` on the CPU, and the mock that stands for PyTorch's group."""
    group = mock.Mock()
    monkeypatch.setattr(nccl, "_new_group", lambda *_: group)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    made = nccl.Nccl(dist.HashStore(), 0, 3, torch.device("cpu"), timedelta(seconds=1))
    yield made, group
    made.abort()
    made.close()


def test_nccl_greets_each_neighbour_and_refuses_transfers_once_aborted(communicator):
    made, group = communicator
    made.connect([1, 2], 60)
    for method in (group.send, group.recv):
        assert [call.args[1] for call in method.call_args_list] == [1, 2]
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):  # As at exit.
        made.abort()
        made.close()
    group.abort.assert_called_once_with()
    with pytest.raises(RuntimeError, match="aborted"):
        made.transfer([], [])


def test_a_start_up_of_nccl_that_fails_or_never_ends_raises(communicator, monkeypatch):
    made, group = communicator
    group.allreduce.side_effect = RuntimeError("no interface")
    with pytest.raises(RuntimeError, match="no interface"):
        made.connect([1], 60)
    released = threading.Event()
    group.allreduce.side_effect = lambda _: released.wait(60)
    monkeypatch.setattr(nccl, "_START_UP", 0)
    with pytest.raises(symfuse.PeerTimeoutError, match="did not connect"):
        made.connect([1], 0.05)
    released.set()


def test_only_a_group_of_the_whole_job_keeps_nccl_on_loopback(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 16)
    assert network._on_loopback(8) == {"GLOO_SOCKET_IFNAME": "lo"}
    assert network._on_loopback(16) == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def test_every_operation_has_steps_across_nodes():
    collective = {kind for kind in (OPERATIONS | INTERNAL).values() if kind.is_collective}
    assert executor._PLANNERS.keys() - {Agreement} == collective
