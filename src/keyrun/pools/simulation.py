"""Replaying load against a policy, with the server's own decisions. No I/O.

The forge gives each runner the oldest job that has its label, whichever job the runner was started for.
"""

import heapq
import itertools
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from keyrun.admission.budgets import Account, Ledger, Period, day_of
from keyrun.admission.choice import Choice, Request, Turns
from keyrun.admission.lanes import DEFAULT_LIMITS, Lane
from keyrun.admission.prices import Size, billed_vcpus, cost
from keyrun.model.times import DAY_S
from keyrun.pools.labels import lane_named
from keyrun.pools.scheduling import hold_of, left_of, next_job, out_of_turn, overcommitted
from keyrun.pools.values import Arrival, Load

START_S = 10
"""From a grant until the runner has a job."""
_TICK_S = 60
_AFTERWARDS_S = 7 * DAY_S


@dataclass(eq=False)
class Played:
    arrival: Arrival
    estimate: int
    lane: Lane
    """As the policy sees it."""
    state: Literal["queued", "granted", "running", "put_back", "refused", "done"] = "queued"
    started_at: float | None = None
    put_back: int = 0
    debit: int = 0
    day: int = 0
    runner: "_Runner | None" = field(default=None, repr=False)


@dataclass(eq=False)
class _Runner:
    host: int
    job: Played


