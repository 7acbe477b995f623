"""Clocks. Each returns this rank's microseconds a call, once for every repeat."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from symfuse.bench.team import Team

Calls = Sequence[Callable[[], object]]

_EAGER_REPEATS = 3


class Clock:
    def __init__(self, team: Team, cold: bool) -> None:
        self._team = team
        # Ranks that share a GPU all read theirs, and together displace the whole L2.
        floats = 2 * team.l2_bytes // team.ranks_per_memory // 4
        self._filler = torch.zeros(floats, device=team.device) if cold else None

    def eager(self, calls: Calls) -> list[float]:
        times = []
        for _ in range(_EAGER_REPEATS):
            self._get_set()
            self._team.synchronize()
            start = time.perf_counter()
            for call in calls:
                call()
            self._team.synchronize()
            times.append((time.perf_counter() - start) * 1e6 / len(calls))
        return times

    def replayed(self, graph: torch.cuda.CUDAGraph, calls: int, replays: int) -> list[float]:
        events = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
            for _ in range(replays)
        ]
        # The first replay uploads the graph and lets the host get ahead. It never waits after
        # that, so the GPU finds each replay already queued behind its barrier.
        graph.replay()
        for start, end in events:
            self._get_set()
            start.record()
            graph.replay()
            end.record()
        self._team.synchronize()
        return [start.elapsed_time(end) * 1e3 / calls for start, end in events]

    def slowest(self, times: list[float]) -> float:
        """The median over repeats of the slowest rank."""
        return statistics.median(map(max, zip(*self._team.gather(times), strict=True)))

    def _get_set(self) -> None:
        if self._filler is not None:
            self._filler.sum()  # a read, so that no dirty lines are left for the timed calls
        self._team.align()


def cycle(calls: Calls, count: int) -> Calls:
    return list(itertools.islice(itertools.cycle(calls), count))


@contextlib.contextmanager
def captured(team: Team, calls: Calls) -> Iterator[torch.cuda.CUDAGraph]:
    """A graph of `calls`. It ends with the block: NCCL cannot close while one of its own lives."""
    graph = torch.cuda.CUDAGraph()

    def capture() -> None:
        # torch.cuda.graph would empty the allocator's cache every time. NCCL's watchdog thread
        # queries events meanwhile, which the default mode forbids.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()

    try:
        team.agree(capture)
        yield graph
    finally:
        graph.reset()


def copy_bandwidth(team: Team) -> float:
    """Bytes read plus written a microsecond, by one rank copying far more than any cache holds."""
    rate = 0.0
    team.synchronize()
    team.gather(None)  # the others are idle from here
    if team.rank == 0:
        size, copies = (2**29, 16) if team.on_gpu else (2**26, 1)
        source = torch.ones(size, dtype=torch.uint8, device=team.device)
        target = source.clone()
        for _ in range(3):
            team.synchronize()
            start = time.perf_counter()
            for _ in range(copies):
                target.copy_(source)
            team.synchronize()
            rate = max(rate, 2 * size * copies / (time.perf_counter() - start) / 1e6)
    return team.gather(rate)[0]
