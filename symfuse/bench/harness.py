"""Checks and times one contender on one case, the same way for all."""

import dataclasses
import functools
import gc
import math
import operator
import statistics

import torch

from symfuse.bench.case import Call, Case, Trial
from symfuse.bench.contender import Contender, Setting
from symfuse.bench.options import Options
from symfuse.bench.producer import Producer
from symfuse.bench.report import Point, Result
from symfuse.bench.slots import Slots
from symfuse.bench.team import Team, UnavailableError
from symfuse.bench.timing import Calls, Clock, Lap, captured, copy_bandwidth, cycle, gemm_rate

_MOST_CALLS = 128
_MOST_EAGER_CALLS = 32
_REPLAY_US = 1500.0  # long enough to hide a graph's launch
_TAKING_TURNS_US = 500.0  # a barrier takes a few when ranks run at once, and thousands when not
_LEAST_US = 0.01  # a difference of two times can fall below zero


class Harness:
    def __init__(self, options: Options, team: Team) -> None:
        self._options, self._team = options, team
        self.replays = options.replays * options.cycles if team.on_gpu else 0
        self._clock = Clock(team, options)
        self.rotated = self._clock.cold
        barrier_us = max(team.gather(min(lap.done for lap in self._clock.eager([team.align] * 16))))
        self.taking_turns = team.ranks_per_gpu > 1 and barrier_us > _TAKING_TURNS_US
        self.bytes_per_us = copy_bandwidth(team)

    @functools.cached_property
    def flops_per_us(self) -> float:
        return gemm_rate(self._team)

    def point(self, case: Case) -> Point:
        """Settle how `case` is timed, from values that all ranks and contenders share."""
        sharing = self._team.ranks_per_memory
        floor_us = case.memory_bytes * sharing / self.bytes_per_us
        if case.flops:
            rate = self.flops_per_us * (2 if case.in_8_bits else 1)
            floor_us = max(floor_us, case.flops * sharing / rate)
        calls = self._options.calls or self._calls(floor_us)
        copies = 1
        if self.rotated and case.inputs:
            # An input is read again only after twice the L2 of others. If a replay is too short
            # for that, each call has its own, and the clock empties the L2 between replays.
            copies = min(calls, math.ceil(2 * self._team.l2_bytes / (sharing * case.read_bytes)))
        return Point(
            operation=case.operation,
            size=case.size,
            count=case.count,
            dtype=str(case.dtype).removeprefix("torch."),
            reduction=case.reduction,
            rows=case.rows,
            hidden=case.hidden,
            quant=case.quant,
            memory_bytes=case.memory_bytes,
            link_bytes=case.link_bytes,
            floor_us=floor_us,
            calls=calls,
            copies=copies,
            variant=", ".join(case.traits) or None,
            flops=case.flops,
            routed_bytes=case.routed_bytes,
        )

    def _calls(self, floor_us: float) -> int:
        if self.taking_turns or not self._team.on_gpu:
            return 1  # each takes milliseconds
        typical_us = 8 + 3 * floor_us
        return max(3, min(_MOST_CALLS, round(_REPLAY_US / typical_us)))

    def measure(self, contender: Contender, case: Case, point: Point) -> Result:
        """The contender's best, or `UnavailableError` on all ranks if no setting runs."""
        settings = self._team.agree(contender.settings, case)
        trial = self._team.agree(case.trial)
        slots = Slots(contender.arena, case.specs, point.copies)
        results, errors = [], []
        tried: dict[str, float | str] = {}
        for name, setting in settings.items():
            try:
                result = self._try(setting, case, slots, trial, point.calls)
                result.setting = self._team.agree(contender.confirm, name)
            except UnavailableError as error:
                errors.append((type(error), str(error)))  # its traceback would keep the data alive
                tried[name] = str(error)
            else:
                results.append(result)
                tried[result.setting] = "wrong result" if result.wrong else result.time_us
        if not results:
            kind, reason = errors[0]
            raise kind(reason)
        best = min(results, key=lambda result: (bool(result.wrong), result.time_us))
        return dataclasses.replace(best, tried=tried)

    def _try(self, setting: Setting, case: Case, slots: Slots, trial: Trial, count: int) -> Result:
        team, inputs = self._team, dict(trial.inputs)
        producer = Producer(inputs.pop("x"), case.rows) if case.behind_gemm and case.rows else None
        slots.reset(inputs)
        calls = team.agree(lambda: [setting(slot) for slot in slots.all])
        if producer:
            gemms = [producer.bind(slot) for slot in slots.all]
            calls = list(map(_behind, gemms, calls))
        # The last slot, so that a contender that ignores a view's offset is caught.
        wrong, peak_bytes = self._first_calls(calls[-1], case, trial)

        eager, replayed, host = self._times(calls, count)
        gemm_us = None
        if producer:
            alone = self._times(gemms, count)
            gemm_us = statistics.median(alone[1] or alone[0])
            eager, replayed = (
                [max(difference, _LEAST_US) for difference in map(operator.sub, both, gemm)]
                for both, gemm in zip((eager, replayed), alone[:2], strict=True)
            )
        return Result(
            graph_us=statistics.median(replayed) if replayed else None,
            eager_us=statistics.median(eager),
            wrong=wrong,
            setting="",
            repeats_us=replayed or eager,
            host_us=None if producer else statistics.median(host),
            gemm_us=gemm_us,
            peak_bytes=peak_bytes,
        )

    def _first_calls(self, call: Call, case: Case, trial: Trial) -> tuple[int | None, int | None]:
        """The wrong elements, and on a GPU the peak of memory of a case that is weighed.

        That is what the first call keeps, such as a workspace, and the most that the second adds.
        The first call's own peak would have the buffers of compilers that time their kernels.
        """
        team = self._team
        weighed = team.on_gpu and case.weighed
        if weighed:
            gc.collect()  # An earlier setting's model, which would otherwise go during this one.
        before = torch.cuda.memory_allocated() if weighed else 0
        first = team.agree(call)  # Nothing waits for the device until all ranks have launched.
        wrong = sum(team.gather(trial.count_wrong(first))) if self._options.check else None
        if not weighed:
            return wrong, None
        del first
        torch.cuda.empty_cache()  # The pools of earlier graphs, which a capture cannot reclaim.
        torch.cuda.reset_peak_memory_stats()
        team.agree(call)
        return wrong, max(team.gather(torch.cuda.max_memory_allocated() - before))

    def _times(self, calls: Calls, count: int) -> tuple[list[float], list[float], list[float]]:
        """Of each eager repeat, of each replay, and of the host in each eager repeat."""
        team, clock = self._team, self._clock

        def eager() -> list[Lap]:
            for call in cycle(calls, self._options.warmup):
                call()
            return clock.eager(cycle(calls, self._options.calls or min(count, _MOST_EAGER_CALLS)))

        host_us, eager_us = (clock.over_ranks([*it]) for it in zip(*team.agree(eager), strict=True))
        if not self.replays:
            return eager_us, [], host_us
        with captured(team, cycle(calls, count)) as graph:
            return eager_us, clock.over_ranks(clock.replayed(graph, count, self.replays)), host_us


def _behind(gemm: Call, collective: Call) -> Call:
    def call() -> object:
        gemm()
        return collective()

    return call
