"""A context's life, its heap and its statistics."""

import gc
import os
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.calls import Call, run_and_check
from multigpu_tests.helpers import mine, per_rank
from symfuse.runtime.startup import connect, links, tuning
from symfuse.runtime.startup.smi import Ports
from tests import reference
from tests.tensors import assert_same_bits

MIB = 2**20


@pytest.mark.parametrize("world", [1, 2, 3, 8, 16])
def test_shard_range(world):
    for rows in range(40):
        stop = 0
        for rank, size in enumerate(reference.shard_sizes(rows, world)):
            start, stop = stop, stop + size
            assert symfuse.shard_range(rows, world, rank) == (start, stop)


def test_a_context_describes_its_group(ctx):
    assert (ctx.rank, ctx.world_size) == (dist.get_rank(), dist.get_world_size())
    assert symfuse.is_supported(ctx.device)


@pytest.mark.ranks(2)
def test_heap_tensors_are_aligned_and_apart(new_context):
    ctx = new_context(heap_size="4MiB")
    kinds = [
        ((3,), torch.uint8),
        ((5, 7), torch.bfloat16),
        ((0, 4), torch.int32),
        ((), torch.int64),
    ]
    tensors = [ctx.empty(shape, dtype=dtype) for shape, dtype in kinds]
    for index, tensor in enumerate(tensors):
        tensor.fill_(index + 10 * ctx.rank)
    run_and_check(ctx, "all_reduce", "streamed")
    for index, (tensor, kind) in enumerate(zip(tensors, kinds, strict=True)):
        assert (tensor.shape, tensor.dtype, tensor.device) == (*kind, ctx.device)
        assert tensor.data_ptr() % 16 == 0
        assert (tensor == index + 10 * ctx.rank).all()


@pytest.mark.ranks(1, 3)
def test_freed_memory_is_merged_and_reused(new_context):
    ctx = new_context(heap_size="4MiB")  # 3 MiB of it serve allocations
    for order in ([0, 1, 2], [2, 0, 1]):
        parts = [ctx.empty((900_000,), dtype=torch.uint8).fill_(1) for _ in order]
        for index in order:
            ctx.free(parts[index])
            assert parts[index].numel() == 0
        whole = ctx.zeros((2_700_000,), dtype=torch.uint8)
        assert not whole.any()
        ctx.free(whole)


@pytest.mark.ranks(2)
def test_an_exhausted_heap_says_so_and_keeps_working(new_context):
    ctx = new_context(heap_size="4MiB")
    first = ctx.empty((2 * MIB,), dtype=torch.uint8)
    with pytest.raises(symfuse.HeapExhaustedError, match="heap_size"):
        ctx.empty((2 * MIB,), dtype=torch.uint8)
    run_and_check(ctx, "all_reduce", "direct")
    ctx.free(first)
    assert ctx.empty((2 * MIB,), dtype=torch.uint8).numel() == 2 * MIB


@pytest.mark.ranks(2)
def test_free_takes_only_a_live_heap_tensor(ctx):
    tensor = ctx.empty((64,), dtype=torch.float32)
    for stranger in (torch.ones(64, device=ctx.device), tensor[8:]):
        with pytest.raises(ValueError, match="free"):
            ctx.free(stranger)
    ctx.free(tensor)
    run_and_check(ctx, "all_reduce")


@pytest.mark.ranks(2)
def test_a_heap_tensor_outlives_its_context(ctx):
    with symfuse.Context(device=ctx.device, heap_size="4MiB", timeout=60) as brief:
        xs = per_rank(brief, (5, 576))
        x = mine(brief, xs, heap=True)
        view = symfuse.all_reduce(x, brief, out=x)[1:]
    del brief, x
    gc.collect()
    with symfuse.Context(device=ctx.device, heap_size="4MiB", timeout=60) as successor:
        successor.zeros((2 * MIB,), dtype=torch.uint8)  # would take its place, were it released
    assert_same_bits(view, reference.reduce(xs)[1:])
    assert_same_bits(symfuse.all_gather(view.fill_(1), ctx), torch.ones(8, 576).bfloat16())