class Simulation:
    def __init__(self, load: Load, *, has_lanes: bool = True) -> None:
        """Without lanes, the oldest job goes first."""
        self._load, self._limits = load, load.settings.limits if has_lanes else DEFAULT_LIMITS
        usual = defaultdict[object, list[float]](list)
        for each in load.arrivals:
            usual[each.repo, each.size].append(each.seconds)
        medians = {kind: statistics.median(seconds) for kind, seconds in usual.items()}
        self.jobs = [
            Played(
                each, cost(load.rates, each.size, medians[each.repo, each.size]), each.lane if has_lanes else "people"
            )
            for each in load.arrivals
        ]
        self.spent = Counter[tuple[Account, int]]()
        self._totals = Counter[Account]()
        self._whole = [overcommitted(size, load.settings.overcommit) for size in load.hosts]
        self._room = list(self._whole)
        self._waiting = defaultdict[object, list[tuple[float, int, Played]]](list)
        self._at_forge = defaultdict[object, deque[Played]](deque)
        self._running, self._put_back = dict[Played, None](), list[Played]()
        self._in_use = Counter[Lane]()
        self._turns: Turns = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._now = itertools.count(), 0.0

    def run(self) -> "Simulation":
        if not self.jobs:
            return self
        for job in self.jobs:
            self._at(job.arrival.at, partial(self._arrive, job))
        end = max(job.arrival.at for job in self.jobs) + _AFTERWARDS_S
        self._at(self._events[0][0], self._tick)
        while self._events and self._events[0][0] < end:
            self._now, _, happen = heapq.heappop(self._events)
            happen()
            self._grant_all()
        return self

    def _at(self, when: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), happen))

    def _arrive(self, job: Played) -> None:
        self._at_forge[job.arrival.repo, job.arrival.label].append(job)
        self._queue(job)

    def _queue(self, job: Played) -> None:
        job.state, job.runner = "queued", None
        kind = job.lane, job.arrival.size, job.arrival.accounts
        heapq.heappush(self._waiting[kind], (job.arrival.at, next(self._order), job))

    def _firsts(self) -> Iterator[Request[Played]]:
        for kind, queue in list(self._waiting.items()):
            while queue and queue[0][2].state != "queued":
                heapq.heappop(queue)
            if not queue:
                del self._waiting[kind]
                continue
            at, order, job = queue[0]
            yield Request(job, job.lane, job.arrival.size, job.arrival.accounts, job.estimate, (at, order))

    def _grant_all(self) -> None:
        asked: dict[Size, Choice[Played] | None] = {}
        for host, whole in enumerate(self._whole):
            while self._waiting and self._room[host].cpus > 0:
                if whole not in asked:
                    asked[whole] = next_job(
                        self._firsts(), whole, self._limits, self._in_use, self._turns, self._ledger()
                    )
                choice = asked[whole]
                if not choice or not choice.request.size.fits_in(self._room[host]):
                    break
                self._turns, job = choice.turns, choice.request.id
                self._room[host] = left_of(self._room[host], [job.arrival.size])
                self._grant(job, runner := _Runner(host, job))
                self._at(self._now + START_S, partial(self._take, runner))
                asked.clear()

    def _grant(self, job: Played, runner: _Runner) -> None:
        job.state, job.runner, job.day = "granted", runner, day_of(self._now)
        self._in_use[job.lane] += billed_vcpus(job.arrival.size)
        self._charge(job, job.estimate)

    def _release(self, job: Played, amount: int) -> None:
        self._in_use[job.lane] -= billed_vcpus(job.arrival.size)
        self._charge(job, amount)

    def _take(self, runner: _Runner) -> None:
        meant = runner.job
        job = self._at_forge[meant.arrival.repo, meant.arrival.label].popleft()
        if job.runner:
            job.runner.job, meant.runner = meant, job.runner
        else:
            self._release(meant, 0)
            self._queue(meant)
            hold = hold_of(job.arrival.accounts, job.estimate, self._limits[job.lane], self._ledger())
            asked = lane_named(job.arrival.label)
            overclaims = asked in ("main", "release") and asked != job.arrival.lane
            if (
                start := out_of_turn(hold, overclaims=overclaims, has_displaced=meant.arrival.lane == asked)
            ) != "admit":
                job.state = "refused" if start == "refuse" else "put_back"
                if start == "put_back":
                    job.put_back += 1
                    self._put_back.append(job)
                return self._free(runner.host, job)
            self._grant(job, runner)
        job.state, job.started_at, job.runner, self._running[job] = "running", self._now, runner, None
        return self._at(self._now + job.arrival.seconds, partial(self._end, runner.host, job))

    def _end(self, host: int, job: Played) -> None:
        job.state = "done"
        del self._running[job]
        self._release(job, cost(self._load.rates, job.arrival.size, job.arrival.seconds))
        self._free(host, job)

    def _free(self, host: int, job: Played) -> None:
        self._room[host] = Size(*map(sum, zip(self._room[host], job.arrival.size, strict=True)))

    def _tick(self) -> None:
        """As the watchdog does: costs are topped up, and jobs that were put back come again once there is room."""
        for job in self._running:
            so_far = cost(self._load.rates, job.arrival.size, self._now - (job.started_at or 0))
            self._charge(job, max(job.debit, so_far))
        ledger, promised = self._ledger(), Counter[Account]()
        still = []
        for job in self._put_back:
            accounts = job.arrival.accounts
            extra = max(promised[account] for account in accounts) if accounts else 0
            if hold_of(accounts, job.estimate + extra, self._limits[job.lane], ledger):
                still.append(job)
            else:
                promised.update(dict.fromkeys(accounts, job.estimate))
                self._arrive(job)
        self._put_back = still
        if self._events or self._waiting or still:
            is_idle = not self._events and not promised
            self._at(
                (day_of(self._now) + 1) * DAY_S if is_idle and not self._can_grant() else self._now + _TICK_S,
                self._tick,
            )

    def _can_grant(self) -> bool:
        return any(
            next_job(self._firsts(), whole, self._limits, self._in_use, {}, self._ledger())
            for whole in set(self._whole)
        )

    def _charge(self, job: Played, amount: int) -> None:
        for account in job.arrival.accounts:
            self.spent[account, job.day] += amount - job.debit
            self._totals[account] += amount - job.debit
        job.debit = amount

    def _ledger(self) -> Ledger:
        def spent(account: Account, period: Period) -> int:
            return self.spent[account, day_of(self._now)] if period == "day" else self._totals[account]

        return Ledger(self._load.budgets, spent)
