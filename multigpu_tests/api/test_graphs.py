"""CUDA graphs and streams."""

import gc

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.calls import PATHS, Call
from multigpu_tests.helpers import delay, mine, per_rank, place
from tests import reference
from tests.formats import STATIC, as_quant, assert_same_quantized
from tests.tensors import JUNK, assert_same_bits, random

pytestmark = pytest.mark.gpu


def warm(calls):
    """Compile and load the kernels, which may synchronise, and leave the calls as they were."""
    for seed, call in enumerate(calls):
        call.check(call())
        reset(call, seed)
    return calls


def reset(call, seed):
    for out in call.outs:
        out.view(torch.uint8).fill_(JUNK)
    call.refill(seed)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def check_replays(ctx, paths):
    calls = warm([Call(ctx, *path) for path in paths])
    eager = [Call(ctx, "all_reduce", algorithm) for algorithm in ("packets", "streamed")]
    graph, results = capture(lambda: [call(fresh=call.algorithm != "direct") for call in calls])
    for replay in range(3):
        graph.replay()
        for call, result in zip(calls, results, strict=True):
            call.check(result)
            reset(call, seed=50 + replay)
        for call in eager[replay:]:  # two calls, one, none: both parities of the packet buffers
            call.check(call())


@pytest.mark.ranks(1, 2, 3, 8)
def test_every_operation_replays_with_eager_calls_between(ctx):
    check_replays(ctx, PATHS)


@pytest.mark.ranks(2)
def test_replay_with_expandable_segments(ctx):
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        probe = torch.empty(2**27, dtype=torch.uint8, device=ctx.device)
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        check_replays(ctx, PATHS)
        del probe
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


@pytest.mark.ranks(2)
def test_a_contexts_first_call_may_be_captured(ctx, new_context):
    warm([Call(ctx, "reduce_scatter_rmsnorm")])
    call = Call(new_context(), "reduce_scatter_rmsnorm")
    graph, results = capture(call)
    graph.replay()
    call.check(results)


@pytest.mark.ranks(2)
def test_graphs_replay_in_any_order(ctx):
    calls = warm([Call(ctx, "all_reduce", algorithm) for algorithm in ("packets", "streamed")])
    graphs = [capture(call)[0] for call in calls]
    for seed, index in enumerate([1, 0, 0, 1, 1, 0]):
        reset(calls[index], seed)
        graphs[index].replay()
        calls[index].check(calls[index].outs)


@pytest.mark.ranks(2)
def test_a_static_scale_given_as_a_float_replays(ctx):
    xs, weight = per_rank(ctx, (3, 576)), random((576,))
    arguments = mine(ctx, xs), place(ctx, weight), ctx

    def norm():
        return symfuse.all_reduce_rmsnorm(*arguments, quant=as_quant(STATIC, ctx.device))

    norm()
    graph, result = capture(norm)
    graph.replay()
    y, _ = reference.rmsnorm(reference.reduce(xs), weight)
    assert_same_quantized((result.values, result.scales), reference.quantize(y, STATIC))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("name", ["all_reduce", "all_reduce_rmsnorm", "reduce_scatter_rmsnorm"])
def test_kernels_right_before_and_behind_a_call(ctx, name):
    (call,) = warm([Call(ctx, name, rows=1)])
    inputs, answers = [], []
    for seed in range(40):
        call.refill(seed)
        inputs.append(call.x.clone())
        answers.append(call.expected[0].float())

    def chain():
        seen = []
        for step, x in enumerate(inputs):
            if step % 8 == ctx.rank:
                delay(ctx, 0.05)
            torch.mul(x, 1, out=call.x)  # kernels, where copy_ and clone would be copy nodes
            seen.append(call()[0].float())
        return seen

    eager = chain()
    graph, replayed = capture(chain)
    graph.replay()
    for seen in (eager, replayed):
        assert_same_bits(torch.stack(seen), torch.stack(answers))


@pytest.mark.ranks(2)
def test_no_call_waits_on_the_host(ctx):
    calls = warm([Call(ctx, *path) for path in PATHS])
    torch.cuda.synchronize()
    # Rank 1 starts only when rank 0 has returned from all its calls, none of which can have ended.
    if ctx.rank == 1:
        dist.barrier()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [call() for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    if ctx.rank == 0:
        dist.barrier()
    for call, result in zip(calls, results, strict=True):
        call.check(result)


@pytest.mark.ranks(2, 4)
def test_eager_calls_from_two_streams_are_ordered(ctx):
    algorithms = ["packets", "packets", "streamed", "streamed", "direct"] * 4
    calls = warm([Call(ctx, "all_reduce", algorithm) for algorithm in algorithms])
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for index, call in enumerate(calls):
        with torch.cuda.stream(streams[index % 2]):
            if index % 2 == ctx.rank % 2:  # left alone, the ranks would run them in opposite orders
                delay(ctx)
            call()
    ctx.synchronize()
    assert all(stream.query() for stream in streams)
    for call in calls:
        call.check(call.outs)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["packets", "streamed"])
def test_overlapping_replays_are_exact_or_a_fault(ctx, new_context, algorithm):
    warm([Call(ctx, "all_reduce", algorithm)])
    ctx = new_context(timeout=10, programs=4)
    calls = [Call(ctx, "all_reduce", algorithm, seed=seed) for seed in range(2)]
    graphs = [capture(call)[0] for call in calls]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    dist.barrier()
    for graph, stream in zip(graphs, streams, strict=True):
        with torch.cuda.stream(stream):
            if ctx.rank == 1:  # both of rank 0's replays are in flight while it waits for this one
                delay(ctx, 100)
            graph.replay()
    torch.cuda.synchronize()
    dist.barrier()
    try:
        ctx.synchronize()
    except symfuse.SymfuseError as fault:
        assert not isinstance(fault, symfuse.PeerTimeoutError)
        with pytest.raises(symfuse.SymfuseError):
            calls[0]()
    else:
        for call in calls:
            call.check(call.outs)


@pytest.mark.ranks(2)
def test_replays_after_a_fault_skip_their_waits_and_give_nan(ctx, new_context):
    warm([Call(ctx, *path) for path in PATHS])
    dist.barrier()
    ctx = new_context(timeout=2)
    calls = [Call(ctx, *path) for path in PATHS]
    graph, results = capture(lambda: [call() for call in calls])
    if ctx.rank == 0:
        for _ in range(10):  # were each call to wait, this would outlast the test
            graph.replay()
        with pytest.raises(symfuse.PeerTimeoutError, match="all_reduce"):
            ctx.synchronize()
        for call, result in zip(calls, results, strict=True):
            assert all(tensor.cpu().float().isnan().all() for tensor in result), call.name
    dist.barrier()
    with pytest.raises(symfuse.PeerTimeoutError):
        ctx.synchronize()


@pytest.mark.ranks(1)
def test_an_old_heap_may_be_collected_during_a_capture(ctx):
    with symfuse.Context(heap_size="1MiB", device=ctx.device) as old:
        last_tensors = [old.zeros(8)]
    [call] = warm([Call(ctx, "all_reduce")])
    graph, results = capture(lambda: (last_tensors.clear(), gc.collect(), call())[-1])
    graph.replay()
    call.check(results)
