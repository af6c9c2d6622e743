"""After a variable was written: following the next jobs at each sync, and ending runs that were cut short."""

import time

from keyrun.auth.audit_log import note
from keyrun.ci import placement_rows as rows
from keyrun.ci.hub import Hub
from keyrun.ci.placement_rows import PLACEMENTS, PlacementRow
from keyrun.forge.actions import Actions
from keyrun.forge.variables import Variable
from keyrun.insights import settings as cost_settings
from keyrun.insights.placement.values import WATCHED_JOBS
from keyrun.insights.placement.watch import Reach, Watcher
from keyrun.insights.records import Ledger, Watched
from keyrun.insights.values import Advice, Numbers
from keyrun.insights.window import Window
from keyrun.model.times import DAY_S

_WATCH = "the placement watch"
_HAS_RUN = "state IN ('watching', 'done')"
_LONGEST_WATCH_S = 30 * DAY_S
_LOST_AFTER_S = 600
"""A run renews its claim before its last two calls, which time out well within this."""


def is_still_claimed(hub: Hub, row: PlacementRow) -> bool:
    now = PLACEMENTS.get(hub.db, row.id)
    return (now.state, now.ran_at) == ("running", row.ran_at)


def release(hub: Hub, row: PlacementRow) -> None:
    """Nothing was written, so its approval holds for the rest of the hour."""
    with hub.db.transaction():
        if is_still_claimed(hub, row):
            PLACEMENTS.update(hub.db, row.id, state="approved", ran_by=None, ran_at=None)


def begin_watch(hub: Hub, row: PlacementRow, stored: Variable | None) -> None:
    """It takes over from earlier changes of the same variable, and from others the jobs that it moves."""
    reach = _reach(hub, row)
    with hub.db.transaction():
        if not is_still_claimed(hub, row):
            return
        condition = "source = ? AND (state = 'watching' OR alerted_at IS NOT NULL)"
        for earlier in PLACEMENTS.select(hub.db, condition, row.source):
            if earlier.change.variable == row.change.variable or reach.covers(_reach(hub, earlier)):
                PLACEMENTS.update(hub.db, earlier.id, state="done", alerted_at=None)
            elif _moves_all_that_alerted(reach, earlier):
                PLACEMENTS.update(hub.db, earlier.id, alerted_at=None)
        # Runs are dated by GitHub's clock.
        ran_at = stored.updated_at if stored else row.ran_at
        PLACEMENTS.update(hub.db, row.id, state="done" if reach.is_empty else "watching", ran_at=ran_at)
        note(hub.db, row.ran_by or _WATCH, "placement.run", f"{row.id}, {row.change}", row.repository)


def settle_lost_runs(hub: Hub, actions: Actions) -> None:
    """Those whose server died, or that got no answer from GitHub."""
    condition = "source = ? AND state = 'running' AND ran_at < ?"
    for row in PLACEMENTS.select(hub.db, condition, actions.source, time.time() - _LOST_AFTER_S):
        stored = actions.repository_variables.find(row.change.variable)
        if (stored.value if stored else None) == row.change.after:
            begin_watch(hub, row, stored)
        else:
            release(hub, row)


def follow(hub: Hub, repo: Watched, queued_at: float | None) -> None:
    """`queued_at` is when a sync began that has read every job."""
    now, ledger = time.time(), Ledger(hub.db, repo.source)
    for row in PLACEMENTS.select(hub.db, "source = ? AND state = 'watching'", repo.source):
        since = row.ran_at or now
        window = Window(hub.db, repo, cost_settings.show(hub.db).settings, since, now)
        newer = PLACEMENTS.select(hub.db, f"source = ? AND {_HAS_RUN} AND ran_at > ?", repo.source, since)
        later = [(each.ran_at or now, _reach(hub, each)) for each in newer]
        watcher = Watcher(_reach(hub, row), later, window.facts.about.default_branch, window.places, queued_at)
        jobs, alerts = watcher.first_jobs(
            each for each in ledger.active_since(since, now) if each[0].created_at > since
        )
        is_whole = queued_at and len(jobs) == WATCHED_JOBS and all(job.outcome != "queued" for job in jobs)
        with hub.db.transaction():
            if (kept := PLACEMENTS.get(hub.db, row.id)).state != "watching":
                continue
            known = {(alert.code, alert.job) for alert in kept.alerts}
            new = [alert for alert in alerts if (alert.code, alert.job) not in known]
            PLACEMENTS.update(
                hub.db, row.id, state="done" if is_whole or now > since + _LONGEST_WATCH_S else "watching",
                watched=jobs, alerts=(*kept.alerts, *new), alerted_at=now if new else kept.alerted_at,
            )  # fmt: skip
            for alert in new:
                note(hub.db, _WATCH, "placement.alert", f"{row.id}: {alert.message}", row.repository)


def advice(hub: Hub, repositories: set[str]) -> list[Advice]:
    """One for each request and kind of alert."""
    found = []
    for row in (each for each in rows.alerting(hub.db) if each.repository in repositories):
        for code in dict.fromkeys(alert.code for alert in row.alerts):
            first, *more = (alert for alert in row.alerts if alert.code == code)
            message = (
                f"After the change of {row.change.variable}, {first.message}"
                + f" So did {len(more)} more." * bool(more)
                + f" `keyrun runner placement revert {row.id}` requests the change back."
            )
            evidence: Numbers = {"request": row.id, "jobs": 1 + len(more), "run": first.run}
            found.append(Advice(code, message, evidence, row.repository))
    return found


def _reach(hub: Hub, row: PlacementRow) -> Reach:
    return Reach(rows.preview_of(hub.db, row))


def _moves_all_that_alerted(reach: Reach, row: PlacementRow) -> bool:
    moved = {job.id for job in row.watched if reach.moves(job.workflow, job.name)}
    return all(alert.job in moved for alert in row.alerts)
