"""The runtime's single-process parts: sizes, schedules and the allocator."""

from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import symfuse
from symfuse.comms.schedule import balanced
from symfuse.runtime.memory import gpu
from symfuse.runtime.memory.cpu import HostRegion
from symfuse.runtime.memory.heap import Heap, heap_size_for, workspace_size
from symfuse.runtime.sizes import parse_size
from symfuse.runtime.threads import outside_capture

seeded = settings(derandomize=True, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("text", "size"),
    [(7, 7), ("7", 7), ("8K", 8192), ("1g", 1 << 30), ("256MiB", 1 << 28), (" 1.5 mb", 3 << 19)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MiB", "-1", -1, "1,5G", "3 apples", 1.5, True, None])
def test_bad_sizes_are_quoted(text):
    with pytest.raises((ValueError, TypeError), match=repr(text)):
        parse_size(text)


@seeded
@given(*(st.integers(*span) for span in [(0, 5000), (1, 132), (1, 64), (1, 40), (1, 16)]))
def test_a_schedule_covers_every_unit_once_and_idles_no_program(longest, limit, least, most, step):
    schedule = balanced(longest, limit, least=least, most=most * step, step=step)
    programs, chunk = schedule.programs(limit), schedule.chunk
    assert programs <= limit and chunk <= most * step and chunk % step == 0
    starts = [range(p * chunk, schedule.longest, programs * chunk) for p in range(programs)]
    assert all(starts)
    assert sorted(s for turns in starts for s in turns) == list(range(0, max(longest, 1), chunk))


@seeded
@given(st.lists(st.integers(-5, 200_000).filter(bool), max_size=30))
def test_live_blocks_never_overlap(steps):
    """A positive step allocates that many bytes, and a negative one frees a block."""
    size, live = 1 << 20, []
    heap = Heap(HostRegion(size), size)
    for step in steps:
        if step < 0 and live:
            heap.free(live.pop(step % len(live)))
        elif step > 0:
            try:
                live.append(heap.allocate(step))
            except symfuse.HeapExhaustedError:
                assert live
        spans = sorted((heap.offset_of(t), heap.offset_of(t) + t.nbytes) for t in live)
        edges = [(0, workspace_size(size)), *spans, (size, size)]
        assert all(before[1] <= after[0] for before, after in pairwise(edges))


@seeded
@given(st.lists(st.integers(-9, 3000).filter(bool), max_size=60))
def test_a_block_goes_in_the_first_gap_that_fits(steps):
    size, live = 1 << 20, []
    heap = Heap(HostRegion(size), size)
    for step in steps:
        if step < 0 and live:
            heap.free(live.pop(step % len(live)))
        elif step > 0:
            taken = {(heap.offset_of(t) + at) // 512 for t in live for at in range(0, len(t), 512)}
            starts = range(workspace_size(size), size, 512)
            fits = (s for s in starts if taken.isdisjoint(range(s // 512, -(-(s + step) // 512))))
            live.append(heap.allocate(step))
            assert heap.offset_of(live[-1]) == next(fits)


def test_an_allocation_does_not_look_at_those_before_it():
    heap = Heap(HostRegion(8 << 20), 8 << 20)
    blocks = [heap.allocate(1) for _ in range(10_000)]
    assert len(heap._gaps) == 1  # All that it searches.
    for block in blocks[::2] + blocks[1::2]:
        heap.free(block)
    assert len(heap._gaps) == 1 and heap.offset_of(heap.allocate(1)) == workspace_size(8 << 20)


@seeded
@given(st.integers(1, 1 << 36))
def test_the_heap_size_that_an_error_names_is_enough(nbytes):
    size = heap_size_for(nbytes)
    assert size - workspace_size(size) >= nbytes


def test_releases_wait_for_the_end_of_a_capture(monkeypatch):
    released = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    outside_capture(lambda: released.append("first"))
    assert not released
    monkeypatch.undo()
    outside_capture(lambda: released.append("second"))
    assert released == ["first", "second"]


def test_gpu_memory_is_allocated_in_whole_large_pages():
    driver = mock.Mock(**{"malloc.return_value": 0})
    with mock.patch.multiple(gpu, torch=mock.MagicMock(), weakref=mock.Mock()):
        for nbytes in (1, 2 << 20, (2 << 20) + 1):
            gpu.GpuRegion(None, driver, nbytes, signals=False)
    assert [call.args[0] for call in driver.malloc.call_args_list] == [2 << 20, 2 << 20, 4 << 20]
