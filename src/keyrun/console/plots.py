"""Where the bars of a plot go."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

_ROUND_SECONDS = (2, 10, 20, 30, 60, 120, 240, 600, 1200, 1800, 3600, 7200, 14_400, 43_200, 86_400)
_LEAST_HEIGHT = 0.01


class Bar(NamedTuple):
    day: int
    series: int
    figure: float
    lower: float
    upper: float
    """As shares of the plot's height."""


class Bars(NamedTuple):
    top: float
    bars: list[Bar]


def bars(days: Sequence[object], paths: Sequence[str], is_overlaid: bool, unit: str) -> Bars:
    figures = [[attrgetter(path)(day) or 0 for path in paths] for day in days]
    top, found = _round_top(max(map(max if is_overlaid else sum, figures)), unit), []
    for day, own in enumerate(figures):
        for series, figure in enumerate(own):
            if figure:
                lower = 0 if is_overlaid else sum(own[:series]) / top
                found.append(Bar(day, series, figure, lower, lower + max(figure / top, _LEAST_HEIGHT)))
    return Bars(top, found)


def _round_top(highest: float, unit: str) -> float:
    """Its half is round too."""
    highest = max(highest, 0.02 if unit == "money" else 2)
    power = 10 ** math.floor(math.log10(highest))
    tops = [*(_ROUND_SECONDS if unit == "duration" else ()), *(step * power for step in (1, 2, 4, 6, 8, 10))]
    return float(next(top for top in tops if top >= highest - 1e-9))
