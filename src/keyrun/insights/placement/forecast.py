"""What a change would have done to waits and cost, had it been made before the days that are known."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from keyrun.insights.placement.history import History, JobIndex, Series, Times
from keyrun.insights.placement.jobs import gained
from keyrun.insights.placement.runners import OwnRunners, folded
from keyrun.insights.placement.values import CostChange, Move, Target, Waits
from keyrun.insights.prices import STANDARD
from keyrun.insights.runner_names import lasting_name
from keyrun.insights.settings import CostSettings
from keyrun.insights.tallies import spread, whole_minutes
from keyrun.insights.values import Included


class _Moved(NamedTuple):
    series: Series
    times: Times
    target: Target


class Forecast:
    def __init__(
        self, history: History, moves: Sequence[Move], targets: Sequence[Target], own_runners: OwnRunners
    ) -> None:
        self._own = own_runners
        self._runners = own_runners.matching(each for each in targets if each.side != "github")
        self._moved: list[_Moved] = []
        self._there: list[Times] = []
        self._staying: list[Times] = []
        """On the own runners that the others would join."""
        index, names = JobIndex(moves), {lasting_name(runner.name) for runner in self._runners}
        hosted = {folded(each.labels) for each in targets if each.side == "github"}
        for series, times in history.series.items():
            rows = index.find(series.workflow, series.occasion, series.name) if series.sees_variables else []
            target = next((each for row in rows if row.outcome == "moves" for each in gained(row)), None)
            is_on_own = series.place.side == "own" and series.runner in names
            if is_on_own or (series.place.side == "github" and folded(series.labels) in hosted):
                self._there.append(times)
            if target:
                self._moved.append(_Moved(series, times, target))
            elif is_on_own:
                self._staying.append(times)

    def waits(self) -> Waits:
        count = sum(runner.is_online for runner in self._runners)
        joining = [each.times for each in self._moved if each.target.side == "own"]
        queued = _queue([*joining, *self._staying], count) if joining and count else ()
        now, there = (
            chain(*(times.waits for times in some)) for some in ([each.times for each in self._moved], self._there)
        )
        return Waits(spread(now), spread(there), spread(queued), count)

    def cost(self, settings: CostSettings, is_private: bool, included: Callable[[], Included]) -> CostChange:
        """A job keeps its time, except that it is slower on a private repository's standard runner."""
        standard, larger, own = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0]

        def add(when: int, kind: str | None, machine: str | None, runs: Sequence[float]) -> None:
            if machine is not None:
                power = settings.power_of(machine)
                watts = power.loaded_watts - power.idle_watts * power.is_always_on
                hourly = watts / 1000 * settings.kwh_price + power.wear_per_hour
                own[when] += settings.in_usd(hourly * sum(runs) / 3600)
            elif kind and (is_private or kind not in STANDARD):
                usd = sum(map(whole_minutes, runs)) * settings.price(kind)
                (standard if kind in STANDARD else larger)[when] += usd

        for series, times, target in self._moved:
            place = series.place
            add(0, place.kind, place.name if place.side == "own" else None, times.runs)
            if target.side == "own":
                add(1, None, next((each.machine for each in self._own.matching([target])), ""), times.runs)
            else:
                kind = self._own.price_kind(target)
                slowdown = settings.hosted_slowdown if place.side == "own" and kind in STANDARD else 1
                add(1, kind, None, [seconds * slowdown for seconds in times.runs])
        hosted = larger[1] - larger[0]
        if more := standard[1] - standard[0]:
            account = included()
            over = (account.used_minutes - account.minutes) * settings.price("linux")
            hosted += max(0, over + more) - max(0, over)
        runs = [seconds for each in self._moved for seconds in each.times.runs]
        amounts = standard[0] + larger[0], standard[1] + larger[1], hosted, own[1] - own[0], hosted + own[1] - own[0]
        return CostChange(len(runs), round(sum(runs) / 60), *(round(float(usd), 4) for usd in amounts))


def _queue(jobs: Iterable[Times], runners: int) -> list[int]:
    """Each job's wait, if they are served in the order that they came in."""
    free_at, waits = [0.0] * runners, []
    for created, seconds in sorted(chain(*(zip(times.created, times.runs, strict=True) for times in jobs))):
        start = max(created, free_at[0])
        heapq.heapreplace(free_at, start + seconds)
        waits.append(round(start - created))
    return waits
