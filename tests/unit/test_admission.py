"""Lanes, budgets and prices: examples, and their promises under any order of events."""

import itertools
import json
from collections import Counter
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from keyrun.admission.budgets import PERIODS, Account, Budget, Ledger, Shortfall, day_of, postings, settlement
from keyrun.admission.choice import Request, choose, never_fits
from keyrun.admission.lanes import DEFAULT_LIMITS, LANES, AgentRules, Limits, is_agent
from keyrun.admission.prices import Rates, Size, billed_vcpus, cost, metered_seconds, nano, usd
from keyrun.model.units import GIB

PROJECT, BOT, ONE, TWO = (
    Account("project", "shop"),
    Account("agent", "bot"),
    Account("session", "one"),
    Account("session", "two"),
)


def slots(count, gpus=0):
    return Size(count, count * 4 * GIB, gpus)


class Running(NamedTuple):
    request: Request
    worker: int
    day: int


class Fleet:
    """Keeps the state that a server keeps, in memory."""

    def __init__(self, *workers, chooser=choose):
        self.workers = workers
        self.chooser = chooser
        self.limits = dict(DEFAULT_LIMITS)
        self.budgets = {}
        self.waiting, self.running, self.books = [], [], []
        self.turns = {}
        self.day = 0
        self.serial = itertools.count()

    def add(self, lane, vcpus=1, *, size=None, accounts=(), estimate=1):
        number = next(self.serial)
        self.waiting.append(Request(number, lane, size or slots(vcpus), accounts, estimate, (number,)))
        return self.waiting[-1]

    def spent(self, account, period):
        return sum(p.amount for p in self.books if p.account == account and (period == "total" or p.day == self.day))

    def in_use(self):
        used = Counter()
        for task in self.running:
            used[task.request.lane] += billed_vcpus(task.request.size)
        return used

    def room(self, worker):
        sizes = [task.request.size for task in self.running if task.worker == worker]
        return Size(*(whole - sum(parts) for whole, *parts in zip(self.workers[worker], *sizes, strict=True)))

    def offered(self, worker):
        return [request for request in self.waiting if request.size.fits_in(self.workers[worker])]

    def decide(self, worker):
        return self.chooser(
            reversed(self.offered(worker)),  # only `order` may matter
            room=self.room(worker),
            limits=self.limits,
            in_use=self.in_use(),
            turns=self.turns,
            ledger=Ledger((Budget(*key, cap) for key, cap in self.budgets.items()), self.spent),
        )

    def start(self, choice, worker):
        self.turns = json.loads(json.dumps(choice.turns, sort_keys=True))
        self.waiting.remove(choice.request)
        self.running.append(Running(choice.request, worker, self.day))
        self.books += postings(choice.request.accounts, self.day, choice.request.estimate)

    def claim(self, worker=0):
        if choice := self.decide(worker):
            self.start(choice, worker)
        return choice and choice.request

    def fill(self, worker=0):
        return list(iter(lambda: self.claim(worker), None))

    def end(self, index=0, actual=1):
        task = self.running.pop(index)
        self.books += settlement(task.request.accounts, task.day, estimate=task.request.estimate, actual=actual)
        return task


WORKERS = (slots(1), slots(2), slots(4, gpus=1))
SIZES = (slots(1), slots(1), slots(2), slots(4), Size(1, 7 * GIB), slots(1, gpus=1))
PAYERS = ((PROJECT,), (PROJECT, BOT, ONE), (PROJECT, BOT, TWO))
BUDGETED = (PROJECT, BOT, ONE, Account("session", "*"))

lanes, picks = st.sampled_from(LANES), st.integers(0, 11)
arrivals = st.lists(st.tuples(lanes, st.sampled_from(SIZES), st.sampled_from(PAYERS), st.integers(1, 4)), max_size=8)


