"""The time of an engine's step, from the tokens that a client receives."""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple

from symfuse.bench.engine.lineup import STREAM_INTERVAL, Kind
from symfuse.bench.engine.process import Engine, EngineError
from symfuse.bench.engine.report import Step

_PROMPT = 8
_LEAD = 1 + STREAM_INTERVAL  # The tokens up to a sequence's second event.
FEWEST_STEPS = 2 * STREAM_INTERVAL
"""Fewer do not hold two events of a sequence once the whole batch runs."""


class Arrival(NamedTuple):
    ms: float
    """Since the request."""
    tokens: int
    """Of its sequence so far."""


def decode_length(steps: int) -> int:
    """Of a sequence that is timed for so many steps."""
    return _PROMPT + _LEAD + steps


def time_step(kind: Kind, engine: Engine, step: Step, steps: int) -> float:
    """In milliseconds."""
    if step.phase == "prefill":
        return _generate(kind, engine, 1, step.tokens, 1)[0][-1].ms
    return pace(_generate(kind, engine, step.tokens, _PROMPT, _LEAD + steps))


def pace(sequences: list[list[Arrival]]) -> float:
    """The median sequence's time a token, while all of them are decoding.

    Admitting a large batch takes as long as dozens of steps, and varies by a third.
    """
    start = max(next(it.ms for it in arrivals if it.tokens >= _LEAD) for arrivals in sequences)
    end = min(arrivals[-1].ms for arrivals in sequences)
    spans = [[it for it in arrivals if start <= it.ms <= end] for arrivals in sequences]
    paces = [
        (span[-1].ms - span[0].ms) / (span[-1].tokens - span[0].tokens)
        for span in spans
        if span and span[-1].tokens > span[0].tokens
    ]
    if not paces:
        raise EngineError(
            f"a batch of {len(sequences)} ran together for too few steps to be timed: raise -n"
        )
    return statistics.median(paces)


def _generate(
    kind: Kind, engine: Engine, batch: int, prompt: int, tokens: int
) -> list[list[Arrival]]:
    prompts = [[(7 * row + 13 * i) % 251 for i in range(prompt)] for row in range(batch)]
    sequences: dict[int, list[Arrival]] = defaultdict(list)
    start = time.perf_counter()
    for index, so_far in kind.ask(engine, prompts, tokens):
        sequences[index].append(Arrival(1e3 * (time.perf_counter() - start), so_far))
    if (made := sum(arrivals[-1].tokens for arrivals in sequences.values())) != batch * tokens:
        raise EngineError(f"an engine made {made} tokens, where {batch * tokens} were asked for")
    return [*sequences.values()]
