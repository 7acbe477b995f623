"""Ranks that disagree, stall, fail or die: never a hang, and never a silently wrong result."""

import os
import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.calls import HIDDEN, PATHS, Call, run_and_check
from multigpu_tests.helpers import on, output
from symfuse import MismatchError, PeerTimeoutError, SymfuseError

SHORT = 2.0  # seconds; kernels are compiled on another context first, so that only a fault is late


def assert_faults(ctx, kind, call):
    """The fault shows by the next synchronisation, and stays. Returns its message."""
    with pytest.raises(kind) as caught:
        call()
        ctx.synchronize()
    for later in (ctx.synchronize, lambda: symfuse.barrier(ctx)):
        with pytest.raises(kind):
            later()
    return str(caught.value)


def assert_poisoned(tensors):
    for tensor in tensors:
        assert tensor.cpu().float().isnan().all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "algorithm"), PATHS)
def test_ranks_that_disagree_on_a_shape_get_nan(new_context, name, algorithm):
    ctx = new_context()
    call = Call(ctx, name, algorithm, rows=6 if ctx.rank == 1 else 5)
    assert call.op in assert_faults(ctx, MismatchError, call)
    if name != "broadcast" or ctx.rank != ctx.world_size - 1:  # a source's tensor is its input
        assert_poisoned(call.outs)


@pytest.mark.ranks(2)
def test_a_fault_spoils_every_round_of_a_long_message(new_context):
    ctx = new_context(programs=1)
    call = Call(ctx, "all_reduce", "packets", rows=20 + ctx.rank)  # three launches
    assert_faults(ctx, MismatchError, call)
    assert_poisoned(call.outs)


def disagreements(ctx, odd):
    """Calls that differ between the ranks where `odd` is true and the rest."""
    x = torch.ones(6, HIDDEN, dtype=torch.bfloat16, device=ctx.device)
    weight, first, second = x[0], output(ctx, x, heap=True), output(ctx, x, heap=True)
    sizes = [2, 4] if odd else [4, 2]
    return {
        "operation": lambda: (symfuse.all_gather if odd else symfuse.all_reduce)(x, ctx),
        "barrier": lambda: symfuse.barrier(ctx) if odd else symfuse.all_reduce(x, ctx),
        "algorithm": lambda: symfuse.all_reduce(x, ctx, algorithm="packets" if odd else "streamed"),
        "dtype": lambda: symfuse.all_gather(x.view(torch.float16) if odd else x, ctx),
        "shape": lambda: symfuse.all_reduce(x.view(3, -1) if odd else x, ctx),
        "empty": lambda: symfuse.all_reduce(x[:0] if odd else x, ctx),
        "grid": lambda: symfuse.all_reduce(x.repeat(200, 1) if odd else x, ctx),
        "op": lambda: symfuse.all_reduce(x, ctx, op="avg" if odd else "sum"),
        "dim": lambda: symfuse.all_gather(x[:, :6], ctx, dim=int(odd)),
        "sizes": lambda: symfuse.reduce_scatter(x, ctx, sizes=sizes),
        "recv_sizes": lambda: symfuse.all_to_all(
            x, ctx, send_sizes=[3, 3], recv_sizes=[4, 3] if odd else [3, 3]
        ),
        "src": lambda: symfuse.broadcast(x, ctx, src=int(odd)),
        "quant": lambda: symfuse.all_gather_quant(
            x, ctx, quant="int8_per_token" if odd else "fp8_per_token"
        ),
        "gather": lambda: symfuse.reduce_scatter_rmsnorm(x, weight, ctx, gather=odd),
        "eps": lambda: symfuse.all_reduce_rmsnorm(x, weight, ctx, eps=1e-5 if odd else 1e-6),
        "heap offset": lambda: symfuse.all_reduce(
            first if odd else second, ctx, algorithm="direct"
        ),
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "what",
    [
        *("operation", "barrier", "algorithm", "dtype", "shape", "empty", "grid", "op", "dim"),
        *("sizes", "recv_sizes", "src", "quant", "gather", "eps", "heap offset"),
    ],
)
def test_every_disagreement_is_caught(new_context, what):
    ctx = new_context(timeout=30)
    assert "rank" in assert_faults(ctx, MismatchError, disagreements(ctx, ctx.rank == 1)[what])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("what", "first", "second"),
    [
        ("operation", "all_reduce(", "all_gather("),
        ("shape", "(6, 576)", "(3, 1152)"),
        ("dtype", "torch.bfloat16", "torch.float16"),
        ("op", "op=sum", "op=avg"),
        ("eps", "eps=1e-06", "eps=1e-05"),
        ("quant", "element=e4m3", "element=int8"),
    ],
)
def test_a_mismatch_shows_both_sides(new_context, what, first, second):
    ctx = new_context(timeout=30)
    message = assert_faults(ctx, MismatchError, disagreements(ctx, ctx.rank == 1)[what])
    zero, one = sorted(message.splitlines()[1:3])
    assert zero.startswith("  rank 0: ") and first in zero
    assert one.startswith("  rank 1: ") and second in one


