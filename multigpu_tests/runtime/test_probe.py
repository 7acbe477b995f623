"""Peer access that is reported and does not work: all ranks find out, and fall back together."""

import contextlib
import gc
import logging
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.backends import calls, symfuse_group
from multigpu_tests.census import holdings, wait_until
from multigpu_tests.helpers import mine, paths, per_rank
from multigpu_tests.nodes import spanning
from symfuse.integrations import contexts
from symfuse.integrations.serving.server import Server
from symfuse.runtime.memory.cpu import CpuProvider
from symfuse.runtime.memory.gpu import GpuProvider
from symfuse.runtime.startup import probe, topology
from tests import reference
from tests.tensors import assert_same_bits


@contextlib.contextmanager
def on_rank(rank, method, replacement):
    """There, a provider's method is `replacement(original, provider, *arguments)`."""

    def patched(kind):
        original = getattr(kind, method)
        return mock.patch.object(kind, method, lambda *args: replacement(original, *args))

    with contextlib.ExitStack() as patches:
        for kind in (CpuProvider, GpuProvider) if dist.get_rank() == rank else ():
            patches.enter_context(patched(kind))
        yield


def refusing_handles(rank):
    def attach(*_):
        raise symfuse.SymfuseError("cuIpcOpenMemHandle failed with CUDA_ERROR_TOO_MANY_PEERS")

    return on_rank(rank, "attach", attach)


def going_astray(rank, accesses):
    """These of the rank's accesses, counted from 0, reach memory of its own instead.

    It has two for each rank that it stamps, itself first; then two for each peer whose stamp it
    checks; then two for each peer that it reads.
    """
    made = []

    def view(original, provider, address, nbytes):
        made.append(real := original(provider, address, nbytes))
        return torch.zeros_like(real) if len(made) - 1 in accesses else real

    return on_rank(rank, "view", view)


def assert_falls_back(ctx, why):
    assert ctx._obstacle == why
    xs = per_rank(ctx, (2, 8))
    assert_same_bits(symfuse.all_reduce(mine(ctx, xs), ctx), reference.reduce(xs))
    assert paths(ctx, "all_reduce") == {ctx._executor.nodes.backend: 1}


@pytest.mark.ranks(2)
def test_a_handle_that_does_not_open(new_context):
    with (
        refusing_handles(1),
        mock.patch.object(logging.getLogger("symfuse.hosts"), "warning") as log,
    ):
        ctx = new_context()
    why = (
        "rank 1 could not open the memory of rank 0 (cuIpcOpenMemHandle failed with "
        "CUDA_ERROR_TOO_MANY_PEERS); rank 0 did not get what rank 1 wrote to it"
    )
    assert_falls_back(ctx, why)
    assert sum(why in call.args[1] for call in log.mock_calls) == (ctx.rank == 0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("accesses", "why"),
    [
        (
            range(2, 6),
            "; ".join(f"rank {rank} did not get what rank 1 wrote to it" for rank in (0, 2)),
        ),
        ([4], "rank 2 did not get what rank 1 wrote to it"),
        ([5], "rank 2 did not get what rank 1 wrote to it"),
        ([12], "rank 1 read wrong data from rank 2"),
    ],
    ids=["all writes", "one pair's data", "one pair's flag", "one pair's reads"],
)
def test_accesses_that_do_not_arrive(new_context, accesses, why):
    with going_astray(1, accesses):
        ctx = new_context(heap_size="1MiB")
    assert_falls_back(ctx, why)


@pytest.mark.ranks(2)
def test_ranks_that_neither_proc_nor_a_socket_joins(new_context):
    def own():
        return str(dist.get_rank())

    with mock.patch.multiple(topology, user_identity=own, network_identity=own):
        ctx = new_context(heap_size="1MiB")
    lack = "shares neither a user namespace nor a network namespace with rank"
    assert_falls_back(ctx, f"rank 0 {lack} 1; rank 1 {lack} 0")


@contextlib.contextmanager
def hanging(method):
    released = threading.Event()

    def hang(original, *args):
        released.wait(120)
        return original(*args)

    with on_rank(1, method, hang):
        try:
            yield
        finally:
            released.set()


def impatient():
    return mock.patch.object(probe, "PATIENCE", 0.2 if dist.get_rank() == 1 else probe.PATIENCE)


@pytest.mark.ranks(2)
def test_a_driver_that_hangs(new_context):
    with impatient(), hanging("attach"):
        ctx = new_context(heap_size="1MiB")
        assert_falls_back(
            ctx,
            "rank 1 did not reach its peers' memory within 0.2 s; "
            "rank 0 did not get what rank 1 wrote to it",
        )
    wait_until(lambda: all(thread.name != "symfuse-probe" for thread in threading.enumerate()))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_device_that_the_probe_leaves_stuck_is_an_error_on_all_ranks(new_context):
    with (
        impatient(),
        hanging("attach"),
        hanging("synchronize"),
        pytest.raises(symfuse.SymfuseError, match="no longer works, after rank 1 did not reach"),
    ):
        new_context(heap_size="1MiB", timeout=6)
    assert new_context(heap_size="1MiB")._obstacle == ""


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_of_several_nodes_only_the_one_that_fails_is_divided(new_context):
    with refusing_handles(3):
        ctx = spanning(new_context, "abab")
    assert ctx._executor.group.topology.nodes == ((0, 2), (1,), (3,))
    assert ctx._obstacle.startswith(
        "among ranks [1, 3], counted from 0 here, rank 1 could not open"
    )
    x = torch.full((8,), 1.0 + ctx.rank, device=ctx.device)
    assert symfuse.all_reduce(x, ctx).tolist() == [10] * 8


@pytest.mark.ranks(2)
def test_the_backend_falls_back_and_says_why_once(ctx):
    if ctx._ranks_per_gpu > 1:
        pytest.skip("its fallback is NCCL, which refuses ranks that share a GPU")
    x = torch.ones(4, device=ctx.device)
    with (
        going_astray(0, [2]),
        mock.patch.object(contexts, "_logger") as logger,
        symfuse_group(ctx) as group,
    ):
        for _ in range(2):
            dist.all_reduce(x, group=group)
        assert x.tolist() == [4] * 4 and calls(group) == ({}, {"all_reduce": 2})
    reasons = [call.args[1] for call in logger.warning.mock_calls]
    assert reasons == ["rank 1 did not get what rank 0 wrote to it"] * (ctx.rank == 0)


@pytest.mark.ranks(2)
def test_a_plugin_leaves_the_group_to_its_engine_and_keeps_nothing(ctx):
    server = Server("Engine 1.0", logger := mock.Mock(logging.Logger))
    gc.collect()
    before = holdings()
    with going_astray(0, [3]):
        assert server.open(dist.group.WORLD, ctx.device, "tp:0", max_rows=2) is None
    said = [call.args[0] % call.args[1:] for call in logger.warning.mock_calls]
    line = "symfuse does not serve group tp:0: rank 1 did not get what rank 0 wrote to it"
    assert said == [line] * (ctx.rank == 0)
    gc.collect()
    assert holdings() == before


@pytest.mark.gpu
@pytest.mark.ranks(2, 8)
def test_the_probe_passes_and_touches_the_peers_own_memory(new_context):
    ctx = new_context()
    assert ctx._obstacle == ""
    comm = ctx._executor.comm
    for address in comm.heaps:
        view = comm.provider.view(address, 256)
        assert (view.data_ptr(), view.device) == (address, ctx.device)
