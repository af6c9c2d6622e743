"""Following each system's jobs. A webhook only says where to look, and polling finds whatever none has said."""

import random
import re
import time
from collections.abc import Sequence
from functools import partial

from keyrun.admission.lanes import LABEL_SUFFIXES
from keyrun.ci import policy
from keyrun.ci.hub import Hub
from keyrun.ci.rows import new_id
from keyrun.db.protocol import batches, marks
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.catalog import system_named
from keyrun.forge.queues.protocol import Seen, Trigger
from keyrun.pools import jobs, runners
from keyrun.pools.labels import read_label
from keyrun.pools.rows import JOBS, RUNNERS, SOURCES, Job, Pool
from keyrun.pools.sources import Connected, connected, pausing_on_failure, pools_for

_FOLLOWED_S = 24 * 3600
"""After its runner has ended."""
_QUEUED_AT_ONCE = 10
"""Of those that a list has left out. The rest are asked about when their turn comes, at the latest."""


def poll(hub: Hub, repository: str) -> float | None:
    interval_s = hub.config.pools.poll
    try:
        with pausing_on_failure(hub, repository):
            if not (link := connected(hub, repository)):
                return None
            query = "SELECT forge_id, run, state FROM pool_jobs WHERE repository = ? AND conclusion IS NULL"
            query += " AND (ended_at IS NULL OR ended_at > ?)"
            pools, known = pools_for(hub, repository), hub.db.execute(query, (repository, time.time() - _FOLLOWED_S))
            if not (pools or known or RUNNERS.first(hub.db, "repository = ? AND is_registered = 1", repository)):
                return None
            labels = {size.label(suffix) for pool in pools for size in pool.settings.sizes for suffix in LABEL_SUFFIXES}
            unread = note(hub, link, listed := link.queue.active(labels))
            seen = {each.id for each in listed}
            missing = [row for row in known if row[0] not in seen]
            queued = [row for row in missing if row[2] == "queued"]
            sample = random.sample(queued, min(len(queued), _QUEUED_AT_ONCE))
            asked = [row for row in missing if row[2] != "queued"] + sample
            for each in link.queue.jobs({forge_id: run for forge_id, run, _ in asked}):
                note(hub, link, [each])
    except ForgeError as error:
        return max(interval_s, error.retry_after_s or 0)
    with hub.db.transaction():
        query = "UPDATE pool_sources SET error = ? WHERE repository = ? AND paused_until < ?"
        hub.db.execute(query, (unread, repository, time.time()))
        SOURCES.update(hub.db, repository, synced_at=time.time())
        hub.wakes.wake("pool_tidy", repository)
    return interval_s


def look_at_run(hub: Hub, subject: str) -> None:
    """If it fails, the next poll makes up for it."""
    repository, _, run = subject.rpartition(" ")
    try:
        link = connected(hub, repository)
        if link and link.source.system == link.repo.forge:
            note(hub, link, link.queue.of_run(run))
    except ForgeError:
        return


def look_at(hub: Hub, link: Connected, forge_id: str, run: str) -> None:
    note(hub, link, list(link.queue.jobs({forge_id: run})))


def find(hub: Hub, repository: str, forge_id: str) -> Job | None:
    return JOBS.first(hub.db, "repository = ? AND forge_id = ?", repository, forge_id)


def note(hub: Hub, link: Connected, listed: Sequence[Seen]) -> str | None:
    """Answers can be late and out of order, so a job only moves forward. Returns why one had to be left out."""
    unread = None
    name, pools, states = link.repo.name, pools_for(hub, link.repo.name), dict[str, str]()
    for batch in batches(each.id for each in listed):
        query = f"SELECT forge_id, state FROM pool_jobs WHERE repository = ? AND forge_id IN ({marks(batch)})"
        states |= dict(hub.db.execute(query, (name, *batch)))
    for seen in sorted(listed, key=lambda each: each.queued_at or 0):
        state = states.get(seen.id)
        if state is None:
            try:
                if not _add(hub, link, pools, seen):
                    continue
            except Refused as refusal:  # which must not hold the others up
                unread = f"run {seen.run} gets no runner, since it cannot be read: {refusal.message}. {refusal.hint}"
                continue
        elif state in ("starting", "ended") and seen.state != "ended":
            _reopen(hub, link, pools, seen)
        if seen.state != "queued" and (state, seen.state) != ("running", "running"):
            with hub.db.transaction():
                if job := find(hub, name, seen.id):
                    _advance(hub, link, job, seen)
    return unread


