"""The fused GEMMs among late, absent and disagreeing peers, and in graphs."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.api.test_graphs import capture
from multigpu_tests.calls import Call
from multigpu_tests.comms.test_races import repeats
from multigpu_tests.gemms import PATHS, WIDTH, Gather, Scatter
from multigpu_tests.helpers import delay, on, output, place
from multigpu_tests.runtime.test_faults import SHORT, assert_faults, assert_poisoned
from tests.tensors import junk

every_path = pytest.mark.parametrize(("kind", "algorithm"), PATHS)


@pytest.mark.ranks(2)
def test_a_rank_multiplies_its_own_rows_before_a_late_peer_arrives(ctx):
    own = 128 if ctx.device.type == "cuda" else 64  # a tile's rows
    call = Gather(ctx, "overlapped", [own, 3])
    if ctx.device.type == "cuda":
        call.check(call())  # loading a kernel may wait for the GPU
    out = output(ctx, call.expected)
    ctx.synchronize()
    if ctx.rank == 1:
        dist.barrier()
        call(out=out)
    else:
        side = torch.cuda.stream(torch.cuda.Stream() if out.is_cuda else None)
        with ThreadPoolExecutor(1) as thread:  # a call on the CPU returns only when it is done
            running = thread.submit(call, out=out)
            for _ in range(600):
                time.sleep(0.1)
                with side:
                    early = out.to("cpu", copy=True)
                if torch.equal(early[:own], call.expected[:own]):
                    break
            dist.barrier()
            running.result()
        assert torch.equal(early[:own], call.expected[:own])
        assert torch.equal(early[own:], junk((3, WIDTH), out.dtype))
    call.check(out)


@pytest.mark.parametrize(
    "most", [on(2, 5), pytest.param(300, marks=[pytest.mark.gpu, pytest.mark.ranks(3, 8)])]
)
def test_gemms_between_calls_that_use_the_staging_buffers(ctx, most):
    shared, own, calls = random.Random(1), random.Random(ctx.rank), []
    for seed, (kind, algorithm) in enumerate(PATHS * repeats(ctx)):
        sizes = [shared.choice([1, most]) for _ in range(ctx.world_size)]
        calls.append(kind(ctx, algorithm, sizes, seed=seed))
        calls.append(Call(ctx, "all_gather", "streamed", seed=seed))
    results = []
    for call in calls:
        if own.random() < 0.3:
            delay(ctx, own.random())
        results.append(call())
        call.x.zero_()  # a peer that still reads this input now shows
    for call, result in zip(calls, results, strict=True):
        call.check(result)


@pytest.mark.ranks(2)
@every_path
def test_ranks_that_disagree_get_nan(new_context, kind, algorithm):
    ctx = new_context()
    call = kind(ctx, algorithm, [3, 3] if ctx.rank else [3, 4])
    out = output(ctx, call.expected)
    assert call.op in assert_faults(ctx, symfuse.MismatchError, lambda: call(out=out))
    assert_poisoned([out])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("what", ["algorithm", "bias", "eps"])
def test_options_must_agree(new_context, what):
    ctx = new_context()
    call = Scatter(ctx, "sequential", [2, 2])
    ones = place(ctx, torch.ones(WIDTH, dtype=call.dtype))
    change = {"algorithm": "overlapped", "bias": ones, "eps": 0.5}
    outs = output(ctx, call.expected), output(ctx, call.expected)
    options = {"norm_weight": ones, "out": outs[0], "residual_out": outs[1]}
    options |= {what: change[what]} if ctx.rank else {}
    assert_faults(ctx, symfuse.MismatchError, lambda: call(**options))
    assert_poisoned(outs)


@pytest.mark.ranks(2)
def test_an_absent_rank_is_named_and_finished_tiles_become_nan(ctx, new_context):
    if ctx.device.type == "cuda":
        Gather(ctx, "overlapped", [128, 1])()
        ctx.synchronize()
    hasty = new_context(timeout=SHORT / 2)
    call = Gather(hasty, "overlapped", [128 if ctx.device.type == "cuda" else 64, 1])
    out = output(hasty, call.expected)
    if hasty.rank == 0:
        assert "rank 1" in assert_faults(hasty, symfuse.PeerTimeoutError, lambda: call(out=out))
        assert_poisoned([out])
    dist.barrier()
    if hasty.rank == 1:  # it finds its peer's rows staged, and must not trust them
        assert_faults(hasty, symfuse.PeerTimeoutError, lambda: call(out=out))


@pytest.mark.ranks(2)
def test_a_row_must_fit_the_workspace_to_overlap(new_context):
    ctx = new_context(heap_size="1MiB", programs=2)
    call = Gather(ctx, "overlapped", [0, 0], depth=2**16 + 4, width=1, dtype=torch.float32)
    with pytest.raises(symfuse.HeapExhaustedError, match="heap_size='3MiB'"):
        call()
    call.check(call(algorithm=None))


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("rows", [3, 600])
def test_gemms_replay_and_give_nan_after_close(new_context, rows):
    ctx = new_context()

    def gemms(seed):
        sizes = [rows] * ctx.world_size
        return [kind(ctx, name, sizes, seed=seed) for kind, name in PATHS]

    calls = gemms(0)
    for call in calls:
        call.check(call())
    graph, results = capture(lambda: [call() for call in calls])
    for seed in range(1, 4):
        fresh = gemms(seed)
        for call, new in zip(calls, fresh, strict=True):
            call.x.copy_(new.x)
            call.weight.copy_(new.weight)
        delay(ctx, ctx.rank == seed)
        graph.replay()
        for new, result in zip(fresh, results, strict=True):
            new.check(result)
        fresh[seed].check(fresh[seed]())
    ctx.close()
    graph.replay()
    assert_poisoned(results)
