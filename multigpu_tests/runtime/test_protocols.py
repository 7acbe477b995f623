"""The two device-side primitives: in a user's own kernel, and at the edges of their state."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

import symfuse
from multigpu_tests.calls import Call, run_and_check
from symfuse.device import barrier, begin, exchange_packets, finish, healthy, on_peer
from symfuse.runtime.device import layout

BLOCK = 1024


@triton.jit
def read_neighbour(frame, x, out, BLOCK: tl.constexpr, ENTRY_BARRIER: tl.constexpr):
    link = begin(frame)
    if ENTRY_BARRIER:
        link = barrier(link)
    if healthy(link):
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        neighbour = (frame.rank + 1) % len(frame.heaps)
        tl.store(out + index, tl.load(on_peer(link, x, neighbour) + index))
    finish(barrier(link))


@triton.jit
def sum_by_packets(frame, x, out, count, BLOCK: tl.constexpr):
    link = begin(frame)
    index = tl.arange(0, BLOCK)
    own = tl.load(x + index, index < count)
    counts = [count for _ in frame.heaps]
    link, total = exchange_packets(link, [own for _ in counts], counts, counts, "sum")
    tl.store(out + index, total, index < count)
    finish(link)


def signal_words(ctx):
    """This rank's signal memory, once no rank has work in flight."""
    ctx.synchronize()
    dist.barrier()
    region = ctx._executor.comm.signal_region
    return region.view(0, layout.signal_bytes(ctx.world_size)).view(torch.int64)


def channel_states(ctx):
    return signal_words(ctx)[layout.STATE : layout.PACKETS : layout.CHANNEL_WORDS]


