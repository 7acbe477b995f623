"""How far a run has come, and how long the rest may take."""

from collections.abc import Callable
from time import monotonic

_QUIET_SECONDS = 10.0


class Progress:
    """The time left assumes that each step to come takes as long as the mean step so far."""

    def __init__(self, steps: int, say: Callable[[str], None]) -> None:
        self._steps, self._say = steps, say
        self._done, self._spent, self._last_message = 0, 0.0, ""
        self._started = self._step_started = self._last_said = monotonic()

    def begin(self, message: str) -> None:
        """Announce a step, unless it repeats what was said a moment ago."""
        self._step_started = monotonic()
        if message == self._last_message and self._step_started < self._last_said + _QUIET_SECONDS:
            return
        self._last_message, self._last_said = message, self._step_started
        message += f": {self._done + 1} of {self._steps}"
        if self._done:
            message += f", about {_duration(self._spent / self._done * self._to_come)} left"
        self.remark(message)

    def end(self) -> None:
        self._done += 1
        self._spent += monotonic() - self._step_started

    def drop(self, steps: int) -> None:
        """These do not run, and so say nothing of the others' pace."""
        self._steps -= steps

    def remark(self, message: str) -> None:
        self._say(f"[{monotonic() - self._started:5.1f} s] {message}")

    @property
    def _to_come(self) -> int:
        return self._steps - self._done


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
