"""The heap's allocator: symmetric tensors from the bottom, and the pool's memory from the top."""

import bisect
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from symfuse.runtime.errors import HeapExhaustedError
from symfuse.runtime.memory.provider import Region
from symfuse.runtime.memory.segments import Segments
from symfuse.runtime.sizes import format_size, parse_size, round_up

ALIGNMENT = 512
MAX_WORKSPACE = 64 << 20
"""That a heap gives up. `HeapSize.for_programs` may add to it."""

_USUAL_PROGRAMS = 132  # An H100's, for which a workspace is sized.


def workspace_size(heap_size: int) -> int:
    """The bytes at the heap's start through which ordinary tensors stream."""
    return min(heap_size // 4, MAX_WORKSPACE) // ALIGNMENT * ALIGNMENT


def heap_size_for(tensor_bytes: int) -> int:
    """A heap size, in whole MiB, that leaves this much for tensors beside the workspace."""
    return round_up(tensor_bytes + min(tensor_bytes // 3 + 1, MAX_WORKSPACE), 1 << 20)


class HeapSize(NamedTuple):
    total: int
    workspace: int

    @staticmethod
    def of(size: "int | str | HeapSize") -> "HeapSize":
        if isinstance(size, HeapSize):
            return size
        return HeapSize(total := parse_size(size), workspace_size(total))

    def for_programs(self, programs: int) -> "HeapSize":
        """More programs get more workspace, on top, so that their staging buffers do not shrink.

        Among 304 programs and 8 ranks, the usual workspace has no buffer for a row of 7168.
        """
        extra = self.workspace * max(programs - _USUAL_PROGRAMS, 0) // _USUAL_PROGRAMS
        return HeapSize(*(nbytes + round_up(extra, ALIGNMENT) for nbytes in self))


WORKSPACE_ONLY = HeapSize(MAX_WORKSPACE, MAX_WORKSPACE)
"""For a context that serves ordinary tensors alone."""


@dataclass(slots=True)
class Zones:
    """Where a heap and its pool lie. Unlike the heap, this keeps no memory alive."""

    addresses: range
    pooled: range


NO_HEAP = Zones(range(0), range(0))


heaps_by_start: "weakref.WeakValueDictionary[int, Heap]" = weakref.WeakValueDictionary()


class Heap:
    """`allocate` gives the same offsets on every rank, whatever a rank's pool has taken."""

    def __init__(self, region: Region, size: int | HeapSize) -> None:
        self._region = region
        self._size, workspace = HeapSize.of(size)
        self.addresses = range(region.address, region.address + self._size)
        heaps_by_start[region.address] = self
        self.zones = Zones(self.addresses, range(0))
        self._blocks: dict[int, torch.UntypedStorage] = {}  # by offset
        self._gaps = [(workspace, math.inf)]
        """Ascending `(start, stop)` of the free ranges. The last runs past the heap's end."""
        self._floor = workspace
        """The pool stays above this offset. Kernels may still use what was freed below it."""
        self._reclaimed = 0
        with torch.inference_mode(False):  # Calls outside that mode write to it too.
            self.workspace = region.view(0, workspace)

    @property
    def pooled(self) -> range:
        """The addresses that the pool has or may take. They may differ from rank to rank."""
        return self.zones.pooled

    @cached_property
    def segments(self) -> Segments:
        """The pool's memory. Its first use builds a C library."""
        start = self.addresses.start
        segments = Segments(start + self._floor, start + self._size // ALIGNMENT * ALIGNMENT)
        self.zones.pooled = self.addresses[self._floor :]
        return segments

    def offset_of(self, tensor: torch.Tensor) -> int | None:
        """Where `tensor` starts in the heap, or None if it lies elsewhere."""
        address = tensor.data_ptr()
        return address - self.addresses.start if address in self.addresses else None

    def allocate(self, nbytes: int) -> torch.Tensor:
        """A uint8 tensor in the first gap that fits."""
        needed = round_up(nbytes, ALIGNMENT)
        index = next(i for i, (start, stop) in enumerate(self._gaps) if stop - start >= needed)
        start, stop = self._gaps[index]
        if not self._move_floor(max(self._floor, start + needed)):
            raise self._exhausted(nbytes, start + needed + self._pool_depth())
        block = self._region.view(start, nbytes)
        self._blocks[start] = block.untyped_storage()
        self._gaps[index : index + 1] = [(start + needed, stop)] * (start + needed < stop)
        return block

    def free(self, tensor: torch.Tensor) -> int:
        """Give back the block that `tensor` covers, and return its offset."""
        offset, block = self.offset_of(tensor), tensor.untyped_storage()
        if (
            offset is None
            or self._blocks.get(offset) is not block
            or tensor.nbytes != block.nbytes()
        ):
            problem = "not on its heap" if offset is None else "part of one, or was freed before"
            if tensor.data_ptr() in self.pooled:
                problem = "from its pool, and goes back when you drop it"
            raise ValueError(
                "free takes a whole tensor from this context's empty() or zeros(); this one is "
                + problem
            )
        del self._blocks[offset]
        start, stop = offset, float(offset + round_up(block.nbytes(), ALIGNMENT))
        index = bisect.bisect(self._gaps, (start, stop))
        if self._gaps[index][0] == stop:
            stop = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, stop))
        return offset

    def lend(self, nbytes: int) -> torch.Tensor:
        """A uint8 tensor that is a segment of the pool. It is released when its storage dies."""
        if not (address := self.segments.take(round_up(nbytes, ALIGNMENT))):
            raise self.last_refusal()
        block = self._region.view(address - self.addresses.start, nbytes)
        weakref.finalize(block.untyped_storage(), self.segments.release, address).atexit = False
        return block

    def reclaim(self, synchronize: Callable[[], None]) -> None:
        """Let either side have what the other has given up, once the device is done with it."""
        releases, reach = self.segments.state.releases, self._gaps[-1][0]
        if releases != self._reclaimed or reach < self._floor:
            synchronize()
            self.segments.reclaim(releases)
            self._reclaimed = releases
            self._move_floor(self._gaps[-1][0])

    def last_refusal(self) -> HeapExhaustedError:
        """The error for the last segment that the pool could not get."""
        state = self.segments.state
        depth = state.top - state.refused_below + state.refused_size
        return self._exhausted(state.refused_size, self._floor + depth)

    def _move_floor(self, offset: int) -> bool:
        if offset > self._size:
            return False
        if "segments" in vars(self):
            if not self.segments.set_floor(self.addresses.start + offset):
                return False
            self.zones.pooled = self.addresses[offset:]
        self._floor = offset
        return True

    def _pool_depth(self) -> int:
        return self.segments.depth if "segments" in vars(self) else 0

    def _exhausted(self, nbytes: int, needed: int) -> HeapExhaustedError:
        taken = sum(block.nbytes() for block in self._blocks.values())
        pool = f", the pool {format_size(depth)}" if (depth := self._pool_depth()) else ""
        enough = heap_size_for(needed - self.workspace.nbytes)
        return HeapExhaustedError(
            f"no room for {format_size(nbytes)} in the {format_size(self._size)} heap, where "
            f"tensors take {format_size(taken)}{pool} and the workspace "
            f"{format_size(self.workspace.nbytes)}: free some, "
            f"or use heap_size='{enough >> 20}MiB'"
        )
