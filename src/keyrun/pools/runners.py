"""A runner's way from its start to its end, and which job it stands for. All of this runs in a transaction."""

import secrets
import time
from typing import Any

from keyrun.ci.hub import Hub
from keyrun.ci.rows import new_id
from keyrun.insights.runner_names import host_name, service_name
from keyrun.pools import jobs
from keyrun.pools.labels import Machine, lane_named
from keyrun.pools.messages import Ending, Report
from keyrun.pools.rows import IS_LIVE, JOBS, RUNNERS, Host, Job, Runner

FAULTS = ("hung", "lost", "failed")
IS_SPARE = "state IN ('preparing', 'listening') AND job IS NULL"


def site_number(hub: Hub) -> int:
    """In each runner's name, so that two servers for one repository leave each other's alone."""
    return 100_000 + int(hub.vault.derive("runner names")[:8], 16) % 900_000


def create(hub: Hub, host: Host, pool: str, repository: str, label: str, size: Machine, job: str | None) -> Runner:
    name, now = f"{service_name(host_name(host.name), site_number(hub))}-{secrets.token_hex(4)}", time.time()
    runner = Runner(new_id("n"), name, host.id, pool, repository, label, size, now, job, changed_at=now)
    RUNNERS.insert(hub.db, runner)
    return runner


def change(hub: Hub, runner: Runner, **changes: Any) -> Runner:
    changes |= {"changed_at": time.time()} if changes.get("state", runner.state) != runner.state else {}
    RUNNERS.update(hub.db, runner.id, **changes)
    return runner._replace(**changes)


def waiting_for(hub: Hub, job: Job) -> Runner | None:
    return RUNNERS.first(hub.db, f"{IS_LIVE} AND job = ? AND has_taken = 0", job.id)


def take(hub: Hub, runner: Runner, job: Job) -> tuple[Runner, Job]:
    """The forge has given it this job. If that was meant for another runner, the two change places."""
    if runner.has_taken:
        return runner, job
    has_displaced = False
    if runner.job != job.id:
        if other := waiting_for(hub, job):
            change(hub, other, job=runner.job, changed_at=time.time())
        elif runner.job:
            meant = jobs.release(
                hub, JOBS.get(hub.db, runner.job), f"its runner was given a job of the {job.lane} lane"
            )
            has_displaced = meant.lane == lane_named(meant.label)
    state = "listening" if runner.state == "retiring" else runner.state
    runner = change(
        hub, runner, job=job.id, has_taken=True, has_displaced=has_displaced, state=state, changed_at=time.time()
    )
    return runner, jobs.change(hub, job, state="starting", runner=runner.id)


def free(hub: Hub, job: Job) -> None:
    """The job needs no runner any more. The one that was started for it becomes a spare."""
    if runner := waiting_for(hub, job):
        change(hub, runner, job=None)


def retire(hub: Hub, runner: Runner, why: str) -> None:
    """Its system is asked first, for only that knows whether a job is on its way."""
    if runner.job:
        jobs.release(hub, JOBS.get(hub.db, runner.job), why)
    change(hub, runner, state="retiring", job=None, why=why)
    hub.wakes.wake("pool_tidy", runner.repository)


def stop(hub: Hub, runner: Runner, ending: Ending, why: str) -> None:
    change(hub, runner, state="stopping", ending=ending, why=why)


def end(hub: Hub, runner: Runner, ending: Ending, why: str, report: Report | None = None) -> None:
    """If the server had it stopped, the server's reason stands."""
    if runner.state == "ended":
        return
    ending, why = (runner.ending, runner.why) if runner.ending else (ending, why)
    change(hub, runner, state="ended", ending=ending, why=why)
    hub.wakes.wake("pool_tidy", runner.repository)
    hub.queue_changed()
    if not runner.job:
        return
    job = JOBS.get(hub.db, runner.job)
    if not runner.has_taken:
        job = jobs.release(hub, job, f"its runner was replaced: {why}")
        if ending in (*FAULTS, "exited", "out_of_memory"):
            jobs.count_failure(hub, job, why)
        elif not runner.forge_id:
            jobs.change(hub, job, not_before=time.time() + hub.config.pools.poll)
        return
    job = jobs.change(hub, job, report=report)
    if job.state == "ended":
        return
    # A host fails the job of a runner that has died, and a poll may see that first.
    has_concluded = job.conclusion and (runner.has_exited or job.conclusion != "failed")
    if job.started_at and ending in ("timeout", "out_of_memory"):
        jobs.record(hub, job.id, "steps", why)
        jobs.end(hub, job, "passed" if job.conclusion == "passed" else "code", why)
    elif job.started_at and ending == "exited" and (has_concluded or (report and report.exit_code == 0)):
        jobs.end(hub, job, None, "")
    else:
        jobs.blame_machine(hub, job, why)
