"""Ranks that are killed, stopped, interrupted or busy, and what the others can do afterwards."""

import contextlib
import logging.handlers
import os
import re
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

import symfuse
from multigpu_tests.calls import Call, run_and_check
from multigpu_tests.census import state_of, wait_until
from multigpu_tests.runtime.test_faults import SHORT, assert_faults, assert_poisoned
from symfuse import MismatchError, PeerTimeoutError, SymfuseError
from symfuse.device import begin, exchange_packets, finish
from symfuse.runtime.faults import watchdog

FOREVER = 3600.0  # far beyond the pool's deadline, so a test that waits for it fails


def warm_call(new_context, timeout):
    """A call on a new context, which has served one. No kernel is left to compile."""
    with new_context() as patient:
        run_and_check(patient, "all_reduce", "streamed")
    call = Call(new_context(timeout=timeout), "all_reduce", "streamed")
    dist.barrier()
    call.check(call())
    dist.barrier()
    return call


def gather_pids():
    pids = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    pids[dist.get_rank()] = os.getpid()
    dist.all_reduce(pids)
    return pids.tolist()


def die():
    time.sleep(0.3)  # The others are waiting by then.
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def logged():
    handler = logging.handlers.BufferingHandler(100)
    with mock.patch.object(logging.getLogger("symfuse"), "handlers", [handler]):
        yield handler.buffer


@pytest.mark.ranks(3)
@pytest.mark.kills_rank(0)  # which owns the status page
def test_survivors_name_a_killed_rank_at_once_and_carry_on(new_context, tmp_path):
    call = warm_call(new_context, FOREVER)
    ctx = call.ctx
    if ctx.rank == 0:
        die()
    message = assert_faults(ctx, PeerTimeoutError, call)
    assert re.search(r"rank 0 died, and rank \d waited in call 2, all_reduce\(", message)
    assert "  0 (dead):\n    call 1, all_reduce(" in message
    ctx.close()
    ranks = ctx.survivors()
    assert ranks == [1, 2]

    group = dist.new_group(ranks, use_local_synchronization=True)
    with new_context(group) as successor:
        run_and_check(successor, "all_reduce")

    dist.destroy_process_group()  # The way that does without the old store.
    store = dist.FileStore(str(tmp_path / "store"))
    dist.init_process_group("gloo", store=store, rank=ranks.index(ctx.rank), world_size=len(ranks))
    run_and_check(new_context(), "all_reduce")


@pytest.mark.ranks(2)
@pytest.mark.kills_rank(1)
def test_a_rank_may_exit_after_its_last_call(new_context):
    call = warm_call(new_context, FOREVER)
    ctx = call.ctx
    results = call()
    if ctx.rank == 1:
        ctx.synchronize()
        os._exit(0)
    wait_until(lambda: ctx.survivors() == [0])
    ctx.synchronize()
    call.check(results)
    ctx.close()


@pytest.mark.ranks(2)
def test_a_successful_exit_from_the_with_block_is_no_fault(new_context):
    ctx = new_context()
    if ctx.rank == 1:
        with pytest.raises(SystemExit), ctx:
            raise SystemExit(0)
    else:
        wait_until(lambda: "1 (closed)" in ctx._executor.comm.status.flight_record())
        ctx.synchronize()
        ctx.close()


@triton.jit
def _exchange(frame, x, sent, BLOCK: tl.constexpr):
    link = begin(frame)
    own = tl.load(x + tl.arange(0, BLOCK))
    link, total = exchange_packets(link, [own, own], [sent, sent], [sent + 8, sent + 8], "sum")
    tl.store(x + tl.arange(0, BLOCK), total)
    finish(link)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.kills_rank(1)
def test_a_rank_that_dies_between_its_signal_and_its_packets(new_context):
    ctx = new_context(timeout=FOREVER)
    x = torch.ones(1024, device=ctx.device)
    if ctx.rank == 1:
        threading.Thread(target=lambda: (dist.barrier(), time.sleep(3), die())).start()
    else:
        dist.barrier()
    # Each rank waits for more packets than the other sends.
    message = assert_faults(
        ctx, PeerTimeoutError, lambda: ctx.launch(_exchange, 1, x, 8, results=[x], BLOCK=1024)
    )
    assert "rank 1 died" in message
    assert_poisoned([x])


@pytest.mark.ranks(2)
@pytest.mark.kills_rank(1)
def test_a_rank_that_dies_during_start_up(new_context):
    load = "symfuse.runtime.startup.connect.layout.signal_bytes"  # is called as memory is allocated
    with (
        mock.patch(load, lambda _: die()) if dist.get_rank() == 1 else contextlib.nullcontext(),
        pytest.raises(PeerTimeoutError, match="rank 1 died or quit while joining"),
    ):
        new_context(timeout=FOREVER)


