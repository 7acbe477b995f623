"""One rank of a run. `--ranks` starts this module, with the options as JSON."""

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Callable

import torch
import triton

import symfuse
from symfuse.bench import crossovers, plot, table
from symfuse.bench.case import Case
from symfuse.bench.contender import Contender
from symfuse.bench.deadline import deadline
from symfuse.bench.harness import Harness
from symfuse.bench.lineup import Lineup
from symfuse.bench.options import OVER_RANKS, SOAK, Options
from symfuse.bench.plan import plan
from symfuse.bench.progress import Progress
from symfuse.bench.report import Point, Report, is_ours
from symfuse.bench.slots import slot_bytes
from symfuse.bench.soak import run as soak
from symfuse.bench.team import FailedError, Team, UnavailableError
from symfuse.runtime.version import __version__

Work = list[tuple[Case, Point]]


def main(options: Options) -> int:
    """Returns 1 if symfuse failed or was wrong. What a peer does changes only the report."""
    try:
        if options.operations == [SOAK]:
            return soak.main(options)
        with symfuse.init("64MiB", options.device, options.timeout) as ctx:
            if problem := options.problem(ctx.world_size):
                if ctx.rank == 0:
                    _say(f"error: {problem}")
                return 2
            if ctx.device.type == "cuda":
                torch.cuda.synchronize()
                torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
            with deadline(options.timeout, lambda: _say("start-up did not end within --timeout")):
                run = Run(options, Team(ctx))
            return run.finish()
    except symfuse.SymfuseError as error:
        _say(f"error: {error}")
        return 1


class Run:
    def __init__(self, options: Options, team: Team) -> None:
        self._options, self._team = options, team
        self._failed = False
        self._harness = harness = Harness(options, team)
        self._work = [(case, harness.point(case)) for case in plan(options, team)]
        self._report = Report(
            hardware=team.hardware,
            world_size=team.world_size,
            ranks_per_gpu=team.ranks_per_gpu,
            copy_gb_per_s=harness.bytes_per_us / 1e3,
            rotated=harness.rotated,
            replays=harness.replays,
            timed_on=OVER_RANKS[options.over_ranks],
            blocking=options.blocking or None,
            software={
                "symfuse": __version__,
                "torch": str(torch.__version__),
                "triton": triton.__version__,
            },
            notes=list(dict.fromkeys(case.note for case, _ in self._work if case.note)),
            points=[point for _, point in self._work],
        )
        if any(case.flops for case, _ in self._work):
            self._report.gemm_tflop_per_s = harness.flops_per_us / 1e6
        if harness.taking_turns:
            self._report.notes.append(
                "The ranks took turns on their GPU. Use --mps for real times."
            )

    def finish(self) -> int:
        """Run contender after contender, so that one that hangs costs only those behind it."""
        arena_bytes = max(512, *(slot_bytes(c.specs) * point.copies for c, point in self._work))
        cleanup = contextlib.ExitStack()
        turns = []
        for sms in dict.fromkeys(case.sms for case, _ in self._work):
            lineup = Lineup(self._options, self._team, sms, arena_bytes, self._report, cleanup)
            work = [(case, point) for case, point in self._work if case.sms == sms]
            turns += [(name, start, work) for name, start in lineup.entries().items()]
        say = _say if self._team.rank == 0 else lambda _: None
        progress = Progress(sum(len(work) for *_, work in turns), say)
        try:
            for turn in turns:
                self._enter(*turn, progress)
            self._report.complete = True
        finally:
            self._publish()
        if self._options.tuning and self._team.rank == 0:
            self._store()
        # Not after an error: closing is collective, and the other ranks may be anywhere.
        with deadline(self._options.timeout, lambda: _say("a contender did not close in time")):
            self._team.gather(None)
            cleanup.close()
        return int(self._failed)

    def _enter(
        self, name: str, start: Callable[[], Contender], work: Work, progress: Progress
    ) -> None:
        try:
            # FlashInfer builds its kernels on first use, which takes minutes.
            with self._limit(f"starting {name}", 10 if name == "flashinfer" else 1):
                contender = self._team.agree(start)
        except UnavailableError as error:
            for _, point in work:
                self._skip(name, point, error)
            progress.drop(len(work))
            progress.remark(f"{name} cannot run: {error}")
            return
        for title, pairs in itertools.groupby(work, lambda pair: pair[1].title):
            for case, point in pairs:
                progress.begin(f"{name} {title}")
                try:
                    with self._limit(f"{name} {case.operation} at {case.size} bytes"):
                        result = self._harness.measure(contender, case, point)
                except UnavailableError as error:
                    self._skip(name, point, error)
                    progress.drop(1)
                else:
                    point.results[name] = result
                    self._failed |= is_ours(name) and bool(result.wrong)
                    progress.end()
            self._save()
        torch.cuda.empty_cache()  # the next one may allocate outside PyTorch

    def _skip(self, name: str, point: Point, error: UnavailableError) -> None:
        point.skipped[name] = str(error)
        self._failed |= is_ours(name) and isinstance(error, FailedError)

    def _limit(self, step: str, times: int = 1) -> contextlib.AbstractContextManager[None]:
        seconds = self._options.timeout * times
        note = f"Stopped after {seconds:g} s in {step}. Raise --timeout, or time a smaller size."
        last_words = functools.partial(self._give_up, note)
        return deadline(seconds, last_words if self._team.rank == 0 else None)

    def _give_up(self, note: str) -> None:
        _say(note)
        self._report.notes.append(note)
        self._publish()

    def _save(self) -> None:
        if self._options.json and self._team.rank == 0:
            self._report.save(self._options.json)

    def _publish(self) -> None:
        self._save()
        if self._team.rank == 0:
            if not self._options.tuning or self._failed or not self._report.complete:
                print(table.render(self._report), flush=True)
            if self._options.plot and self._report.complete:
                plot.draw([self._report], self._options.plot)

    def _store(self) -> None:
        if self._failed:
            _say("no table was stored, because an algorithm failed or was wrong")
        elif self._harness.taking_turns:
            _say("no table was stored, because the ranks took turns on their GPU: use --mps")
            self._failed = True
        else:
            print(crossovers.store(self._report), flush=True)


def _say(message: str) -> None:
    print(f"symfuse: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main(Options(**json.loads(sys.argv[1]))))
