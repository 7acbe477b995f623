"""Calls from other streams, threads, signal handlers and processes, with real peers."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce

import symfuse
from multigpu_tests.calls import run_and_check
from multigpu_tests.census import wait_until
from multigpu_tests.helpers import delay
from multigpu_tests.nodes import spanning
from multigpu_tests.runtime.test_faults import assert_faults
from symfuse import MismatchError, SymfuseError
from tests.samples import COLLECTIVES, NAMES, Sample, tensors_of
from tests.tensors import assert_same_bits

each_layout = pytest.mark.parametrize("layout", ["aa", "ab"])


def assert_same_results(actual, expected):
    for pair in zip(tensors_of(actual), tensors_of(expected), strict=True):
        assert_same_bits(*pair)


def with_each_tensor(arguments, change):
    return {k: change(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", NAMES)
def test_pending_results_are_waited_for(ctx, name):
    sample = Sample(ctx, name)
    expected, arriving = sample(), {}

    def pending(tensor):
        wrapper = AsyncCollectiveTensor(torch.zeros_like(tensor))
        arriving[id(wrapper)] = tensor
        return wrapper

    def wait(self):
        return self.elem.copy_(arriving[id(self)])

    with mock.patch.object(AsyncCollectiveTensor, "trigger_wait", wait):
        result = sample(**with_each_tensor(sample.arguments, pending))
    assert_same_results(getattr(result, "elem", result), expected)


@pytest.mark.ranks(2)
def test_the_result_of_a_functional_collective(ctx):
    pending = all_reduce(torch.ones(8, device=ctx.device), "sum", dist.group.WORLD)
    assert type(pending) is AsyncCollectiveTensor
    assert symfuse.all_reduce(pending, ctx).tolist() == [4] * 8


@pytest.mark.gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_even_a_local_copy_waits_for_the_stream_before(ctx, name):
    sample, streams = Sample(ctx, name), [torch.cuda.Stream() for _ in range(2)]
    expected = sample(**with_each_tensor(sample.arguments, torch.clone))
    for _ in range(2):  # With planning, and without.
        strided = with_each_tensor(sample.arguments, lambda t: t.new_zeros(*t.shape, 2)[..., 0])
        ctx.synchronize()
        with torch.cuda.stream(streams[0]):
            delay(ctx, 500)
            for pair in zip(tensors_of(strided), tensors_of(sample.arguments), strict=True):
                torch.Tensor.copy_(*pair)
            symfuse.barrier(ctx)
        with torch.cuda.stream(streams[1]):
            result = sample(**strided)
        ctx.synchronize()
        assert_same_results(result, expected)


@pytest.mark.ranks(2)
@each_layout
def test_a_residual_on_one_rank_only(new_context, layout):
    sample = Sample(ctx := spanning(new_context, layout), "all_reduce_rmsnorm")
    residual = sample.value("residual") if ctx.rank else None
    assert "residual=" in assert_faults(ctx, MismatchError, lambda: sample(residual=residual))


@pytest.mark.ranks(2)
def test_ranks_may_differ_in_what_is_their_own(ctx):
    ones, rank = partial(torch.ones, device=ctx.device), ctx.rank
    y = symfuse.all_gather_matmul(ones(1, 16), ones(2, 16), ctx, bias=ones(2) if rank else None)
    assert y.tolist() == [[16 + rank] * 2] * 2

    own = None if rank else ones(1, 16)
    norm = symfuse.reduce_scatter_rmsnorm(ones(1, 16), ones(16), ctx, residual=own)
    assert norm.residual.tolist() == [[3] * 16] * (1 - rank)

    routing = ones(1, 16), ones(1, 1, dtype=torch.int64), ones(1, 1)
    sent = symfuse.dispatch(*routing, ctx, num_experts=2, max_tokens=1)
    y = symfuse.combine(sent.tokens, sent.handle, ctx, residual=own)
    assert y.tolist() == [[2 - rank] * 16]

    width = 16 * (1 + rank)
    experts = symfuse.Experts(2 * ones(1, width, 16), ones(1, 16, width))
    y = symfuse.moe(*routing, experts, ctx, max_tokens=1)
    torch.testing.assert_close(y, 32 * 32 * ones(1, 16))


@pytest.mark.ranks(2)
@each_layout
def test_peers_learn_at_once_of_an_error_between_two_launches(new_context, layout):
    ctx = spanning(new_context, layout, timeout=3600)
    sample, allocate = Sample(ctx, "moe"), torch.empty_strided
    sample()
    ctx.synchronize()
    dist.barrier()  # Or the error could reach a rank that is still in this first call.

    def failing(shape, *args, **options):
        if shape[-1] == 16:  # The experts' activations, which follow the dispatch.
            raise torch.OutOfMemoryError("none left")
        return allocate(shape, *args, **options)

    if ctx.rank:
        with mock.patch("torch.empty_strided", failing), pytest.raises(RuntimeError, match="none"):
            sample()
    else:
        assert "none left" in assert_faults(ctx, SymfuseError, sample)
    dist.barrier()  # So it was not this rank's leaving that told the other.


def holding_a_call(ctx, entered, released):
    """While it lasts, a call stays under way until `released` is set. A GPU's would not."""
    begin = ctx._executor._begin

    def held(*args):
        entered.set()
        assert released.wait(60)
        return begin(*args)

    return mock.patch.object(ctx._executor, "_begin", held)