class Events(RuleBasedStateMachine):
    """Each assertion's message names the promise, so that a broken chooser can be shown to break the right one."""

    def __init__(self, chooser):
        super().__init__()
        self.chooser = chooser
        self.fleet = Fleet(chooser=chooser)
        self.charged = Counter()
        """Real costs by account and day of the start, kept apart from the books."""

    @initialize(workers=st.lists(st.sampled_from(WORKERS), min_size=1, max_size=3), tasks=arrivals)
    def set_up(self, workers, tasks):
        self.fleet.workers = workers
        self.arrive(tasks)

    @rule(tasks=arrivals)
    def arrive(self, tasks):
        for lane, size, accounts, estimate in tasks:
            self.fleet.add(lane, size=size, accounts=accounts, estimate=estimate)

    @rule(pick=picks, times=st.integers(1, 4))
    def claim(self, pick, times):
        for _ in range(times):
            self.checked_claim(pick % len(self.fleet.workers))

    @rule(pick=picks, actual=st.integers(0, 8), lost=st.booleans())
    def finish_cancel_or_lose(self, pick, actual, lost):
        """To the books, a canceled task is one that finished early."""
        if self.fleet.running:
            task = self.end(pick % len(self.fleet.running), actual)
            if lost:
                self.fleet.waiting.append(task.request)

    @rule(pick=picks)
    def cancel_waiting(self, pick):
        if self.fleet.waiting:
            del self.fleet.waiting[pick % len(self.fleet.waiting)]

    @rule(account=st.sampled_from(BUDGETED), period=st.sampled_from(PERIODS), cap=st.integers(-2, 12))
    def set_budget(self, account, period, cap):
        self.fleet.budgets[account, period] = cap
        if cap < 0:
            del self.fleet.budgets[account, period]

    @rule(lane=lanes, floor=st.integers(0, 4), cap=st.sampled_from((None, 0, 1, 2, 3, 4)))
    def set_limits(self, lane, floor, cap):
        self.fleet.limits[lane] = Limits(floor, cap)

    @rule()
    def next_day(self):
        self.fleet.day += 1

    @rule(lane=lanes)
    def flood(self, lane):
        """Endless small tasks in every lane, ending one at a time, cannot keep a lane with a floor waiting."""
        fleet = self.fleet
        everywhere = [r for r in fleet.waiting if all(r.size.fits_in(worker) for worker in fleet.workers)]
        first = self.firsts(fleet.waiting).get(lane)
        if not fleet.limits[lane].floor or first not in everywhere:
            return
        # Its lane empties, each other lane takes one turn, and a worker empties.
        for _ in range(2 * sum(worker.cpus for worker in fleet.workers) + len(LANES)):
            for worker in range(len(fleet.workers)):
                while True:
                    extra = [fleet.add(other) for other in LANES]
                    chosen = self.checked_claim(worker)
                    fleet.waiting = [request for request in fleet.waiting if request not in extra]
                    if not chosen:
                        break
            if self.firsts(fleet.waiting).get(lane) != first:
                return  # it started, or others spent its budget
            if fleet.running:
                self.end(0, fleet.running[0].request.estimate)
        raise AssertionError("starvation")

    @invariant()
    def the_books_hold_real_costs_and_running_estimates(self):
        booked = Counter()
        for posting in self.fleet.books:
            booked[posting.account, posting.day] += posting.amount
        assert booked == self.committed(), "books"

    def committed(self):
        amounts = self.charged.copy()
        for task in self.fleet.running:
            amounts.update({(account, task.day): task.request.estimate for account in task.request.accounts})
        return amounts

    def end(self, index, actual):
        task = self.fleet.end(index, actual)
        self.charged.update({(account, task.day): actual for account in task.request.accounts})
        return task

    def affordable(self, request):
        budgets = self.fleet.budgets
        for account, period in itertools.product(request.accounts if budgets else (), PERIODS):
            cap = budgets.get((account, period), budgets.get(((account.kind, "*"), period)))
            if cap is not None:
                days = range(self.fleet.day + 1) if period == "total" else [self.fleet.day]
                committed = self.committed()
                if sum(committed[account, day] for day in days) + request.estimate > cap:
                    return False
        return True

    def under_cap(self, request, used):
        cap = self.fleet.limits[request.lane].cap
        return cap is None or used + billed_vcpus(request.size) <= cap

    def firsts(self, requests):
        """By lane, the first request that needs only room."""
        found = {}
        for request in sorted(requests, key=lambda request: request.order):
            if request.lane not in found and self.under_cap(request, 0) and self.affordable(request):
                found[request.lane] = request
        return found

    def checked_claim(self, worker):
        fleet = self.fleet
        used, room, firsts = fleet.in_use(), fleet.room(worker), self.firsts(fleet.offered(worker))
        ready = [lane for lane in LANES if lane in firsts and self.under_cap(firsts[lane], used[lane])]
        owed = [lane for lane in ready if used[lane] < fleet.limits[lane].floor]
        choice = fleet.decide(worker)
        if choice is None:
            assert not ready or not all(firsts[lane].size.fits_in(room) for lane in owed or ready[:1]), "idle"
            return None
        request = choice.request
        assert request.size.fits_in(room), "room"
        assert self.under_cap(request, used[request.lane]), "cap"
        assert self.affordable(request), "budget"
        assert request == firsts[request.lane], "order"
        assert not owed or request.lane in owed, "floor"
        assert owed or request.lane == ready[0], "rank"
        fleet.start(choice, worker)
        return request


