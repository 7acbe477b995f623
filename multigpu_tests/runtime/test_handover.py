"""Handing NCCL the calls at which it is faster. On the CPU, Gloo stands in for it.

Ranks that share a GPU need NCCL 2.30: see multigpu_tests/nodes.py.
"""

import contextlib
import gc
import os
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.backends import symfuse_group
from multigpu_tests.census import holdings
from multigpu_tests.integrations.test_serving import as_a_replay
from multigpu_tests.runtime.test_faults import SHORT, assert_faults, assert_poisoned
from multigpu_tests.runtime.test_lost_ranks import die
from symfuse import MismatchError, PeerTimeoutError, SymfuseError
from symfuse.integrations.contexts import close_context, open_context
from symfuse.multinode import handover
from symfuse.runtime.calls import Request
from symfuse.runtime.startup import tuning
from tests.offline import offline_context

LARGE = 1024  # Elements of fp32, from which NCCL wins.
TABLE = {f"{op}/library": [(0, "symfuse"), (4 * LARGE, "nccl")] for op in handover.OPERATIONS}


@contextlib.contextmanager
def tuned(ctx, folder, setting="1", table=TABLE):
    variables = {"SYMFUSE_TUNING_DIR": str(folder), "SYMFUSE_NCCL_HANDOVER": setting}
    with mock.patch.dict(os.environ, variables):
        if ctx.rank == 0:
            tuning.save(ctx._hardware, ctx.world_size, table)
        yield


def library_of(ctx):
    if ctx.device.type == "cuda" and not ctx._executor.comm.nccl:
        pytest.skip("NCCL does not serve ranks that share a GPU: see multigpu_tests/nodes.py")
    return "gloo" if ctx.device.type == "cpu" else "nccl"


@contextlib.contextmanager
def handing_over(ctx, folder):
    """A context as the plugins have it, which has made such a call."""
    library_of(ctx)
    with tuned(ctx, folder):
        own = open_context(dist.group.WORLD, ctx.device, 60, "4MiB")
    try:
        symfuse.all_reduce(ramp(ctx, LARGE), own)
        own.synchronize()
        dist.barrier()
        yield own
    finally:
        with contextlib.suppress(SymfuseError):
            close_context(own)


def ramp(ctx, *shape, rank=None):
    """Whole numbers, whose sum is the same in any order."""
    values = torch.arange(torch.Size(shape).numel(), device=ctx.device).view(shape) % 251
    return (values * (1 + (ctx.rank if rank is None else rank))).float()


def handed(stats, library):
    return {op: entry["paths"][library] for op, entry in stats.items() if library in entry["paths"]}