@pytest.mark.ranks(2)
@each_layout
def test_calls_from_two_threads_may_follow_each_other_but_not_overlap(new_context, layout):
    ctx = spanning(new_context, layout)
    x, entered, released = torch.ones(8, device=ctx.device), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(symfuse.all_reduce, x, ctx).result().tolist() == [2] * 8
        assert symfuse.all_reduce(x, ctx).tolist() == [2] * 8
        dist.barrier()
        with holding_a_call(ctx, entered, released):
            first = thread.submit(lambda: (symfuse.all_reduce(x, ctx), ctx.synchronize()))
            assert entered.wait(60)
            dist.barrier()
            with pytest.raises(SymfuseError, match="overlapped another call"):
                symfuse.all_reduce(x, ctx)
            released.set()
            assert isinstance(first.exception(), SymfuseError)
    assert_faults(ctx, SymfuseError, lambda: symfuse.barrier(ctx))


@pytest.mark.ranks(2)
@each_layout
def test_close_lets_another_threads_call_end(new_context, layout):
    ctx = spanning(new_context, layout)
    x = torch.ones(8, device=ctx.device)
    symfuse.all_gather(x, ctx)
    if ctx.rank:
        time.sleep(1)
        symfuse.all_gather(x, ctx)
        return
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(symfuse.all_gather, x, ctx)
        wait_until(lambda: ctx._executor.count == 2)
        ctx.close()
        assert waiting.result().tolist() == [1] * 16


@pytest.mark.ranks(2)
@each_layout
@pytest.mark.parametrize("what", ["calls", "closes"])
def test_a_signal_handler_in_the_middle_of_a_call(new_context, layout, what):
    ctx = spanning(new_context, layout, timeout=3600)
    x, seen = torch.ones(8, device=ctx.device), []

    def handler(*_):
        try:
            symfuse.barrier(ctx) if what == "calls" else ctx.close()
        except SymfuseError as error:
            seen.append(str(error))

    def raising(*args, begin=ctx._executor._begin):
        signal.raise_signal(signal.SIGUSR2)
        return begin(*args)

    before = signal.signal(signal.SIGUSR2, handler)
    try:
        begin = raising if ctx.rank else ctx._executor._begin
        with mock.patch.object(ctx._executor, "_begin", begin), pytest.raises(SymfuseError):
            symfuse.all_reduce(x, ctx)
            ctx.synchronize()
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert len(seen) == (ctx.rank and what == "calls")


@pytest.mark.ranks(1)
def test_ctrl_c_at_a_random_moment(new_context):
    dice, before = random.Random(0), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(500 if new_context().device.type == "cuda" else 10):
            ctx = new_context(heap_size="1MiB")
            x = torch.ones(8, device=ctx.device)
            symfuse.all_reduce(x, ctx)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(
                    signal.ITIMER_REAL, dice.uniform(1e-4, 1e-3 if x.is_cuda else 0.05)
                )
                while True:
                    symfuse.all_reduce(x, ctx)
            try:
                assert symfuse.all_reduce(x, ctx).tolist() == [1] * 8
            except SymfuseError as error:
                assert "KeyboardInterrupt" in str(error)
            ctx.close()
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*fork")
@each_layout
def test_a_forked_child_is_turned_away_and_its_parent_goes_on(new_context, layout):
    ctx = spanning(new_context, layout)
    samples = [Sample(ctx, name) for name in COLLECTIVES if name != "combine"]
    if (child := os.fork()) == 0:
        refused = 0
        try:
            for use in (*samples, ctx.synchronize, lambda: ctx.empty(1)):
                with pytest.raises(SymfuseError, match="forked child"):
                    use()
            ctx.close()
            refused = 1
        finally:
            os._exit(1 - refused)
    assert os.waitpid(child, 0)[1] == 0
    run_and_check(ctx, "all_gather")
