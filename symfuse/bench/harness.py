"""Checks and times one contender on one case, the same way for all."""

import dataclasses
import math

from symfuse.bench.case import Case, Trial
from symfuse.bench.contender import Contender, Setting
from symfuse.bench.options import Options
from symfuse.bench.report import Point, Result
from symfuse.bench.slots import Slots
from symfuse.bench.team import Team, UnavailableError
from symfuse.bench.timing import Clock, captured, copy_bandwidth, cycle

_MOST_CALLS = 128
_MOST_EAGER_CALLS = 32
_REPLAY_US = 1500.0  # long enough to hide a graph's launch
_TAKING_TURNS_US = 500.0  # a barrier takes a few when ranks run at once, and thousands when not


class Harness:
    def __init__(self, options: Options, team: Team) -> None:
        self._options, self._team = options, team
        self.rotated = options.rotate and team.on_gpu
        self.replays = options.replays if team.on_gpu else 0
        self._clock = Clock(team, cold=self.rotated)
        barrier_us = max(team.gather(min(self._clock.eager([team.align] * 16))))
        self.taking_turns = team.ranks_per_gpu > 1 and barrier_us > _TAKING_TURNS_US
        self.bytes_per_us = copy_bandwidth(team)

    def point(self, case: Case) -> Point:
        """Settle how `case` is timed, from values that all ranks and contenders share."""
        sharing = self._team.ranks_per_memory
        floor_us = case.memory_bytes * sharing / self.bytes_per_us
        calls = self._options.calls or self._calls(floor_us)
        copies = 1
        if self.rotated and case.inputs:
            # An input is read again only after twice the L2 of others. If a replay is too short
            # for that, each call has its own, and the clock empties the L2 between replays.
            read = sharing * sum(spec.nbytes for spec in case.inputs.values())
            copies = min(calls, math.ceil(2 * self._team.l2_bytes / read))
        return Point(
            operation=case.operation,
            size=case.size,
            count=case.count,
            dtype=self._options.dtype,
            reduction=case.reduction,
            rows=case.rows,
            hidden=case.hidden,
            quant=case.quant,
            memory_bytes=case.memory_bytes,
            link_bytes=case.link_bytes,
            floor_us=floor_us,
            calls=calls,
            copies=copies,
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
                result = self._try(setting, slots, trial, point.calls)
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

    def _try(self, setting: Setting, slots: Slots, trial: Trial, count: int) -> Result:
        team, clock = self._team, self._clock
        slots.reset(trial.inputs)
        calls = team.agree(lambda: [setting(slot) for slot in slots.all])
        # The last slot, so that a contender that ignores a view's offset is caught. Nothing waits
        # for the device until all ranks are known to have launched.
        first = team.agree(calls[-1])
        wrong = sum(team.gather(trial.count_wrong(first))) if self._options.check else None

        def eager() -> list[float]:
            for call in cycle(calls, self._options.warmup):
                call()
            return clock.eager(cycle(calls, self._options.calls or min(count, _MOST_EAGER_CALLS)))

        eager_us, graph_us = clock.slowest(team.agree(eager)), None
        if self.replays:
            with captured(team, cycle(calls, count)) as graph:
                graph_us = clock.slowest(clock.replayed(graph, count, self.replays))
        return Result(graph_us=graph_us, eager_us=eager_us, wrong=wrong, setting="")