@pytest.mark.ranks(2)
def test_an_ordinary_tensor_has_no_counterpart_on_a_peer(new_context):
    x = torch.zeros(BLOCK)
    refusal = pytest.raises(InterpreterError, match="on_peer needs a pointer into the heap")
    with refusal, new_context(device="cpu") as ctx:
        ctx.launch(read_neighbour, 1, x, x, BLOCK=BLOCK, ENTRY_BARRIER=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("entry_barrier", [True, False])
def test_the_entry_barrier_is_what_keeps_a_late_input_from_being_read(ctx, entry_barrier):
    x, out = ctx.zeros(2 * BLOCK), torch.empty(2 * BLOCK, device=ctx.device)

    def read():
        ctx.launch(
            read_neighbour, 2, x, out, results=[out], BLOCK=BLOCK, ENTRY_BARRIER=entry_barrier
        )
        ctx.synchronize()

    read()
    dist.barrier()
    if ctx.rank == 1:
        time.sleep(1.5)
    x.fill_(7)
    read()
    # The broken variant shows that this test can see the race.
    assert bool((out == 7).all()) == (entry_barrier or ctx.rank == 1)


@pytest.mark.ranks(1, 3)
def test_packets_in_a_users_kernel(ctx):
    x = torch.arange(999.0, device=ctx.device)
    out = torch.empty_like(x)
    ctx.launch(sum_by_packets, 1, x * (ctx.rank + 1), out, 999, agreed={"n": 999}, BLOCK=BLOCK)
    assert torch.equal(out, x * sum(range(ctx.world_size + 1)))


@triton.jit
def store_constant(frame, out, channels: tl.constexpr):
    tl.store(out, channels)
    finish(barrier(begin(frame)))


@pytest.mark.ranks(1)
def test_a_users_constant_may_have_any_name(ctx):
    out = torch.zeros(1, device=ctx.device)
    ctx.launch(store_constant, 1, out, results=out, channels=4)
    assert out.item() == 4


@pytest.mark.ranks(2)
def test_a_users_kernel_is_checked_like_any_other(new_context):
    ctx = new_context()
    x, out = torch.ones(8, device=ctx.device), torch.zeros(8, device=ctx.device)
    with pytest.raises(ValueError, match="programs"):
        ctx.launch(sum_by_packets, 10_000, x, out, 8, BLOCK=BLOCK)
    with pytest.raises(symfuse.MismatchError, match=r"(?s)sum_by_packets\(n=.*sum_by_packets\(n="):
        ctx.launch(sum_by_packets, 1, x, out, 8, agreed={"n": ctx.rank}, results=[out], BLOCK=BLOCK)
        ctx.synchronize()
    assert out.isnan().all()


@pytest.mark.ranks(2, 3)
def test_packet_tags_restart_from_just_below_their_limit(new_context):
    ctx = new_context()
    for seed in (1, 2):  # leaves packets with the tags that will come again
        run_and_check(ctx, "all_reduce", "packets", rows=2, seed=seed)
    states = channel_states(ctx)
    states.copy_(states & 0xFFFFFFFF | -3 << 32)  # two rounds before the last tag
    for seed in (3, 4):
        run_and_check(ctx, "all_reduce", "packets", rows=1, hidden=64, seed=seed)
    first_channel = 2 * ctx.world_size * layout.PACKET_SLOT_WORDS
    assert not signal_words(ctx)[layout.PACKETS :][:first_channel].any()
    assert channel_states(ctx)[0] >> 32 == 0
    for seed in range(5, 9):  # the second channel restarts here, in the middle of other traffic
        run_and_check(ctx, "all_reduce", "packets", rows=2, seed=seed)
    assert (channel_states(ctx)[:2] >> 32).tolist() == [4, 2]


@pytest.mark.ranks(2)
def test_epochs_wrap(ctx):
    calls = [Call(ctx, "all_reduce", algorithm, rows=1) for algorithm in ("packets", "streamed")]
    for _ in range(layout.EPOCH_MASK // 3 + 3):
        for call in calls:
            call.check(call(fresh=True))


@pytest.mark.ranks(1, 2)
def test_a_channel_that_is_in_use_is_a_sticky_error(new_context):
    ctx = new_context()
    states = channel_states(ctx)
    if ctx.rank == 0:
        states[0] |= layout.BUSY
    for _ in range(2):
        with pytest.raises(symfuse.SymfuseError, match=r"rank 0.*barrier.*overlapped"):
            symfuse.barrier(ctx)
            ctx.synchronize()


@pytest.mark.ranks(2)
def test_a_late_rank_does_not_pass_a_barrier_that_its_peer_gave_up_on(ctx, new_context):
    run_and_check(ctx, "all_gather", "direct")  # compiles
    hasty = new_context(timeout=1.0)
    call = Call(hasty, "all_gather", "direct")
    hasty.synchronize()
    dist.barrier()
    if hasty.rank == 1:
        dist.barrier()
        # As if this call had been queued before the fault, when the host had nothing to report.
        hasty._executor._status = mock.Mock(sign=hasty._executor._status.sign, failed=bool)
        call()
        hasty._executor._status = hasty._executor.comm.status
    with pytest.raises(symfuse.PeerTimeoutError):
        call()
        hasty.synchronize()
    if hasty.rank == 0:
        dist.barrier()
    dist.barrier()
    assert call.outs[0].isnan().all()


@pytest.mark.ranks(2)
def test_a_refusal_is_forgotten_before_its_count_comes_round(new_context):
    ctx = new_context()
    with pytest.raises(TypeError):
        symfuse.all_reduce(None, ctx)
    for count in (layout.COUNT_MASK // 2, layout.COUNT_MASK + 1):
        ctx._executor.count = count
        time.sleep(0.3 * ctx.rank)  # long enough for the other rank to read the status page
        symfuse.barrier(ctx)
        ctx.synchronize()
        dist.barrier()


@pytest.mark.ranks(1)
def test_a_stale_view_cannot_free_the_next_tenant(ctx):
    first = ctx.empty(4)
    view = first.view(2, 2)
    ctx.free(first)
    second = ctx.empty(4)
    assert second.data_ptr() == view.data_ptr()
    with pytest.raises(ValueError, match="freed before"):
        ctx.free(view)


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_graph_that_outlives_its_context_gives_nan(new_context):
    ctx = new_context()
    call, graph = Call(ctx, "all_reduce", "streamed"), torch.cuda.CUDAGraph()
    call.check(call())
    with torch.cuda.graph(graph):
        (result,) = call()
    ctx.close()
    graph.replay()
    assert result.isnan().all()