@pytest.mark.ranks(2)
def test_large_calls_go_to_the_library_and_give_the_kernels_results(ctx, tmp_path):
    x, weight = ramp(ctx, 4, LARGE // 2), ramp(ctx, LARGE // 2, rank=0)

    def program(on):
        norm = symfuse.all_reduce_rmsnorm(x, weight, on, residual=x * 0 + 1)
        gathered, scattered = torch.cat([x, x]), x.clone()
        return [
            *(symfuse.all_reduce(x.t(), on), symfuse.all_reduce(y := x.clone(), on, out=y)),
            *(norm.values, norm.residual),
            symfuse.reduce_scatter(x, on, dim=1),
            symfuse.reduce_scatter(scattered, on, out=scattered.chunk(2)[ctx.rank]),
            symfuse.all_gather(x.to(torch.int16), on, dim=1),
            symfuse.all_gather(gathered.chunk(2)[ctx.rank], on, out=gathered),
            symfuse.all_gather((shifted := torch.cat([x, -x]))[1:5], on, out=shifted),
        ]

    with handing_over(ctx, tmp_path) as own:
        for ours, theirs in zip(program(ctx), program(own), strict=True):
            assert torch.equal(ours, theirs)
        counts = {"all_reduce": 3, "all_reduce_rmsnorm": 1, "reduce_scatter": 2, "all_gather": 3}
        assert handed(own.stats(), library_of(ctx)) == counts
    assert torch.equal(x, ramp(ctx, 4, LARGE // 2))


@pytest.mark.ranks(2)
def test_other_calls_stay_and_nothing_is_left_behind(ctx, tmp_path):
    def census():
        gc.collect()
        return holdings(), sum(it.name == "symfuse-handover" for it in threading.enumerate())

    before, x = census(), ramp(ctx, LARGE)
    with handing_over(ctx, tmp_path) as own:
        symfuse.all_reduce(x[1:], own)
        symfuse.all_reduce(x, own, op="max")
        symfuse.all_reduce(x.int(), own)
        symfuse.all_reduce(x, own, algorithm="streamed")
        symfuse.all_reduce(x, own, quant="int8_per_token")
        symfuse.reduce_scatter(x, own, sizes=[LARGE - 8, 8])
        assert handed(own.stats(), library_of(ctx)) == {"all_reduce": 1}
    del own
    assert census() == before


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_backend_hands_over_only_if_asked(ctx, tmp_path, setting):
    library, x = library_of(ctx), ramp(ctx, LARGE)
    with tuned(ctx, tmp_path, setting), symfuse_group(ctx) as group:
        dist.all_reduce(x, group=group)
        assert torch.equal(x, ramp(ctx, LARGE, rank=2))
        assert handed(symfuse.group_stats(group), library).get("all_reduce", 0) == int(setting)


@pytest.mark.ranks(2)
def test_nothing_is_handed_over_while_the_library_coalesces(ctx, tmp_path):
    library, x = library_of(ctx), ramp(ctx, LARGE)
    with tuned(ctx, tmp_path), symfuse_group(ctx) as group:
        dist.all_reduce(x.clone(), group=group)
        with mock.patch.object(type(group.fallback), "is_coalescing", True):
            dist.all_reduce(x, group=group)
        assert torch.equal(x, ramp(ctx, LARGE, rank=2))
        assert handed(group.ctx.stats(), library) == {"all_reduce": 1}
        if ctx._ranks_per_gpu == 1:  # Or else the fallback is Gloo.
            assert handed(symfuse.group_stats(group), library) == {"all_reduce": 2}


@pytest.mark.ranks(2)
def test_a_setting_that_cannot_apply_is_named(ctx, tmp_path):
    def start():
        return open_context(dist.group.WORLD, ctx.device, 60, "1MiB")

    with tuned(ctx, tmp_path, "yes"), pytest.raises(ValueError, match="must be 0 or 1, got 'yes'"):
        start()
    with tuned(ctx, tmp_path, str(ctx.rank)), pytest.raises(MismatchError, match="on SYMFUSE_NCCL"):
        start()
    with tuned(ctx, tmp_path, table={}), mock.patch.object(handover, "_logger") as logger:
        close_context(start())
    said = ["no comparison with NCCL" in call.args[2] for call in logger.warning.mock_calls]
    assert said == [True] * (ctx.rank == 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("other", [8, 2 * LARGE], ids=["one stays", "both go"])
def test_ranks_still_compare_each_call(ctx, tmp_path, other):
    x = ramp(ctx, other if ctx.rank else LARGE)
    with handing_over(ctx, tmp_path) as own:
        message = assert_faults(own, MismatchError, lambda: symfuse.all_reduce(x, own, out=x))
    assert f"algorithm={library_of(ctx)}" in message
    assert_poisoned([x])


def in_place_of_the_library(own, action):
    """On rank 1, between the barrier and NCCL."""
    if own.rank == 0:
        return contextlib.nullcontext()
    return mock.patch.object(own._executor._network, "run", lambda _: action())


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_rank_that_stalls_within_the_library_times_out(ctx, tmp_path):
    x = ramp(ctx, LARGE)
    with handing_over(ctx, tmp_path) as own:
        if ctx.rank == 0:
            own._executor.comm.status.timeout = SHORT
        with in_place_of_the_library(own, dist.barrier):
            message = assert_faults(
                own, PeerTimeoutError, lambda: symfuse.all_reduce(x, own, out=x)
            )
        if ctx.rank == 0:
            dist.barrier()
            assert "rank 0 waited 2 s for NCCL in call 2, all_reduce(" in message
    assert_poisoned([x])


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.kills_rank(1)
def test_a_rank_that_dies_within_the_library_is_named(ctx, tmp_path):
    x = ramp(ctx, LARGE)
    with handing_over(ctx, tmp_path) as own, in_place_of_the_library(own, die):
        message = assert_faults(own, PeerTimeoutError, lambda: symfuse.all_reduce(x, own, out=x))
    assert "rank 1 died, and rank 0 waited in call 2, all_reduce(" in message
    assert_poisoned([x])


@pytest.mark.ranks(2)
def test_what_an_aborted_library_leaves_becomes_nan_without_the_host(ctx, tmp_path):
    x = ramp(ctx, LARGE)
    with handing_over(ctx, tmp_path) as own:
        status = own._executor.comm.status

        def abort(_):
            if ctx.device.type == "cuda":
                torch.cuda.synchronize()
            dist.barrier()  # Both have passed the first kernel.
            status.abandon(KeyError("lost"))

        with (
            mock.patch.object(own._executor._network, "run", abort),
            mock.patch.object(own._executor, "_interprets", False),
        ):
            assert_poisoned([symfuse.all_reduce(x, own)])


@pytest.mark.ranks(2)
def test_closing_has_a_deadline_when_the_abort_stops_nothing(ctx, tmp_path):
    released, kept = threading.Event(), []
    with (
        mock.patch.multiple(
            handover, _DEVICE_PATIENCE=0.1, _never_released=kept, _logger=mock.Mock()
        ),
        handing_over(ctx, tmp_path) as own,
    ):
        comm = own._executor.comm
        stuck = mock.Mock(synchronize=lambda: released.wait(120))
        own._executor._comm = replace(comm, device=torch.device("cuda"), provider=stuck)
        comm.status.abandon(KeyError("lost"))
        with pytest.raises(SymfuseError, match="lost"):
            own.synchronize()
    released.set()
    assert len(kept) == 1 and not own._executor.is_open()
    comm.mappings.close()


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
def test_a_first_call_of_its_size_can_be_captured(ctx, tmp_path):
    x, total = ramp(ctx, 1 << 22), sum(range(ctx.world_size + 1))
    with handing_over(ctx, tmp_path) as own:
        result = as_a_replay(own, lambda: symfuse.all_reduce(x, own))
        assert torch.equal(result, ramp(ctx, 1 << 22, rank=total - 1).cpu())
        assert handed(own.stats(), "nccl") == {"all_reduce": 2}


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_the_kernels_around_the_library_build(arch):
    class Around(Request):
        name = "around"

        def plan(self, plan, outputs):
            for kernel in (handover._enter_kernel, handover._leave_kernel):
                plan.launch(kernel, 1, threads=handover._THREADS)

    with offline_context(arch, 8) as (ctx, built):
        ctx._executor.run(Around, {})
    assert [kernel.spilled for kernel in built] == [0, 0]
