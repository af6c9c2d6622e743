"""What no event announces: hosts that fall silent, runners that hang, costs that grow and reasons that change."""

import time

from keyrun.ci.hub import Hub
from keyrun.ci.sources import active_repo
from keyrun.model.times import DAY_S
from keyrun.model.units import format_span
from keyrun.pools import jobs, runners, spares
from keyrun.pools.rows import HOSTS, IS_LIVE, JOBS, POOLS, RUNNERS, SOURCES, Host, Job, Runner
from keyrun.pools.sources import own_source
from keyrun.pools.waits import Waits

_PREPARING = 6
"""Times `hung_after`. A host may have a runner to download first."""
_ALIKE = "pool, repository, label, other_labels, lane, accounts, estimate, not_before"


def watch(hub: Hub, _: str) -> float | None:
    now, interval_s = time.time(), hub.config.lease / 5
    with hub.db.transaction():
        if now - (hub.setting("pools watched_at") or now) > interval_s + hub.config.lease / 2 + 2:
            forgive(hub)
        hub.set_setting("pools watched_at", now)
        hosts, live = {host.id: host for host in HOSTS.select(hub.db)}, RUNNERS.select(hub.db, IS_LIVE)
        for each in live:
            _check(hub, RUNNERS.get(hub.db, each.id), hosts.get(each.host), now)
        for job in JOBS.select(hub.db, "state = 'running'"):
            if (spent := jobs.cost_so_far(hub, job)) > job.debit:
                jobs.charge(hub, job, spent)
        for pool in (pools := POOLS.select(hub.db)):
            spares.retire_surplus(hub, pool)
        _follow_removals(hub, {name for pool in pools for name in pool.settings.repositories})
    _note_reasons(hub)
    _forget_old(hub, now)
    return interval_s if pools or live else None


def forgive(hub: Hub) -> None:
    """While no server was running, no host could be heard."""
    now = time.time()
    hub.db.execute(
        "UPDATE pool_hosts SET seen_at = ? WHERE id IN (SELECT host FROM pool_runners WHERE state != 'ended')", (now,)
    )
    hub.db.execute(f"UPDATE pool_runners SET changed_at = ? WHERE {IS_LIVE}", (now,))


def _follow_removals(hub: Hub, served: set[str]) -> None:
    """A repository that is removed loses its source. Its pools go on listing it, for it may be added again."""
    why = "its repository was removed"
    for name in served.difference(hub.db.column("SELECT repository FROM pool_sources")):
        if repo := active_repo(hub, name):
            if source := own_source(repo):
                SOURCES.insert(hub.db, source)
                hub.wakes.wake("pool_poll", name)
            continue
        for runner in RUNNERS.select(hub.db, "repository = ? AND state NOT IN ('stopping', 'ended')", name):
            runners.stop(hub, runners.change(hub, runner, job=None), "stopped", why)
        for job in JOBS.select(hub.db, "repository = ? AND state != 'ended'", name):
            jobs.end(hub, job, "canceled", why, conclusion="canceled")


def _check(hub: Hub, runner: Runner, host: Host | None, now: float) -> None:
    patience_s, job = hub.config.pools.hung_after, JOBS.get(hub.db, runner.job) if runner.job else None
    is_late, span = now > runner.changed_at + patience_s, format_span(patience_s)
    if not host or now > host.seen_at + hub.config.lease:
        runners.end(hub, runner, "lost", f"the host {host.name if host else runner.host} fell silent")
    elif runner.state == "stopping" and is_late:
        runners.end(hub, runner, "hung", "it could not be stopped")
    elif runner.state == "preparing" and now > runner.changed_at + _PREPARING * patience_s:
        runners.stop(hub, runner, "hung", f"the host {host.name} did not get it ready")
    elif runner.state == "retiring" and is_late:
        runners.stop(hub, runner, "stopped", runner.why)
    elif runner.state == "listening" and job and is_late and _has_been_answering(hub, runner, now):
        runners.stop(
            hub, runner, "hung", f"it did not {'start its' if runner.has_taken else 'take a'} job within {span}"
        )
    elif runner.state == "running" and job and not runner.has_exited and now > (job.concluded_at or now) + patience_s:
        runners.stop(hub, runner, "hung", f"it was still running {span} after its job had been given up")


def _has_been_answering(hub: Hub, runner: Runner, now: float) -> bool:
    """A runner is not to blame for an outage of its system."""
    paused_until = hub.db.value("SELECT paused_until FROM pool_sources WHERE repository = ?", runner.repository)
    return now > min((paused_until or 0) + hub.config.pools.hung_after, runner.changed_at + 3600)


def _note_reasons(hub: Hub) -> None:
    """Worked out once for all jobs that are alike, and outside the writers' turn."""
    waits, known = Waits(hub), dict[object, tuple[str, str]]()
    changed: list[tuple[str, str, str, str, bool]] = []
    query = f"SELECT id, why, hold, {_ALIKE} FROM pool_jobs WHERE state = 'queued'"
    for job_id, why, hold, *alike in hub.db.execute(query):
        if (key := tuple(alike)) not in known:
            job: Job = JOBS.get(hub.db, job_id)
            known[key] = waits.reason(job), waits.hold(job)
        if known[key] != (why, hold):
            changed.append((job_id, *known[key], alike[1], known[key][1] != hold))
    if not changed:
        return
    with hub.db.transaction():
        for job_id, why, hold, _, _ in changed:
            query = "UPDATE pool_jobs SET why = ?, hold = ? WHERE id = ? AND state = 'queued' RETURNING 1"
            if hub.db.value(query, why, hold, job_id):
                jobs.record(hub, job_id, "wait", why)
        for repository in {repository for *_, repository, is_news in changed if is_news}:
            hub.wakes.wake("pool_tidy", repository)


def _forget_old(hub: Hub, now: float) -> None:
    if now < (hub.setting("pools expired_at") or 0) + DAY_S:
        return
    before = now - max(8, hub.config.keep.logs_days) * DAY_S
    with hub.db.transaction():
        old = "FROM pool_jobs WHERE ended_at < ?"
        hub.db.execute(f"DELETE FROM pool_events WHERE job IN (SELECT id {old})", (before,))
        hub.db.execute(f"DELETE {old}", (before,))
        hub.db.execute("DELETE FROM pool_runners WHERE state = 'ended' AND changed_at < ?", (before - DAY_S,))
        hub.db.execute("DELETE FROM pool_incidents WHERE resolved_at < ?", (before,))
        hub.db.execute("DELETE FROM pool_hosts WHERE seen_at < ?", (before - DAY_S,))
        hub.set_setting("pools expired_at", now)
