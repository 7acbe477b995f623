"""What a context leaves behind, what it shows to others, and where it draws the line."""

import contextlib
import gc
import json
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import symfuse
from multigpu_tests.calls import run_and_check
from multigpu_tests.census import all_holdings, holdings
from symfuse.runtime.startup import connect
from symfuse.runtime.startup.rendezvous import Rendezvous


class SpyingGroup(dist.ProcessGroup):
    """The default group's ranks, with a store that keeps track of this rank's keys."""

    def __init__(self):
        super().__init__(dist.get_rank(), dist.get_world_size())
        self._store = dist.group.WORLD.get_group_store()
        self.add, self.check, self.get = self._store.add, self._store.check, self._store.get
        self.written, self.keys = [], set()

    def get_group_store(self):
        return self

    def set(self, key, value):
        self._store.set(key, value)
        self.written.append(value)
        self.keys.add(key)

    def delete_key(self, key):
        assert self._store.delete_key(key)
        self.keys.remove(key)


@pytest.mark.ranks(2)
def test_a_hundred_contexts_leak_nothing(ctx):
    group = SpyingGroup()

    def cycle(index):
        with (
            contextlib.suppress(symfuse.SymfuseError, ZeroDivisionError),
            symfuse.Context(group, heap_size="16MiB", device=ctx.device, timeout=60) as brief,
        ):
            if index % 10 == 0:
                brief.empty(8)
            if index % 20 == 10 and ctx.rank == 1:
                raise ZeroDivisionError

    def census():
        gc.collect()
        dist.barrier()
        free = torch.cuda.mem_get_info()[0] if ctx.device.type == "cuda" else 0
        dist.barrier()
        return holdings() | {"keys": len(group.keys)}, all_holdings(), free

    cycle(0)
    before, all_before, free_before = census()
    for index in range(100):
        cycle(index)
    after, all_after, free_after = census()
    assert after == before
    assert all(new - old < 20 for old, new in zip(all_before, all_after, strict=True))
    assert free_before - free_after < 100 * (4 << 20)  # The smallest allocation is over 8 MiB.


@pytest.mark.ranks(2)
def test_a_context_that_is_dropped_or_never_opens_leaks_nothing(ctx):
    gc.collect()
    before = holdings()
    dropped = symfuse.Context(heap_size="1MiB", device=ctx.device, timeout=3600)
    if ctx.rank == 0:
        with pytest.raises(symfuse.MismatchError, match="rank 1 refused it or had closed"):
            symfuse.barrier(dropped)
            dropped.synchronize()
    del dropped
    with pytest.raises(symfuse.MismatchError):
        symfuse.Context(heap_size=f"{1 + ctx.rank}MiB", device=ctx.device)
    gc.collect()
    assert holdings() == before


@pytest.mark.ranks(2)
def test_the_store_carries_only_json_and_no_handle_of_a_heap(new_context):
    group = SpyingGroup()
    with contextlib.ExitStack() as patches:
        for name in ("load", "loads", "Unpickler"):
            patches.enter_context(mock.patch.object(pickle, name, side_effect=AssertionError))
        ctx = new_context(group)
        ctx.empty(8)
        with pytest.raises(symfuse.MismatchError):
            ctx.empty(1 + ctx.rank)
            ctx.synchronize()
    seen = json.dumps([json.loads(value) for value in group.written])
    own = ctx._executor.comm
    assert "heap_size" in seen
    assert own.heap._region.handle not in seen
    assert own.signal_region.handle not in seen


@pytest.mark.ranks(2)
def test_a_start_up_message_that_is_not_ours_is_refused(ctx):
    oversized = json.dumps({"result": "x" * (1 << 20)})
    for message in (pickle.dumps({"result": 1}), b"[]", b'{"error": 1}', oversized):
        store = dist.HashStore()
        store.set("symfuse/1/only/1", message)
        meeting = Rendezvous(dist.ProcessGroup(store, 0, 2), timeout=60)
        with pytest.raises(symfuse.SymfuseError, match=r"rank 1's .* JSON"), meeting.step("only"):
            pass


@pytest.mark.ranks(2)
def test_a_limit_that_one_rank_passes_is_refused_on_all(ctx, new_context):
    def refused(reason, **options):
        with pytest.raises((ValueError, symfuse.SymfuseError), match=reason):
            new_context(timeout=3600, **(options if ctx.rank == 1 else {}))

    refused("heap_size must be at most", heap_size="1024TiB")
    refused("heap_size must be at least", heap_size=1024)
    refused("programs must be from 1 to 512", programs=513)
    with mock.patch.object(connect, "MAX_CONTEXTS", 1 if ctx.rank == 1 else connect.MAX_CONTEXTS):
        refused("at most 1 open contexts")
    run_and_check(new_context(), "all_reduce")


@pytest.mark.ranks(1)
def test_operations_show_by_name_in_the_profiler(ctx):
    x = torch.ones(8, device=ctx.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(3):  # The first is planned, and the others repeat it.
            symfuse.all_reduce(x, ctx)
        symfuse.barrier(ctx)
        with pytest.raises(TypeError):
            symfuse.all_gather(None, ctx)
    names = [event.name for event in profile.events() if event.name.startswith("symfuse.")]
    assert names == [*["symfuse.all_reduce"] * 3, "symfuse.barrier", "symfuse.all_gather"]