def explore(chooser, examples, phases):
    options = settings(
        max_examples=examples, stateful_step_count=30, phases=phases, derandomize=True, database=None, deadline=None,
        suppress_health_check=list(HealthCheck), report_multiple_bugs=False,
    )  # fmt: skip
    run_state_machine_as_test(lambda: Events(chooser), settings=options)


def test_floors_caps_and_budgets_hold_and_no_lane_starves():
    explore(choose, 150, [Phase.generate, Phase.shrink])


def with_limits(**changed):
    def chooser(requests, *, limits, **state):
        return choose(requests, limits={lane: own._replace(**changed) for lane, own in limits.items()}, **state)

    return chooser


def forgetting(**replaced):
    return lambda requests, **state: choose(requests, **(state | replaced))


def small_ones_overtake(requests, **state):
    return choose([request for request in requests if request.size.fits_in(state["room"])], **state)


@pytest.mark.parametrize(
    ("chooser", "promise"),
    [
        (with_limits(floor=0), "floor"),
        (with_limits(cap=None), "cap"),
        (forgetting(ledger=Ledger([], lambda *_: 0)), "budget"),
        (small_ones_overtake, "order|floor|rank|starvation"),
        (lambda requests, **state: None, "idle"),
    ],
    ids=["no floors", "no caps", "no budgets", "overtaking", "never"],
)
def test_a_broken_chooser_is_caught(chooser, promise):
    with pytest.raises(AssertionError, match=f"^({promise})"):
        explore(chooser, 500, [Phase.generate])


def test_a_chooser_without_turns_is_caught():
    """Scripted, as a random search needs seconds to find it."""
    events = Events(forgetting(turns={}))
    events.set_up([slots(1)], [("agents", slots(1), (), 1)])
    with pytest.raises(AssertionError, match=r"^starvation"):
        events.flood("agents")


def test_a_person_takes_the_next_slot_from_a_thousand_agents():
    fleet = Fleet(slots(8))
    for _ in range(1000):
        fleet.add("agents")
    assert len(fleet.fill()) == 8  # nothing is kept idle for the other lanes
    people = [fleet.add("people") for _ in range(20)]
    for person in people[:7]:
        fleet.end()
        assert fleet.fill() == [person]
    fleet.end()
    assert [request.lane for request in fleet.fill()] == ["agents"]  # their floor


def test_lanes_take_turns_on_one_slot():
    fleet = Fleet(slots(1))
    for lane in LANES * 3:
        fleet.add(lane)
    served = []
    while fleet.fill():
        served.append(fleet.end().request.lane)
    assert served == list(LANES * 3)


def test_a_person_follows_an_agent_on_one_slot():
    fleet = Fleet(slots(1))
    for _ in range(5):
        fleet.add("agents")
    for _ in range(3):
        assert fleet.claim().lane == "agents"
        person = fleet.add("people")
        fleet.end()
        assert fleet.claim() == person
        fleet.end()


