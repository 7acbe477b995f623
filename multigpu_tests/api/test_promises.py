"""What every operation promises, by every algorithm."""

import contextlib
import time

import pytest
import torch

import symfuse
from multigpu_tests.calls import OPERATIONS, PATHS, Call, run_and_check
from multigpu_tests.helpers import guarded, on, output, paths, place, spread
from tests.tensors import JUNK, assert_same_bits, bits, junk


@pytest.mark.parametrize(("name", "algorithm"), PATHS)
def test_exact_and_touches_nothing_else(ctx, name, algorithm):
    call = Call(ctx, name, algorithm, rows=7)  # the last shard is short, or at 8 ranks empty
    before = paths(ctx, call.op).get(algorithm, 0)
    with contextlib.ExitStack() as guards:
        heap = algorithm == "direct"
        call.outs = [guards.enter_context(guarded(ctx, out, heap)) for out in call.outs]
        if name == "broadcast":
            call.x = call.outs[0].copy_(call.x)
        results = call()
        call.check(results)
    assert all(result is out for result, out in zip(results, call.outs, strict=False))
    assert paths(ctx, call.op)[algorithm] == before + 1
    if name != "broadcast":
        assert_same_bits(call.x, call.xs[ctx.rank])


@pytest.mark.ranks(6, 16)
@pytest.mark.parametrize("name", OPERATIONS)
def test_unusual_world_sizes(ctx, name):
    run_and_check(ctx, name, rows=7)


@pytest.mark.ranks(8)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ["reduce_scatter", "reduce_scatter_rmsnorm"])
def test_fewer_rows_than_ranks(ctx, name, rows):
    run_and_check(ctx, name, "streamed", rows=rows)


@pytest.mark.parametrize("name", spread(OPERATIONS, over=(2, 3)))
def test_no_rows(ctx, name):
    for algorithm in (None, "streamed"):
        call = Call(ctx, name, algorithm, rows=0)
        call.check(call(fresh=True))
    run_and_check(ctx, name, rows=0, heap=("x", "out"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("heap", ["x", "out"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_one_side_on_the_heap(ctx, name, heap):
    run_and_check(ctx, name, heap=(heap,))


@pytest.mark.parametrize(
    ("name", "heap"),
    [
        on(3, "all_reduce", "x"),
        on(3, "all_reduce", "out"),
        on(4, "reduce_scatter", "x"),
        on(4, "all_gather", "out"),
        on(4, "all_to_all", "out"),
        on(4, "all_gather_quant", "out"),
        on(4, "all_reduce_rmsnorm", "x"),
        on(3, "reduce_scatter_rmsnorm", "x"),
        on(3, "reduce_scatter_rmsnorm", "out"),
    ],
)
def test_direct_needs_only_one_side_on_the_heap(ctx, name, heap):
    run_and_check(ctx, name, "direct", heap=(heap,))


@pytest.mark.parametrize(("name", "algorithm"), spread(PATHS, over=(1, 3, 2, 4)))
def test_misaligned_tensors_of_odd_size(ctx, name, algorithm):
    heap = algorithm == "direct"  # which cannot be forced, as these may have to be copied
    call = Call(ctx, name, None if heap else algorithm, hidden=77)
    with contextlib.ExitStack() as guards:

        def misaligned(like):
            return guards.enter_context(guarded(ctx, like, heap, misaligned=True))

        call.x = misaligned(call.x).copy_(call.x)
        call.outs = [misaligned(out) for out in call.outs]
        call.check(call())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OPERATIONS)
def test_ranks_may_differ_in_alignment(ctx, name):
    call = Call(ctx, name)
    with guarded(ctx, call.x, misaligned=ctx.rank == 1) as x:
        call.x = x.copy_(call.x)
        call.check(call(fresh=True))


@pytest.mark.parametrize("name", spread([n for n in OPERATIONS if n != "broadcast"], over=(3, 2)))
@pytest.mark.parametrize("heap", [False, True])
def test_an_output_that_partly_overlaps_the_input(ctx, name, heap):
    call = Call(ctx, name, rows=40)
    x, out = call.x, call.outs[0]
    room = output(ctx, junk((x.nbytes + out.nbytes + 4096,), torch.uint8), heap)
    call.x = room[: x.nbytes].view(x.dtype).view(x.shape).copy_(x)
    call.outs[0] = room[4096 : 4096 + out.nbytes].view(out.dtype).view(out.shape)
    call.check(call())


@pytest.mark.parametrize("name", spread(OPERATIONS, over=(2, 3)))
@pytest.mark.parametrize("heap", [False, True])
def test_strided_tensors(ctx, name, heap):
    call = Call(ctx, name)
    call.x = place(ctx, call.x.T, heap).T
    rows, columns = call.outs[0].shape
    wide = output(ctx, junk((rows, 2 * columns), call.outs[0].dtype), heap)
    call.outs[0] = wide[:, :columns]
    call.check(call())
    assert (bits(wide[:, columns:]).view(torch.uint8) == JUNK).all()


@pytest.mark.ranks(2)
def test_later_calls_leave_results_alone(ctx):
    calls = [Call(ctx, *path, seed=seed) for seed, path in enumerate([*PATHS, *PATHS[:3]])]
    results = [call(fresh=call.algorithm != "direct") for call in calls]
    for call, result in zip(calls, results, strict=True):
        call.check(result)


@pytest.mark.parametrize("name", spread(OPERATIONS, over=(2, 3)))
def test_streams_a_tensor_through_a_small_heap(new_context, name):
    ctx = new_context(heap_size="1MiB")
    # More than the whole workspace holds, so several rounds, of which the last is short.
    rows = 301 // ctx.world_size if name == "all_to_all" else 301
    run_and_check(ctx, name, "streamed", rows=rows)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OPERATIONS[5:])
def test_rows_wider_than_a_programs_share_of_the_workspace(new_context, name):
    ctx = new_context(heap_size="16MiB", programs=32)
    run_and_check(ctx, name, rows=5, hidden=32768, dtype=torch.float32)


@pytest.mark.parametrize(("name", "algorithm"), spread(PATHS, over=(3, 2)))
def test_more_tiles_than_programs(new_context, name, algorithm):
    ctx = new_context(programs=2)
    run_and_check(ctx, name, algorithm, rows=9 if algorithm in ("packets", "relayed") else 130)


def test_barrier_holds_until_every_rank_has_arrived(ctx, tmp_path):
    if ctx.rank == ctx.world_size - 1:
        time.sleep(0.3)
    (tmp_path / str(ctx.rank)).touch()
    symfuse.barrier(ctx)
    ctx.synchronize()
    assert len(list(tmp_path.iterdir())) == ctx.world_size
