"""Tensors from the pool are accessed in place, wherever they lie and whichever ranks have them."""

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.calls import ALGORITHMS, Call
from multigpu_tests.comms.test_races import repeats, run_out_of_step
from multigpu_tests.helpers import on, paths, spread
from symfuse.comms.schedule import Schedule
from symfuse.fused import rows
from symfuse.runtime.memory.heap import HeapSize
from tests.tensors import JUNK

ROUTED = [name for name, algorithms in ALGORITHMS.items() if "direct" in algorithms]


def pooled(ctx, tensor, shift=0):
    """A copy that lies `shift` vectors past where the pool would put it."""
    room = ctx._executor.heap.lend(tensor.nbytes + 4096)[16 * shift :][: tensor.nbytes]
    return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def call_in_pool(ctx, name, *, x, out, shift=0, **options):
    """By the kernel that has the two routes, whatever the size."""
    offers = {"reduce_scatter": x, "all_reduce_rmsnorm": x, "broadcast": x}
    offers |= dict.fromkeys(["all_gather", "all_to_all", "all_gather_quant"], out)
    call = Call(
        ctx, name, "direct" if offers.get(name, x or out) else "streamed", heap=(), **options
    )
    if x:
        call.x = pooled(ctx, call.x, shift)
    if name == "broadcast":
        call.outs = [call.x]
    elif out:
        call.outs = [pooled(ctx, it, shift * (2 + i)) for i, it in enumerate(call.outs)]
    return call


@pytest.mark.parametrize("name", spread(ROUTED, over=(2, 3)))
@pytest.mark.parametrize("differ", [False, True])
def test_nothing_passes_the_staging_buffers(new_context, name, differ):
    ctx = new_context(heap_size="8MiB", programs=2)
    call = call_in_pool(ctx, name, x=True, out=True, shift=differ * ctx.rank, rows=11)
    workspace = ctx._executor.heap.workspace.fill_(JUNK)
    ctx.synchronize()
    dist.barrier()
    call.check(call())
    staged = int((workspace != JUNK).sum())
    # That norm hands out its sums through them, but not the terms.
    assert staged <= (call.x.nbytes if name == "all_reduce_rmsnorm" else 0)
    assert paths(ctx, name) == {"direct": 1}


@pytest.mark.parametrize("name", [*spread(ROUTED, over=(3, 2)), on(8, "all_reduce", slow=True)])
def test_only_some_ranks_use_the_pool(new_context, name):
    ctx = new_context(heap_size="8MiB", programs=2)
    first, last = ctx.rank == 0, ctx.rank == ctx.world_size - 1
    placements = [(first, first), (not first, True), (True, not last), (last, first)]
    calls = [
        call_in_pool(ctx, name, x=x, out=out, shift=ctx.rank, rows=(3, 9)[seed % 2], seed=seed)
        for seed, (x, out) in enumerate(placements * repeats(ctx))
    ]
    run_out_of_step(ctx, calls)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "all_gather"])
def test_several_rounds_with_one_rank_in_the_pool_or_both(new_context, name):
    ctx = new_context(heap_size=HeapSize(8 << 20, 128 << 10), programs=1)
    for inside in (ctx.rank == 1, True):
        call = call_in_pool(ctx, name, x=inside, out=inside, shift=ctx.rank, rows=130)
        call.check(call())


@pytest.mark.ranks(2)
def test_a_wider_tile_for_the_pool_leaves_the_chunks_alone(new_context):
    ctx = new_context(heap_size="32MiB", programs=2)
    call = Call(ctx, "reduce_scatter_rmsnorm", rows=18, hidden=8192)
    call.x = pooled(ctx, call.x) if ctx.rank else call.x
    call.check(call())


@pytest.mark.ranks(2)
def test_ranks_that_divide_their_rows_differently_fail(new_context, monkeypatch):
    ctx = new_context(heap_size="32MiB", programs=2)
    monkeypatch.setattr(rows, "balanced", lambda longest, *_, **__: Schedule(5 + ctx.rank, longest))
    with pytest.raises(symfuse.MismatchError):
        Call(ctx, "reduce_scatter_rmsnorm", "streamed", rows=18)()
        ctx.synchronize()
    with pytest.raises(symfuse.MismatchError):
        ctx.pool()


@pytest.mark.ranks(2)
def test_an_all_to_all_in_place_is_not_pushed(new_context):
    ctx = new_context(heap_size="32MiB", programs=2)
    call = Call(ctx, "all_to_all", rows=400)
    x = pooled(ctx, call.x)
    call.check([symfuse.all_to_all(x, ctx, out=x)])
    assert paths(ctx, "all_to_all") == {"streamed": 1}


@pytest.mark.ranks(3)
def test_the_choice_of_algorithm_ignores_the_pool(new_context):
    ctx = new_context(heap_size="32MiB", programs=2)
    for count in (1, 30, 1000):
        call = Call(ctx, "all_reduce", rows=count)
        call.x = pooled(ctx, call.x) if ctx.rank else call.x
        call.check(call())
    assert paths(ctx, "all_reduce")["direct" if ctx.rank else "streamed"] >= 1


@pytest.mark.ranks(2)
def test_a_new_output_in_the_pool_is_pushed_to(new_context):
    ctx = new_context(heap_size="128MiB", programs=2)
    call = Call(ctx, "all_gather", rows=400)
    workspace = ctx._executor.heap.workspace.fill_(JUNK)
    ctx.synchronize()
    dist.barrier()
    with ctx.pool():
        results = call(fresh=True)
    call.check(results)
    assert torch.all(workspace == JUNK)
