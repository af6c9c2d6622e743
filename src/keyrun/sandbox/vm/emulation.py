"""Emulation must not be why a task times out. So while its guest computes, its time passes more slowly."""

from collections.abc import Callable

from keyrun.sandbox.supervisor import TICK_S

SLOWER = 20
"""About how many times, for an emulated processor."""
MOST_S = 45 * 60
"""That is added to a timeout. A lease leaves room for two such tries."""


class Stretch:
    def __init__(self, timeout_s: float, is_computing: Callable[[], bool], excuse: Callable[[float], None]) -> None:
        self._timeout_s = timeout_s
        self._is_computing = is_computing
        self._excuse = excuse
        self._elapsed_s = 0.0

    def look(self) -> bool:
        """Called at each tick. True ends the task."""
        self._elapsed_s += TICK_S
        self._excuse(TICK_S * (1 - 1 / SLOWER) * self._is_computing())
        return self.is_spent

    @property
    def was_needed(self) -> bool:
        return self._elapsed_s > self._timeout_s

    @property
    def is_spent(self) -> bool:
        return self._elapsed_s > self._timeout_s + MOST_S