@pytest.mark.ranks(2)
@pytest.mark.kills_rank(1)  # or stops it, which MPS takes no better
def test_a_stopped_rank_times_out_even_if_it_was_compiling(new_context):
    pids, call = gather_pids(), warm_call(new_context, SHORT)
    ctx = call.ctx
    if ctx.rank == 1:
        with watchdog.compiling():
            time.sleep(0.6)
            os.kill(os.getpid(), signal.SIGSTOP)
        assert_faults(ctx, PeerTimeoutError, call)
    else:
        try:
            wait_until(lambda: state_of(pids[1]) == "T")
            message = assert_faults(ctx, PeerTimeoutError, call)
        finally:
            os.kill(pids[1], signal.SIGCONT)
        assert "rank 0 waited 2 s for rank 1 in call 2, all_reduce(" in message
        assert "1 (stopped):" in message
        assert_poisoned(call.outs)
    ctx.close()
    assert ctx.survivors() == [0, 1]
    run_and_check(new_context(), "all_reduce", "streamed")


@pytest.mark.ranks(2)
def test_a_rank_that_compiles_is_waited_for(new_context):
    call = warm_call(new_context, SHORT)
    if call.ctx.rank == 1:
        with watchdog.compiling():
            time.sleep(1.75 * SHORT)
    call.check(call())


def test_tritons_own_compiler_counts_as_compiling():
    seen = []

    def listener(**_):
        seen.append(watchdog.is_compiling())

    source = triton.compiler.ASTSource(_nothing, {})
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = listener
        triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32))
    assert seen == [True] and not watchdog.is_compiling()


@triton.jit
def _nothing():
    pass


@pytest.mark.ranks(2)
def test_a_compilation_that_never_ends_is_not(new_context):
    with mock.patch.object(watchdog, "COMPILE_ALLOWANCE", 0.5):
        call = warm_call(new_context, SHORT)
        with watchdog.compiling():
            if call.ctx.rank == 0:
                assert "for rank 1" in assert_faults(call.ctx, PeerTimeoutError, call)
            dist.barrier()
    assert_faults(call.ctx, PeerTimeoutError, call)


@pytest.mark.ranks(2)
def test_a_rank_that_skips_a_call_is_shown_beside_its_peer(new_context):
    ctx = new_context()
    x = torch.ones(8, device=ctx.device)

    def program():
        for _ in range(3):
            symfuse.barrier(ctx)
        if ctx.rank == 0:
            symfuse.all_gather(x, ctx)
        symfuse.all_reduce(x, ctx)

    fault, record = assert_faults(ctx, MismatchError, program).split("Last calls, by rank:\n")
    assert "rank 0: call 4, all_gather(" in fault
    assert "rank 1: call 4, all_reduce(" in fault
    for rank, last in enumerate(["all_gather", "all_reduce"]):
        assert re.search(rf"  {rank}.*:\n    calls 1 to 3, barrier\(\)\n    call 4, {last}", record)


@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_wait_on_every_rank(new_context):
    call = warm_call(new_context, FOREVER)
    ctx = call.ctx
    if ctx.rank == 0:
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            call()  # blocks on the CPU,
            ctx.synchronize()  # and this on a GPU
        signal.signal(signal.SIGINT, before)
    dist.barrier()
    message = assert_faults(ctx, SymfuseError, call)
    assert "all_reduce cannot run: rank 0 left the context with KeyboardInterrupt" in message
    ctx.close()
    run_and_check(new_context(), "all_reduce", "streamed")


@pytest.mark.ranks(2)
def test_a_forked_child_does_not_speak_for_its_rank(new_context):
    call = warm_call(new_context, FOREVER)
    if (child := os.fork()) == 0:
        try:
            call.ctx.__exit__(SystemExit, SystemExit(1), None)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    dist.barrier()
    assert call.ctx.survivors() == [0, 1]
    call.check(call())


@pytest.mark.ranks(2)
def test_a_fault_that_no_call_reports_is_logged(new_context):
    ctx = new_context()
    with logged() as records:
        if ctx.rank == 1:
            with contextlib.suppress(KeyError), ctx:
                raise KeyError("lost")
        else:
            wait_until(lambda: records)
            assert "rank 1 left the context with KeyError: 'lost'" in records[0].getMessage()
            with pytest.raises(SymfuseError, match="KeyError"):
                ctx.close()


@pytest.mark.gpu
@pytest.mark.ranks(2)
@pytest.mark.kills_rank(1)
def test_a_program_that_only_replays_learns_of_a_death(new_context):
    call, graph = warm_call(new_context, FOREVER), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    graph.replay()
    call.check(results)
    dist.barrier()
    if call.ctx.rank == 1:
        die()
    with logged() as records:
        for _ in range(10):
            graph.replay()
        torch.cuda.synchronize()
        assert_poisoned(results)
        wait_until(lambda: records)
    with pytest.raises(PeerTimeoutError, match="rank 1 died"):
        call.ctx.raise_if_failed()
    assert "rank 1 died, and rank 0 waited in call 2, all_reduce(" in records[0].getMessage()