@pytest.mark.parametrize(("worker", "cap"), [(4, None), (16, 4)])
def test_a_large_task_is_not_overtaken_while_it_waits_for_room(worker, cap):
    fleet = Fleet(slots(worker))
    fleet.limits["people"] = Limits(1, cap)
    small, large, _ = (fleet.add("people", vcpus) for vcpus in (1, 4, 1))
    assert fleet.fill() == [small]
    fleet.end()
    assert fleet.fill() == [large]


def test_held_paused_and_oversized_tasks_block_nothing_and_start_when_allowed():
    fleet = Fleet(slots(16))
    fleet.limits |= {"main": Limits(1, 0), "agents": Limits(1, 2)}
    fleet.budgets[BOT, "day"] = 0
    stuck = [fleet.add("main"), fleet.add("agents", 4), fleet.add("agents", accounts=(BOT,))]
    free = fleet.add("agents")
    assert fleet.fill() == [free]
    assert [never_fits(request.size, fleet.limits[request.lane]) for request in stuck] == [False, True, False]
    fleet.limits, fleet.budgets = DEFAULT_LIMITS, {}
    assert fleet.fill() == stuck


def test_a_refund_after_midnight_does_not_raise_the_new_days_budget():
    fleet = Fleet(slots(4))
    fleet.budgets[BOT, "day"] = 10
    for _ in range(3):
        fleet.add("agents", accounts=(BOT, BOT), estimate=8)
    assert len(fleet.fill()) == 1
    fleet.day += 1
    fleet.end(actual=1)
    assert len(fleet.fill()) == 1
    assert (fleet.spent(BOT, "day"), fleet.spent(BOT, "total")) == (8, 9)
    assert [day_of(moment) for moment in (0, 86_399.9, 86_400)] == [0, 0, 1]


def test_a_star_gives_each_account_its_own_cap():
    each = Account("session", "*")
    ledger = Ledger([Budget(each, "day", 5), Budget(each, "total", 20), Budget(ONE, "day", 50)], lambda *_: 4)
    assert ledger.shortfall([PROJECT, TWO], 1) is None
    assert ledger.shortfall([PROJECT, TWO], 2) == Shortfall(TWO, "day", 5, 4)
    assert ledger.shortfall([ONE], 16) is None
    assert ledger.shortfall([ONE], 17) == Shortfall(ONE, "total", 20, 4)


@pytest.mark.parametrize(("project_cap", "look_ups"), [(0, 1), (9, 2)])
def test_a_long_queue_costs_few_look_ups(project_cap, look_ups):
    asked = []
    budgets = [Budget(PROJECT, "day", project_cap), Budget(Account("session", "*"), "day", 9)]
    ledger = Ledger(budgets, lambda *pair: asked.append(pair) or 0)
    queue = [Request(n, "agents", slots(1), (Account("session", str(n)), PROJECT), 1, (n,)) for n in range(10_000)]
    choice = choose(queue, room=slots(1), limits=DEFAULT_LIMITS, in_use={}, turns={}, ledger=ledger)
    assert (choice is None, len(asked)) == (project_cap == 0, look_ups)


def test_prices():
    assert usd(cost(Rates(), slots(1), 3600)) == 0.045
    assert cost(Rates(), slots(8), 0.01) == 8 * 12_500
    assert cost(Rates(0.01, 2.5), slots(2, gpus=2), 1800) == nano(2.51)
    assert [billed_vcpus(Size(2, gib * GIB)) for gib in (1, 8, 9, 64)] == [2, 2, 3, 16]
    assert [metered_seconds(seconds) for seconds in (-3, 0, 0.001, 2, 2.5)] == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("accounts", "is_bot", "branch", "expected"),
    [
        (["ada"], False, "fix", False),
        (["ada"], True, "fix", True),
        (["ada", "renovate[bot]"], False, "fix", True),
        (["ROBO"], False, "fix", True),
        (["robot"], False, "my-agent/fix", False),
        ([], False, "codex/fix/typo", True),
    ],
)
def test_who_is_an_agent(accounts, is_bot, branch, expected):
    assert is_agent(AgentRules(accounts=("Robo",)), accounts=accounts, is_bot=is_bot, branch=branch) is expected