@pytest.mark.ranks(2)
def test_a_closed_context_refuses_work(new_context):
    ctx = new_context()
    call = Call(ctx, "all_reduce")
    ctx.close()
    ctx.close()
    for use in (call, lambda: symfuse.barrier(ctx), lambda: ctx.empty((4,), dtype=torch.float32)):
        with pytest.raises((symfuse.SymfuseError, ValueError), match="closed"):
            use()


@pytest.mark.ranks(2)
def test_stats_count_calls_bytes_and_paths(new_context):
    ctx = new_context()
    assert ctx.stats() == {}
    for algorithm in ("packets", "streamed", "streamed"):
        run_and_check(ctx, "all_reduce", algorithm, rows=5, hidden=576)
    earlier = ctx.stats()
    symfuse.barrier(ctx)
    paths = {"packets": 1, "streamed": 2}
    assert earlier == {"all_reduce": {"calls": 3, "bytes": 3 * 5 * 576 * 2, "paths": paths}}
    assert ctx.stats()["barrier"]["calls"] == 1


@pytest.mark.ranks(4)
def test_tensor_and_pipeline_groups_do_not_cross_talk(new_context):
    rank = dist.get_rank()
    tensor_group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    pipeline_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    tensor = new_context(tensor_group, programs=4)
    pipeline = new_context(pipeline_group, programs=4)
    assert (tensor.rank, pipeline.rank) == (rank % 2, rank // 2)
    calls = []
    for algorithm in ("packets", "direct", "streamed"):
        calls.append(Call(tensor, "all_reduce", algorithm, seed=rank // 2))
        calls.append(Call(pipeline, "broadcast", algorithm, seed=2 + rank % 2))
    for call, results in [(call, call()) for call in calls]:
        call.check(results)


@pytest.mark.ranks(2)
def test_two_contexts_on_one_group(new_context):
    first, second = new_context(programs=4), new_context(programs=4)
    run_and_check(first, "all_reduce", seed=1)
    calls = [Call(ctx, "all_reduce", seed=seed) for seed, ctx in enumerate([second, first, second])]
    calls[0].x = mine(first, calls[0].xs, heap=True)  # to `second`, an ordinary tensor
    for call, results in [(call, call()) for call in calls]:
        call.check(results)


@pytest.mark.ranks(2)
def test_all_ranks_follow_rank_zeros_tuning_table(ctx, new_context, tmp_path):
    with mock.patch.dict(os.environ, SYMFUSE_TUNING_DIR=str(tmp_path / str(ctx.rank))):
        steps = [(0, "streamed"), (64, "packets")] if ctx.rank == 0 else [(0, "packets")]
        tuning.save(ctx._hardware, ctx.world_size, {"all_reduce/ordinary": steps})
        tuned = new_context()
    for count in (8, 8, 16):
        assert (symfuse.all_reduce(torch.ones(count, device=ctx.device), tuned) == 2).all()
    assert tuned.stats()["all_reduce"]["paths"] == {"streamed": 2, "packets": 1}


@pytest.mark.ranks(2)
def test_ranks_on_separate_gpus_agree_on_their_links(new_context):
    rank = dist.get_rank()
    own = Future()
    own.set_result(Ports(f"bus {rank}", 32 >> rank, 0, "NVLink", {}))
    provider_for = connect.provider_for

    def on_its_own_gpu(*args):
        provider = provider_for(*args)
        provider.identity = f"GPU {rank}"
        return provider

    with (
        mock.patch.object(connect, "provider_for", on_its_own_gpu),
        mock.patch.object(links, "ask", lambda _: own),
    ):
        assert new_context(programs=2)._executor.comm.links == ("PCIe", 16)


@pytest.mark.ranks(8)
def test_more_programs_get_staging_buffers_as_large_as_an_h100s(new_context):
    for programs, workspace in (132, 64 * MIB), (304, 154_553_856):
        with mock.patch.object(connect, "_budget", return_value=programs):
            comm = new_context()._executor.comm
        assert (comm.programs, comm.slot_bytes) == (programs, 31744)
        assert comm.heap.workspace.nbytes == workspace
        assert len(comm.heap.addresses) - workspace == 192 * MIB
