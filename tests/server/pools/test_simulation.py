"""Seeded days of load, with the decisions that the server makes."""

from collections import Counter, defaultdict

import pytest

from keyrun.admission.budgets import Account, Budget, day_of
from keyrun.admission.prices import Rates, Size, billed_vcpus, cost, nano
from keyrun.insights.tallies import spread
from keyrun.model.units import GIB
from keyrun.pools.forecast import forecast, made_up
from keyrun.pools.settings import LaneLimits, Settings
from keyrun.pools.simulation import START_S, Simulation
from keyrun.pools.values import Load

pytestmark = pytest.mark.pools

FLOOR = 64
LANES = tuple(
    LaneLimits(lane, floor, None) for lane, floor in {"release": 1, "main": 1, "people": 1, "agents": FLOOR}.items()
)
HOSTS = [Size(64, 256 * GIB)] * 8


def waits(played, lane):
    return spread(
        round(job.started_at - job.arrival.at) for job in played.jobs if job.arrival.lane == lane and job.started_at
    )


def moments(played):
    """Each start and end, in order, with what each lane has then. A runner counts from when it is asked for."""
    ran = [job for job in played.jobs if job.started_at is not None]
    events = [(job.started_at - START_S, 1, job) for job in ran] + [
        (job.started_at + job.arrival.seconds, 0, job) for job in ran
    ]
    used = Counter()
    for at, is_start, job in sorted(events, key=lambda event: (round(event[0], 6), event[1])):
        yield at, is_start, job, used
        used[job.arrival.lane] += billed_vcpus(job.arrival.size) * (1 if is_start else -1)


class Watched(Simulation):
    least = float("inf")
    """What agents had while they waited, whenever a lane that had its own floor got more."""

    def _grant(self, job, runner):
        is_passed_over = job.lane != "agents" and any(kind[0] == "agents" for kind in self._waiting)
        if is_passed_over and self._in_use[job.lane]:
            self.least = min(self.least, self._in_use["agents"])
        super()._grant(job, runner)


def test_with_10000_agent_pull_requests_people_wait_a_tenth_and_agents_keep_their_floor():
    load = Load(Settings(lanes=LANES), HOSTS, [], Rates(), made_up(10_000, 300, seed=1))
    played, first_come = Watched(load).run(), Simulation(load, has_lanes=False).run()
    assert all(job.state == "done" for job in played.jobs)
    assert waits(first_come, "people").p95 > 3600, "the pool is overloaded"
    assert waits(played, "people").p95 <= waits(first_come, "people").p95 / 10
    assert max(sum(used.values()) for *_, used in moments(played)) <= 512
    assert FLOOR <= played.least < 512


@pytest.mark.parametrize("floor", [FLOOR, 0])
def test_agents_keep_their_floor_when_people_alone_would_fill_the_pool(floor):
    lanes = (*LANES[:3], LaneLimits("agents", floor, None))
    assert Watched(Load(Settings(lanes=lanes), HOSTS[:3], [], Rates(), made_up(700, 2500, seed=2))).run().least == floor


def test_with_10000_agent_pull_requests_a_budget_is_passed_only_by_jobs_that_were_running():
    cap, rates = nano(30), Rates()
    load = Load(
        Settings(lanes=LANES), HOSTS, [Budget(Account("agent", "*"), "day", cap)], rates, made_up(10_000, 300, seed=1)
    )
    played = Simulation(load).run()
    ended, spent, held = defaultdict(int), defaultdict(int), 0
    for at, is_start, job, _ in moments(played):
        if job.arrival.lane == "agents":
            key, price = (job.arrival.accounts[1], job.day), cost(rates, job.arrival.size, job.arrival.seconds)
            if is_start:
                assert ended[key] < cap, "what had ended by then had used the budget up"
                spent[key] += price
                held += day_of(at) > day_of(job.arrival.at)
            else:
                ended[key] += price
    assert held > 5000 and spent == {
        key: amount for key, amount in played.spent.items() if key[0].kind == "agent" and amount
    }
    assert cap * 0.95 < max(spent.values()) < cap * 1.05
    assert not any(job.started_at is None for job in played.jobs if job.arrival.lane != "agents")


def test_without_suffixes_the_forge_decides_and_lanes_cannot_help_people():
    found = {}
    for has_suffixes in (True, False):
        load = Load(Settings(), HOSTS[:1], [], Rates(), made_up(1500, 50, seed=3, has_suffixes=has_suffixes))
        found[has_suffixes] = forecast(load).lanes[2]
        assert forecast(load).lanes[2] == found[has_suffixes], "a seed gives one answer"
    assert found[True].wait_p95_s * 10 < found[True].fcfs_p95_s < found[False].wait_p95_s * 2
