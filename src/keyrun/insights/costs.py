"""`runner compare`: what each place did for each repository, and an estimate of what that cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from keyrun.db.protocol import Records
from keyrun.insights import settings as cost_settings
from keyrun.insights.cost_advice import cost_advice
from keyrun.insights.prices import INCLUDED_MINUTES, READ_ON
from keyrun.insights.records import Watched
from keyrun.insights.settings import CostSettings
from keyrun.insights.tallies import covered_s, day_name, day_of, spread
from keyrun.insights.usage import AtPlace, Usage
from keyrun.insights.values import Costs, DayCost, Gap, Included, PlaceCost
from keyrun.insights.window import Window
from keyrun.model.times import DAY_S, timestamp

_MONTH_DAYS = 30
_SIDES = ("github", "own", "none")


class _Running(NamedTuple):
    """What a whole machine cost, in the settings' currency."""

    kwh: float
    idle_cost: float
    busy_cost: float
    busy_share: float
    seconds: int
    repositories: int

    def share_of(self, at: AtPlace) -> float:
        return at.seconds / self.seconds if self.seconds else 1 / self.repositories


def costs(db: Records, repos: Sequence[Watched], others: Sequence[Watched], days: int, now: float) -> Costs:
    """`others` are not shown, but take their share of included minutes and of machines."""
    since, shown = now - days * DAY_S, cost_settings.show(db)
    settings, accounts = shown.settings, {repo.account for repo in repos}
    sharing = {repo.source: repo for repo in (*(each for each in others if each.account in accounts), *repos)}
    every = {source: Usage(Window(db, repo, settings, since, now), settings) for source, repo in sharing.items()}
    usages = [every[source] for source in dict.fromkeys(repo.source for repo in repos)]
    included = {account: _included(account, list(every.values()), settings, days) for account in sorted(accounts)}
    machines = _machines(list(every.values()), settings, now - since)
    hosted, own = defaultdict[int, float](float), defaultdict[int, float](float)
    places, advice = [], []
    for usage in usages:
        paid_share = included[usage.window.repo.account][1]
        for day, bill in usage.by_day.items():
            hosted[day] += bill.usd(paid_share)
        for at in sorted(usage.places.values(), key=lambda at: (_SIDES.index(at.place.side), at.place.name)):
            places.append(_row(usage, at, paid_share, machines.get(at.place.name), settings))
            if at.place.side == "own":
                for day, cost in _by_day(at, machines[at.place.name], since, now):
                    own[day] += settings.in_usd(cost)
        advice += cost_advice(usage, paid_share, {name: each.busy_share for name, each in machines.items()})
    figures = "your saved figures" if shown.is_saved else "example figures and the Free plan, until you save your own"
    return Costs(
        repos=[usage.window.synced for usage in usages],
        days=days,
        since=timestamp(since),
        missing=[gap for usage in usages for gap in (*usage.window.gaps(), *_unpriced(usage))],
        estimate=f"All money is an estimate, from GitHub's prices as read on {READ_ON} and from {figures}.",
        uses_examples=not shown.is_saved,
        prices_read_on=READ_ON,
        currency=settings.currency,
        list_usd=_money(sum(place.list_usd for place in places)),
        estimated_usd=_money(sum(place.estimated_usd for place in places)),
        places=places,
        included=[each for each, _ in included.values()],
        by_day=[DayCost(day_name(d), _money(hosted[d]), _money(own[d])) for d in range(day_of(since), day_of(now) + 1)],
        advice=advice,
    )


def _included(account: str, usages: list[Usage], settings: CostSettings, days: int) -> tuple[Included, float]:
    """With the share of the standard runners' price that is left to pay. Minutes are used up at their list price."""
    name, own = account.rpartition("/")[2], [each for each in usages if each.window.repo.account == account]
    plan, minute_usd = settings.plan_of(name), settings.price("linux")
    minutes, used_usd = INCLUDED_MINUTES[plan] * days / _MONTH_DAYS, sum(each.bill.standard_usd for each in own)
    paid_share = max(0, 1 - minutes * minute_usd / used_usd) if used_usd else 0
    used = round(used_usd / minute_usd) if minute_usd else 0
    return Included(name, plan, round(minutes), used, len(own)), paid_share


def _machines(usages: list[Usage], settings: CostSettings, span_s: float) -> dict[str, _Running]:
    uses = defaultdict(list)
    for at in (at for usage in usages for at in usage.places.values() if at.place.side == "own"):
        uses[at.place.name].append(at)
    found = {}
    for name, ats in uses.items():
        power, seconds = settings.power_of(name), sum(at.seconds for at in ats)
        is_fleeting = ats[0].place.is_fleeting
        spans = list(chain(*(at.starts for at in ats))), list(chain(*(at.ends for at in ats)))
        busy_h = (seconds if is_fleeting else min(span_s, covered_s(*spans))) / 3600
        idle_kwh = power.idle_watts * span_s / 3600 / 1000 if power.is_always_on and not is_fleeting else 0
        busy_kwh = (power.loaded_watts - (power.idle_watts if idle_kwh else 0)) * busy_h / 1000
        cost = idle_kwh * settings.kwh_price, busy_kwh * settings.kwh_price + power.wear_per_hour * busy_h
        found[name] = _Running(idle_kwh + busy_kwh, *cost, busy_h * 3600 / span_s, seconds, len(ats))
    return found


def _row(usage: Usage, at: AtPlace, paid_share: float, machine: _Running | None, settings: CostSettings) -> PlaceCost:
    row = PlaceCost(
        usage.window.name, at.place.name, at.tally.jobs, round(at.seconds / 60, 2), 0, round(at.rerun_s / 60, 2),
        spread(at.tally.waits), at.tally.failures, 0.0, 0.0,
    )  # fmt: skip
    if at.place.side == "github":
        bill = usage.bill
        return row._replace(
            billed_minutes=bill.minutes, list_usd=_money(bill.list_usd), estimated_usd=_money(bill.usd(paid_share))
        )
    if machine is None:
        return row
    cost = (machine.idle_cost + machine.busy_cost) * (share := machine.share_of(at))
    return row._replace(
        estimated_usd=_money(settings.in_usd(cost)),
        kwh=round(machine.kwh * share, 3),
        own_cost=_money(cost),
        on_github_usd=_money(usage.on_github_usd(at)),
    )


def _by_day(at: AtPlace, machine: _Running, since: float, now: float) -> Iterator[tuple[int, float]]:
    for day in range(day_of(since), day_of(now) + 1):
        part = (min(now, (day + 1) * DAY_S) - max(since, day * DAY_S)) / (now - since)
        busy_part = at.seconds_by_day[day] / machine.seconds if machine.seconds else 0
        yield day, machine.idle_cost * machine.share_of(at) * part + machine.busy_cost * busy_part


def _unpriced(usage: Usage) -> Iterator[Gap]:
    for labels, minutes in usage.unpriced.most_common(20):
        named = ", ".join(labels) or "a runner group"
        message = (
            f"{minutes:,} minutes on {named} have no price, as its size is not known; give it in the settings' labels"
        )
        yield Gap("unpriced_runner", message, usage.window.name)
    if minutes := round(usage.rented.total() / 60):
        message = (
            f"{minutes:,} minutes ran on rented runners, such as {usage.rented.most_common(1)[0][0][0]}, whose price"
        )
        yield Gap("rented_runner", f"{message} is not known; give it as a machine's wear", usage.window.name)


def _money(amount: float) -> float:
    return round(float(amount), 4)
