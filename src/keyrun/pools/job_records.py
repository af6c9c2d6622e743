"""The pools' jobs, as a list and one by one."""

import time
from typing import NamedTuple

from keyrun.admission.prices import billed_vcpus, metered_seconds, usd
from keyrun.auth.roles import Caller
from keyrun.cache.rule import TokenClass
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo, visible
from keyrun.db.protocol import marks
from keyrun.model.errors import UsageError
from keyrun.model.times import timestamp
from keyrun.model.units import MIB
from keyrun.pools import jobs, overview, timing
from keyrun.pools.rows import EVENTS, HOSTS, JOBS, RUNNERS, Job
from keyrun.pools.values import CacheUse, EventInfo, JobStatus, JobSummary, PoolJob, PoolJobs, RestoreInfo
from keyrun.pools.waits import Waits

_COMPARED = 200
_STATUSES: dict[JobStatus, str] = {
    "queued": "state = 'queued' AND hold = ''",
    "held": "hold != ''",
    "starting": "state = 'starting'",
    "running": "state = 'running'",
    "ended": "state = 'ended' AND hold = ''",
}
_WRITES: dict[TokenClass, str] = {
    "protected": "the shared cache, once it has passed",
    "pull-request": "an overlay that only its own pull request or branch reads",
    "fork": "nothing",
    "release": "nothing, and it reads only checked downloads",
}
_WRITTEN_BY = {
    "shared": "protected branches",
    "overlay": "this pull request or branch",
    "downloads": "the server, checked against its upstream's checksum",
    "unverified": "the server, from its upstream",
}


class Filter(NamedTuple):
    repo: str | None = None
    pool: str | None = None
    status: JobStatus | None = None
    pull_request: int | None = None
    run: str | None = None


def list_jobs(hub: Hub, caller: Caller, wanted: Filter, offset: int, limit: int) -> PoolJobs:
    """The newest first."""
    repos = [find_repo(hub, caller, wanted.repo)] if wanted.repo else visible(hub, caller)
    conditions, values = [f"repository IN ({marks(repos)})"], [repo.name for repo in repos]
    pull = wanted.pull_request and f"refs/pull/{wanted.pull_request}/%"
    pool = wanted.pool and overview.find_pool(hub, caller, wanted.pool).name
    for condition, value in (("pool = ?", pool), ("ref LIKE ?", pull), ("run = ?", wanted.run)):
        conditions, values = ([*conditions, condition], [*values, value]) if value else (conditions, values)
    where = " AND ".join(conditions + ([_STATUSES[wanted.status]] if wanted.status else []))
    found, waits = (
        JOBS.select(hub.db, f"{where} ORDER BY number DESC LIMIT ? OFFSET ?", *values, limit, offset),
        Waits(hub),
    )
    total = hub.db.value(f"SELECT count(*) FROM pool_jobs WHERE {where}", *values)
    return PoolJobs([_summary(hub, job, waits) for job in found], total)


def show_job(hub: Hub, caller: Caller, job_id: str) -> PoolJob:
    db, now = hub.db, time.time()
    if not (job := JOBS.find(db, job_id)) or not caller.sees(job.repository):
        raise UsageError("unknown_job", f'there is no job "{job_id}"', "`keyrun pool jobs` lists them.")
    condition, until = (
        f"{jobs.SAME_JOB} AND id != ? ORDER BY ended_at DESC LIMIT ?",
        job.ended_at or now,
    )
    usual = JOBS.select(
        db, condition, job.repository, job.workflow, job.name, until - jobs.WEEK_S, until, job.id, _COMPARED
    )
    events, summary = EVENTS.select(db, "job = ? ORDER BY number", job.id), _summary(hub, job, Waits(hub))
    phases, slower = timing.compare(job, events, usual, now)
    runner = RUNNERS.find(db, job.runner or "")
    host, report = HOSTS.find(db, runner.host) if runner else None, job.report
    return PoolJob(
        **vars(summary),
        url=job.url or None,
        event=job.cause.event,
        is_fork=job.cause.is_fork,
        machine=job.size,
        host=host.name if host else None,
        runner=runner.name if runner else None,
        image=report.image if report else None,
        vcpu_seconds=billed_vcpus(job.size.size) * metered_seconds(summary.run_s or 0) if job.size else 0,
        phases=phases,
        compared_with=len(usual),
        slower=slower,
        steps=list(job.steps),
        cache=_cache(job),
        tests=report.tests if report else None,
        connections=report.connections if report else [],
        events=[EventInfo(timestamp(each.at), each.phase, each.text) for each in events],
        budgets=overview.budgets_of(hub, job.accounts),
        box_command=_box_command(job),
    )


def _summary(hub: Hub, job: Job, waits: Waits) -> JobSummary:
    now, why, hold = time.time(), job.why, job.hold
    if job.state == "queued":
        why, hold = waits.reason(job), waits.hold(job)
    elif job.state == "starting":
        why = "its runner is starting"
    wait_s = round((job.started_at or job.ended_at or now) - job.queued_at, 3)
    run_s = round((job.ended_at or now) - job.started_at, 3) if job.started_at else None
    spent = job.debit if job.state == "ended" else jobs.cost_so_far(hub, job)
    return JobSummary(
        job.id, job.repository, job.pool or None, job.name, job.workflow, job.run, job.ref, job.cause.commit, job.label,
        job.lane, "held" if hold else job.state, job.verdict, why, job.rerun, timestamp(job.queued_at), wait_s, run_s,
        usd(spent),
    )  # fmt: skip


def _cache(job: Job) -> CacheUse | None:
    if not job.token_class:
        return None
    use = CacheUse(job.token_class, _WRITES[job.token_class], job.writer, 0, 0, 0, 0, [])
    if not (report := job.report):
        return use
    restores = [RestoreInfo(*each[:5], _WRITTEN_BY.get(each.space, "this job")) for each in report.restores]
    return CacheUse(*use[:3], report.hits, report.misses, report.restored_bytes, report.saved_bytes, restores)


def _box_command(job: Job) -> str | None:
    if not (job.report and job.report.image and job.size):
        return None
    image, size = job.report.image[:12], f"--cpus {min(job.size.cpus, 255)} --memory {job.size.memory // MIB}MiB"
    return f"keyrun vm pull {image} && keyrun box --image {image} {size} --network"
