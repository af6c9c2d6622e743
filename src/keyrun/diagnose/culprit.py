"""Which change broke a task that may also fail by chance: a Bayesian search.

State 0 is the good commit, and state N the last change. Suspect K says that every state from K on fails. Suspect N + 1
says that none does, and the failure that was seen was a flake. A pass clears a state and all before it. A failure only
counts for as much as flakes are rare.
"""

import math
from typing import NamedTuple

CONFIDENCE = 0.99

_NO_CULPRIT = 0.4
_BROKEN_AT_GOOD = 0.005
_RATES = (0.002, 0.03, 0.08, 0.14, 0.2, 0.35, 0.5, 0.7)
_RATES_BEFORE = (0.6, 0.15, 0.1, 0.07, 0.06, 0.015, 0.004, 0.001)
"""How likely each flake rate is for a task with no history."""


class Record(NamedTuple):
    """A task's history: its tries of keys that have passed, and how many of those failed."""

    tries: float = 0
    flakes: float = 0


class Search:
    def __init__(self, changes: int, record: Record) -> None:
        self._last = changes
        self._cleared = -1
        self._failures = [0] * (changes + 1)
        self._passes = 0
        self._untestable: set[int] = set()
        self._record = record

    def observe(self, state: int, *, passed: bool) -> None:
        if passed:
            self._cleared = max(self._cleared, state)
            self._passes += 1
        else:
            self._failures[state] += 1

    def skip(self, state: int) -> None:
        self._untestable.add(state)

    def best(self) -> tuple[range, float]:
        """The likeliest suspects, several if no state between them can be tested, and their probability."""
        chances = [sum(row) for row in self._chances()]
        groups, start = [], 0
        for suspect in range(len(chances)):
            if suspect not in self._untestable:
                groups.append((range(start, suspect + 1), sum(chances[start : suspect + 1])))
                start = suspect + 1
        return max(groups, key=lambda group: group[1])

    def next_state(self) -> int | None:
        """The one whose result says most. None when the search is sure."""
        suspects, chance = self.best()
        if chance >= CONFIDENCE:
            is_good_untried = self._cleared < 0 and not self._failures[0] and 0 not in self._untestable
            return 0 if suspects.start == 1 and is_good_untried else None
        if not self._failures[self._last] and self._last not in self._untestable:
            return self._last  # one pass there ends the search
        rows = self._chances()
        gains = {}
        sound = [sum(column) for column in zip(*rows, strict=True)]
        for state, row in enumerate(rows[:-1]):
            sound = [left - gone for left, gone in zip(sound, row, strict=True)]
            if state > self._cleared and state not in self._untestable and (still := sum(sound)) > 1e-12:
                passes = sum(chance * (1 - rate) for chance, rate in zip(sound, _RATES, strict=True))
                gains[state] = _entropy(passes) - still * _entropy(passes / still)
        return max(gains, key=gains.__getitem__, default=None)

    def _chances(self) -> list[list[float]]:
        """By suspect and flake rate."""
        tries, flakes = self._record
        passes = self._passes + max(0, tries - flakes)
        each = (1 - _NO_CULPRIT - _BROKEN_AT_GOOD) / self._last
        rows = []
        for suspect, before in enumerate([_BROKEN_AT_GOOD, *[each] * self._last, _NO_CULPRIT]):
            flakes += self._failures[suspect - 1] if suspect else 0
            rows.append(
                [
                    math.log(before * weight) + flakes * math.log(rate) + passes * math.log(1 - rate)
                    if suspect > self._cleared
                    else -math.inf
                    for rate, weight in zip(_RATES, _RATES_BEFORE, strict=True)
                ]
            )
        top = max(map(max, rows))
        rows = [[math.exp(value - top) for value in row] for row in rows]
        total = sum(map(sum, rows))
        return [[value / total for value in row] for row in rows]


def _entropy(chance: float) -> float:
    return -sum(side * math.log2(side) for side in (chance, 1 - chance) if side > 0)
