"""All that a server does unasked."""

import time
from typing import cast

from keyrun.cache.server import upkeep
from keyrun.ci import expiry, external, inquiries, insights, leases, rechecks, sources
from keyrun.ci.advancing import advance
from keyrun.ci.delivery import starting, steps
from keyrun.ci.durable import Chore
from keyrun.ci.holds import refresh_holds
from keyrun.ci.hub import Hub
from keyrun.ci.notices import judging, sending
from keyrun.ci.preparing import prepare
from keyrun.ci.reporting import report
from keyrun.ci.repository_setup import keep_watching
from keyrun.ci.rows import REPOS
from keyrun.ci.verified import looking, reverting, searching
from keyrun.ci.wakes import Kind
from keyrun.model.times import DAY_S


def start(hub: Hub) -> None:
    with hub.db.transaction():
        leases.forgive(hub)
        hub.wakes.wake("tick")
        hub.wakes.wake("expire", delay_s=DAY_S)
        hub.wakes.wake("cache", delay_s=hub.config.cache.lease / 5)
        for repo in REPOS.select(hub.db, "is_active = 1"):
            keep_watching(hub, repo)


def _tick(hub: Hub, _: str) -> float:
    """Leases run out, and a new day lifts daily budgets, with no event to say so."""
    now, interval_s = time.time(), hub.config.lease / 5
    with hub.db.transaction():
        if now - (hub.setting("ticked_at") or now) > interval_s + hub.config.lease / 2 + 2:
            leases.forgive(hub)
        hub.set_setting("ticked_at", now)
        leases.expire(hub)
        refresh_holds(hub)
    return interval_s


def _expire(hub: Hub, _: str) -> float:
    expiry.expire(hub)
    return DAY_S


def _tidy_cache(hub: Hub, _: str) -> float:
    upkeep.tidy(hub.cache)
    return hub.config.cache.lease / 5


def _later(hub: Hub, subject: str) -> None:
    _, kind, its_subject = subject.split(" ", 2)
    hub.wakes.wake(cast(Kind, kind), its_subject)


CHORES: dict[Kind, Chore] = {
    "tick": Chore("timers", _tick),
    "poll": Chore("sources", sources.poll),
    "branches": Chore("sources", sources.sync_branches),
    "pull": Chore("sources", sources.sync_pull),
    "change": Chore("changes", prepare),
    "run": Chore("plans", advance),
    "report": Chore("reports", report),
    "request": Chore("reports", external.request),
    # Each waits for workers, maybe for hours, so each has a queue to itself.
    "culprit": Chore("culprits", inquiries.answer),
    "audit": Chore("audits", inquiries.answer),
    "breakage": Chore("culprits", searching.search),
    "later": Chore("timers", _later),
    "verify": Chore("merges", looking.look),
    "revert": Chore("merges", reverting.tend),
    "recheck": Chore("rechecks", rechecks.recheck),
    "judged": Chore("reports", judging.judge),
    "notice": Chore("notices", sending.send),
    "deliveries": Chore("merges", starting.start_due),
    "delivery": Chore("deliveries", steps.advance),
    "daily_audit": Chore("slow", inquiries.daily_audit),
    "expire": Chore("slow", _expire),
    "cache": Chore("timers", _tidy_cache),
    "actions": Chore("insights", insights.sync_in_turn),
}