def _add(hub: Hub, link: Connected, pools: list[Pool], seen: Seen) -> bool:
    """Other machines may have labels that begin like ours."""
    name, sizes = link.repo.name, {size.name for pool in pools for size in pool.settings.sizes}
    read = ((text, read_label(text)) for text in seen.labels)
    label = next((text for text, it in read if it and (it.size in sizes or re.fullmatch(r"\d+c", it.size))), None)
    is_ours = seen.runner and RUNNERS.first(hub.db, "repository = ? AND forge_id = ?", name, seen.runner)
    if not label or not (is_ours or (seen.state == "queued" and pools)):
        return False
    cause, now = _cause(hub, link, seen), time.time()
    others = tuple(text for text in seen.labels if text.lower() != label.lower())
    url = seen.url if seen.url.startswith(("https://", "http://")) else ""
    job = Job(
        new_id("j"), name, seen.id, seen.run, seen.name, cause.workflow, cause.ref, label, others, cause, url,
        min(now, seen.queued_at or now),
    )  # fmt: skip
    with hub.db.transaction():
        if not find(hub, name, seen.id):
            condition = "repository = ? AND run = ? AND name = ? AND state = 'ended' ORDER BY number DESC"
            earlier = JOBS.first(hub.db, condition, name, seen.run, seen.name)
            failures = earlier.failures if earlier and earlier.verdict in ("machine", "never_ran") else 0
            JOBS.insert(
                hub.db, job._replace(failures=failures, **jobs.route(hub, link.repo, pools_for(hub, name), job))
            )
            hub.queue_changed()
    return True


def _cause(hub: Hub, link: Connected, seen: Seen) -> Trigger:
    sibling = JOBS.first(hub.db, "repository = ? AND run = ?", link.repo.name, seen.run) if seen.run else None
    return sibling.cause if sibling else link.queue.trigger(seen, partial(policy.is_protected, link.repo))


def _reopen(hub: Hub, link: Connected, pools: list[Pool], seen: Seen) -> None:
    """A job comes back under the same ID: on Gitea if it was canceled in the queue, and on GitHub if the runner that
    it was given to did not pick it up."""

    def is_back(job: Job, now: Seen) -> bool:
        if not job.runner:
            return job.conclusion == "canceled" and now.state == "queued"
        is_unstarted = not (job.conclusion or job.started_at or link.queue.binds) and job.verdict in (None, "machine")
        return is_unstarted and now.state != "ended" and now.runner != RUNNERS.get(hub.db, job.runner).forge_id

    job = find(hub, link.repo.name, seen.id)
    if not (job and is_back(job, seen) and (again := link.queue.job(seen.id, seen.run)) and is_back(job, again)):
        return
    with hub.db.transaction():
        if JOBS.get(hub.db, job.id) != job:
            return
        if job.runner and (runner := RUNNERS.get(hub.db, job.runner)).state != "ended":
            runners.stop(hub, runners.change(hub, runner, job=None), "hung", "it did not pick its job up")
        anew = dict.fromkeys(("conclusion", "concluded_at", "verdict", "ended_at", "granted_at", "runner", "rerun"))
        since, job = job.queued_at if job.runner else time.time(), jobs.charge(hub, job, 0)
        jobs.change(hub, job, state="queued", queued_at=since, **anew, **jobs.route(hub, link.repo, pools, job))
        hub.queue_changed()


def _advance(hub: Hub, link: Connected, job: Job, seen: Seen) -> None:
    system, now = system_named(link.source.system).title, time.time()
    if seen.state == "ended" and not job.conclusion:
        job = jobs.change(hub, job, conclusion=seen.conclusion, concluded_at=now, steps=seen.steps)
    if job.state == "ended":
        if seen.state == "ended":
            jobs.judge(hub, job)
        elif job.verdict is None and job.started_at and now > (job.ended_at or now) + hub.config.pools.hung_after:
            jobs.blame_machine(hub, job, f"its runner ended without telling {system}")
        return
    if job.runner or (link.queue.binds and job.state == "starting" and seen.state == "running"):
        return
    condition = "repository = ? AND forge_id = ? ORDER BY created_at DESC"
    runner = RUNNERS.first(hub.db, condition, job.repository, seen.runner) if seen.runner else None
    if runner and runner.state != "ended":
        runners.take(hub, runner, job)
        return
    runners.free(hub, job)
    if runner:
        job = jobs.change(hub, job, runner=runner.id)
        why = f"{system} gave it to a runner that had just ended: {runner.why}"
        jobs.blame_machine(hub, job, why, is_counted=runner.job == job.id and job.failures > 0)
    elif seen.conclusion == "expired":
        jobs.end(hub, job, "never_ran", f"{system} gave it up while it waited", rerun="due", hold=job.hold)
    elif seen.runner or seen.state == "running":
        jobs.end(hub, job, None, "a runner that is not of this server took it")
    else:
        jobs.end(hub, job, None, "it ended before it had a runner")
