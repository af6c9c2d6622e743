"""How many guests of each shape should wait, going by the claims of the last minutes."""

from bisect import bisect_left
from collections import Counter

from keyrun.sandbox.vm.qemu import Shape

MEMORY_S = 600
BURST_S = 10
"""Claims this close together come faster than guests are sure to be replaced."""


class Demand:
    def __init__(self, usual: Shape, least: int, most: int, memory: float) -> None:
        """`memory` is what waiting and working guests may have together."""
        self._usual, self._least, self._most, self._memory = usual, least, most, memory
        self._claims: dict[Shape, list[float]] = {}

    def note(self, shape: Shape, now: float) -> None:
        self._claims.setdefault(shape, []).append(now)

    def wanted(self, now: float, memory_in_use: int) -> Counter[Shape]:
        """Each shape's largest burst. Where not all fit, every shape gets a first guest before any gets a second."""
        recent = ((shape, times[bisect_left(times, now - MEMORY_S) :]) for shape, times in self._claims.items())
        self._claims = {shape: times for shape, times in recent if times}
        busiest = sorted(self._claims.items(), key=lambda each: -len(each[1]))
        bursts = Counter({shape: largest_burst(times) for shape, times in busiest if len(times) > 1})
        bursts[self._usual] = max(bursts[self._usual], self._least - (bursts.total() - bursts[self._usual]))
        chosen, room = Counter[Shape](), self._memory - memory_in_use
        for turn in range(min(self._most, max(bursts.values()))):
            for shape, count in bursts.items():
                if turn < count and shape.memory <= room and chosen.total() < self._most:
                    chosen[shape] += 1
                    room -= shape.memory
        return chosen


def largest_burst(times: list[float]) -> int:
    return max(position + 1 - bisect_left(times, at - BURST_S) for position, at in enumerate(times))