@pytest.mark.ranks(8)
def test_one_odd_rank_among_many_is_named(new_context):
    ctx = new_context()
    message = assert_faults(ctx, MismatchError, Call(ctx, "all_reduce", rows=1 + (ctx.rank == 5)))
    assert "rank 5" in message or ctx.rank == 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "reduce_scatter_rmsnorm"])
def test_a_heap_tensor_on_one_rank_only_works_or_is_caught(new_context, name):
    ctx = new_context(timeout=30)
    call = [Call(ctx, name, rows=300, heap=heap) for heap in [(), ("x", "out")]][ctx.rank]
    try:
        results = call()
        ctx.synchronize()
    except MismatchError:
        assert_poisoned(call.outs)
    else:
        call.check(results)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("option", ["heap_size", "programs"])
def test_ranks_that_disagree_at_start_up(new_context, option):
    value = {"heap_size": 2**22, "programs": 2}[option] * (2 if dist.get_rank() == 1 else 1)
    sides = {"heap_size": "4194304, rank 1 has 8388608", "programs": "2, rank 1 has 4"}[option]
    with pytest.raises(MismatchError, match=f"{option}: rank 0 has {sides}"):
        new_context(**{option: value})
    run_and_check(new_context(), "all_reduce")


@pytest.mark.ranks(2)
def test_ranks_that_run_different_releases(new_context):
    with (
        mock.patch("symfuse.runtime.startup.connect.__version__", f"7.{dist.get_rank()}"),
        pytest.raises(MismatchError, match=r"version: rank 0 has 7\.0, rank 1 has 7\.1"),
    ):
        new_context()


@pytest.mark.ranks(2)
def test_ranks_that_disagree_on_an_allocation(new_context):
    ctx = new_context()
    assert_faults(ctx, MismatchError, lambda: ctx.empty((1 + ctx.rank,), dtype=torch.float32))


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        on(2, "all_reduce", "packets"),
        on(2, "all_gather", "direct"),
        on(3, "reduce_scatter_rmsnorm", "streamed"),
    ],
)
def test_an_absent_rank_times_out(ctx, new_context, name, algorithm):
    run_and_check(ctx, name, algorithm)
    dist.barrier()
    hasty = new_context(timeout=SHORT)
    call = Call(hasty, name, algorithm)
    if hasty.rank != 1:
        message = assert_faults(hasty, PeerTimeoutError, call)
        assert name in message
        assert "rank 1" in message
        assert_poisoned(call.outs)
    dist.barrier()
    if hasty.rank == 1:  # it finds its peers' signals waiting, and must not trust them
        assert_faults(hasty, PeerTimeoutError, call)
    dist.barrier()
    hasty.close()
    run_and_check(new_context(), name, algorithm)
    run_and_check(ctx, name, algorithm)


@pytest.mark.ranks(3)
def test_a_rank_that_leaves_by_an_exception_releases_its_peers(new_context):
    ctx = new_context()
    call = Call(ctx, "all_reduce")
    if ctx.rank == 1:
        with pytest.raises(ZeroDivisionError), ctx:
            raise ZeroDivisionError
    else:
        message = assert_faults(ctx, SymfuseError, call)
        assert "rank 1 left the context with ZeroDivisionError" in message
        assert "all_reduce" in message
        with pytest.raises(SymfuseError) as caught:
            ctx.synchronize()
        assert not isinstance(caught.value, PeerTimeoutError)


@pytest.mark.ranks(2)
def test_start_up_has_a_deadline(new_context):
    group = dist.new_group()  # its own, since the ranks end up out of step in it
    if dist.get_rank() == 0:
        with pytest.raises(PeerTimeoutError, match="1"):
            new_context(group, timeout=0.5)
    dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.kills_rank(1)
def test_a_rank_that_dies_in_mid_kernel(new_context):
    with new_context() as patient:
        run_and_check(patient, "all_reduce", "streamed")
    hasty = new_context(timeout=SHORT)
    call = Call(hasty, "all_reduce", "streamed")
    if hasty.rank == 1:
        threading.Timer(SHORT / 4, os.kill, (os.getpid(), signal.SIGKILL)).start()
        call()  # waits for rank 0, which comes too late
        hasty.synchronize()
    with pytest.raises(RuntimeError):
        dist.barrier()  # fails when the other end of its socket has gone
    # The first call may well succeed, on what rank 1 sent before it died.
    assert "rank 1 died" in assert_faults(hasty, PeerTimeoutError, lambda: (call(), call()))
    assert_poisoned(call.outs)
    hasty.close()
