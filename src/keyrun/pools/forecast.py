"""`keyrun pool simulate`: made-up load, and what a simulation comes to. No I/O."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from keyrun.admission.budgets import PERIODS, Account, AccountKind, Ledger, Period
from keyrun.admission.lanes import LANES, Lane
from keyrun.admission.prices import billed_vcpus, usd
from keyrun.insights.tallies import spread
from keyrun.model.times import DAY_S, HOUR_S
from keyrun.pools.labels import STANDARD
from keyrun.pools.simulation import Played, Simulation
from keyrun.pools.values import Arrival, Load

_AGENTS = 8
_MERGED = 0.05


class LaneForecast(NamedTuple):
    lane: Lane
    jobs: int
    never_started: int
    put_back: int
    wait_p50_s: int | None
    wait_p95_s: int | None
    fcfs_p95_s: int | None
    """On the same hosts and budgets, first come first served."""
    vcpu_hours: float
    usd: float


class BudgetForecast(NamedTuple):
    kind: AccountKind
    name: str
    period: Period
    cap_usd: float
    most_usd: float
    """On its dearest day, or in all."""


@dataclass(frozen=True)
class Forecast:
    jobs: int
    hosts: int
    vcpus: int
    lanes: list[LaneForecast]
    budgets: list[BudgetForecast]


def made_up(agent_pulls: int, people_pulls: int, seed: int, *, has_suffixes: bool = True) -> list[Arrival]:
    """One day. People work from 8 to 18, and so do half of the agents. Each pull request has one to three jobs."""
    rng, project, arrivals = random.Random(seed), Account("project", "example"), list[Arrival]()

    def add(count: int, lane: Lane, suffix: str, by_day: float) -> None:
        for _ in range(count):
            at = rng.uniform(8 * HOUR_S, 18 * HOUR_S) if rng.random() < by_day else rng.uniform(0, DAY_S)
            agent = [Account("agent", f"agent-{rng.randrange(_AGENTS) + 1}")] * (lane == "agents")
            for _ in range(rng.randint(1, 3)):
                machine, seconds = rng.choices(STANDARD, (6, 3, 1))[0], min(3600, 240 * rng.lognormvariate(0, 0.7))
                label = machine.label(suffix * has_suffixes)
                arrivals.append(Arrival(at, seconds, project.name, label, lane, machine.size, (project, *agent)))

    add(agent_pulls, "agents", "-agent", 0.5)
    add(people_pulls, "people", "", 1)
    add(round(_MERGED * (agent_pulls + people_pulls)), "main", "-main", 0.8)
    add(4, "release", "-release", 1)
    return sorted(arrivals, key=lambda each: each.at)


def forecast(load: Load) -> Forecast:
    played, baseline = Simulation(load).run(), Simulation(load, has_lanes=False).run()
    lanes = []
    for lane in LANES:
        own = [job for job in played.jobs if job.arrival.lane == lane]
        ran = [job for job in own if job.started_at is not None]
        hours = sum(billed_vcpus(job.arrival.size) * job.arrival.seconds for job in ran) / HOUR_S
        fcfs = spread(_waits([job for job in baseline.jobs if job.arrival.lane == lane])).p95
        counts = len(own), len(own) - len(ran), sum(bool(job.put_back) for job in own)
        spent = round(usd(sum(job.debit for job in own)), 2)
        lanes.append(LaneForecast(lane, *counts, *spread(_waits(ran)), fcfs, round(hours, 1), spent))
    most: dict[Period, Counter[Account]] = {"day": Counter(), "total": Counter()}
    for (account, _), amount in played.spent.items():
        most["day"][account] = max(most["day"][account], amount)
        most["total"][account] += amount
    book = Ledger(load.budgets, lambda *_: 0)
    budgets = [
        BudgetForecast(*account, period, usd(cap), round(usd(most[period][account]), 4))
        for account in sorted(most["total"])
        for period in PERIODS
        if (cap := book.cap(account, period)) is not None
    ]
    return Forecast(len(load.arrivals), len(load.hosts), sum(size.cpus for size in load.hosts), lanes, budgets)


def _waits(jobs: list[Played]) -> list[int]:
    return [round(job.started_at - job.arrival.at) for job in jobs if job.started_at is not None]
