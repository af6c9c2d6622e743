"""What one repository used of each place, before any of it is priced."""

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from keyrun.forge.actions_values import Run
from keyrun.insights.places import Place
from keyrun.insights.prices import STANDARD, System, is_rented
from keyrun.insights.settings import CostSettings
from keyrun.insights.tallies import Tally, day_of, whole_minutes
from keyrun.insights.window import Placed, Window

TINY_S = 30

_FREE_WORKFLOWS = ("dynamic/dependabot/", "dynamic/pages/")
_ENOUGH_TO_COMPARE = 3

JobKey = tuple[str, str]
"""A workflow's path and a job's name."""


@dataclass
class Bill:
    jobs: int = 0
    seconds: int = 0
    minutes: int = 0
    standard_usd: float = 0
    """What included minutes can pay for."""
    larger_usd: float = 0

    def add(self, other: "Bill") -> None:
        self.jobs, self.seconds, self.minutes = (
            self.jobs + other.jobs,
            self.seconds + other.seconds,
            self.minutes + other.minutes,
        )
        self.standard_usd += other.standard_usd
        self.larger_usd += other.larger_usd

    @property
    def list_usd(self) -> float:
        return self.standard_usd + self.larger_usd

    def usd(self, paid_share: float) -> float:
        return self.standard_usd * paid_share + self.larger_usd


def bill_for(run: Run, placed: Placed, settings: CostSettings, *, is_private: bool) -> Bill:
    job, _, place = placed
    bill = Bill(1, job.run_s, whole_minutes(job.run_s))
    if place.kind is not None and place.kind not in STANDARD:
        bill.larger_usd = bill.minutes * settings.price(place.kind)
    elif place.kind is not None and is_private and not run.workflow.startswith(_FREE_WORKFLOWS):
        bill.standard_usd = bill.minutes * settings.price(place.kind)
    return bill


@dataclass
class AtPlace:
    place: Place
    tally: Tally = field(default_factory=Tally)
    seconds: int = 0
    rerun_s: int = 0
    fork_jobs: int = 0
    seconds_by_day: Counter[int] = field(default_factory=Counter)
    starts: "array[float]" = field(default_factory=lambda: array("d"))
    ends: "array[float]" = field(default_factory=lambda: array("d"))
    times: "defaultdict[JobKey, array[int]]" = field(default_factory=lambda: defaultdict(lambda: array("q")))


class Usage:
    def __init__(self, window: Window, settings: CostSettings) -> None:
        self.window, self._settings = window, settings
        self.is_private = window.facts.about.is_private
        self.places: dict[str, AtPlace] = {}
        self.bill, self.tiny = Bill(), Bill()
        self.by_day: defaultdict[int, Bill] = defaultdict(Bill)
        self.by_job: defaultdict[JobKey, Bill] = defaultdict(Bill)
        self.by_system: defaultdict[System, Bill] = defaultdict(Bill)
        self.tiny_by_job: Counter[JobKey] = Counter()
        self.unpriced: Counter[tuple[str, ...]] = Counter()
        self.rented: Counter[tuple[str, ...]] = Counter()
        self._passes = defaultdict[tuple[JobKey, str], Bill](Bill)
        for run, jobs in window.runs(with_steps=False):
            for each in jobs:
                self._add(run, each)
        for runner in window.facts.runners or ():
            place = window.places.of_listed(runner)
            # It takes power with no job too. An organization's may be serving other repositories.
            if runner.status != "offline" and not runner.is_of_organization and not place.is_fleeting:
                self.places.setdefault(place.name, AtPlace(place))

    def on_github_usd(self, at: AtPlace) -> float:
        """A job that has passed in both places has its own ratio of times."""
        minutes = 0
        for key, times in at.times.items():
            here, there = (self._passes.get((key, name)) for name in (at.place.name, ""))
            slowdown = self._settings.hosted_slowdown
            if here and there and here.seconds and min(here.jobs, there.jobs) >= _ENOUGH_TO_COMPARE:
                slowdown = (there.seconds / there.jobs) / (here.seconds / here.jobs)
            minutes += sum(whole_minutes(seconds * slowdown) for seconds in times)
        return minutes * self._settings.price(at.place.system) if self.is_private else 0

    def _add(self, run: Run, placed: Placed) -> None:
        job, judgement, place = placed
        if place.side == "none" and job.has_passed:  # a check that another job posted
            return
        key, seconds = (run.workflow, job.name), job.run_s
        at = self.places.get(place.name) or self.places.setdefault(place.name, AtPlace(place))
        at.tally.add(job, judgement, is_timed=True)
        at.seconds += seconds
        at.rerun_s += seconds * (job.attempt > 1)
        at.fork_jobs += run.fork is not None
        if job.has_passed and (place.side == "own" or place.kind in STANDARD):
            self._passes[key, place.name if place.side == "own" else ""].add(Bill(1, seconds))
        if place.side == "own":
            at.seconds_by_day[day_of(job.created_at)] += seconds
            at.starts.append(job.started_at)
            at.ends.append(job.ended_at)
            at.times[key].append(seconds)
            if is_rented(job.labels):
                self.rented[job.labels] += seconds
        elif place.side == "github":
            self._charge(run, placed)

    def _charge(self, run: Run, placed: Placed) -> None:
        job, _, place = placed
        key, bill = (run.workflow, job.name), bill_for(run, placed, self._settings, is_private=self.is_private)
        if place.kind is None:
            self.unpriced[job.labels] += bill.minutes
        for each in (self.bill, self.by_day[day_of(job.created_at)], self.by_job[key], self.by_system[place.system]):
            each.add(bill)
        if bill.list_usd and bill.seconds <= TINY_S and job.conclusion != "cancelled":
            self.tiny.add(bill)
            self.tiny_by_job[key] += 1
