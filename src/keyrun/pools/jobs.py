"""A job's way from the queue to its verdict. All of this runs in a transaction."""

import statistics
import time
from typing import Any

from keyrun.admission.budgets import day_of, postings
from keyrun.admission.prices import cost
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import post
from keyrun.ci.rows import Repo
from keyrun.forge.queues.protocol import Conclusion
from keyrun.model.results import Verdict
from keyrun.pools import incidents
from keyrun.pools.labels import read_label
from keyrun.pools.messages import Phase
from keyrun.pools.rows import EVENTS, JOBS, Event, Job, Pool
from keyrun.pools.scheduling import UNKNOWN_S
from keyrun.pools.standing import standing_of

WEEK_S = 7 * 24 * 3600
SAME_JOB = """repository = ? AND workflow = ? AND name = ? AND ended_at > ? AND ended_at <= ?
              AND verdict = 'passed' AND started_at > 0"""
_VERDICTS: dict[Conclusion, Verdict] = {"passed": "passed", "failed": "code", "canceled": "canceled"}
_LONGEST_PAUSE_S = 600


def change(hub: Hub, job: Job, **changes: Any) -> Job:
    JOBS.update(hub.db, job.id, **changes)
    return job._replace(**changes)


def record(hub: Hub, job: str, phase: Phase, text: str) -> None:
    EVENTS.insert(hub.db, Event(job, time.time(), phase, text))


def route(hub: Hub, repo: Repo, pools: list[Pool], job: Job) -> dict[str, Any]:
    """The fields that its pool decides."""
    size = (read_label(job.label) or ("",))[0]
    pool = next((each for each in pools if each.settings.machine(size) and not job.other_labels), None)
    if not pool or not (machine := pool.settings.machine(size)):
        return {"pool": "", "size": None, "accounts": (), "estimate": 0}
    standing, now = standing_of(hub, repo, pool, job.cause, job.label), time.time()
    query = f"SELECT ended_at - started_at FROM pool_jobs WHERE {SAME_JOB} ORDER BY ended_at DESC LIMIT 20"
    usual_s = statistics.median(
        hub.db.column(query, repo.name, job.workflow, job.name, now - WEEK_S, now) or [UNKNOWN_S]
    )
    estimate = 0 if standing.refusal else cost(hub.config.rates, machine.size, usual_s)
    return {
        "pool": pool.name,
        "size": machine,
        "lane": standing.lane,
        "accounts": standing.accounts,
        "estimate": estimate,
    }


def charge(hub: Hub, job: Job, amount: int) -> Job:
    """Makes this its whole cost so far. All of it falls on the day of the first debit."""
    day = job.debit_day if job.debit else day_of(time.time())
    post(hub.db, postings(job.accounts, day, amount - job.debit))
    return change(hub, job, debit=amount, debit_day=day)


def cost_so_far(hub: Hub, job: Job) -> int:
    return cost(hub.config.rates, job.size.size, _until(job) - job.started_at) if job.size and job.started_at else 0


def _until(job: Job) -> float:
    """The end of a job may be heard of only after the server's outage."""
    now, ran_s = time.time(), job.report and job.report.ran_s
    return min(now, job.started_at + ran_s + 1) if job.started_at and ran_s else now


def grant(hub: Hub, job: Job) -> Job:
    return change(hub, charge(hub, job, job.estimate), state="starting", granted_at=time.time(), hold="", why="")


def release(hub: Hub, job: Job, why: str) -> Job:
    """Back to its place in the queue."""
    record(hub, job.id, "wait", why)
    hub.queue_changed()
    return change(hub, charge(hub, job, 0), state="queued", granted_at=None, why="")


def end(hub: Hub, job: Job, verdict: Verdict | None, why: str, **more: Any) -> Job:
    """With no verdict, its system's conclusion gives one."""
    if job.writer:
        writer = job.writer
        hub.db.after_commit(lambda: hub.cache.end(writer, "finished"))
    job = charge(hub, job, cost_so_far(hub, job))
    job = change(
        hub, job, **{"state": "ended", "ended_at": _until(job), "verdict": verdict, "why": why, "hold": ""} | more
    )
    hub.wakes.wake("pool_tidy", job.repository)
    hub.queue_changed()
    return judge(hub, job)


def judge(hub: Hub, job: Job) -> Job:
    """For one that has ended. A pass or a cancellation stands, whatever became of its runner."""
    conclusion, verdict = job.conclusion, job.verdict
    if conclusion == "unknown" and job.started_at and job.report and job.report.exit_code is not None:
        conclusion = "failed" if job.report.exit_code else "passed"
    if conclusion and (verdict is None or (verdict == "machine" and conclusion in ("passed", "canceled"))):
        verdict = _VERDICTS.get(conclusion, "machine" if job.started_at else "never_ran")
    is_settled = job.rerun == "due" and conclusion in ("passed", "canceled")
    if is_settled:
        job = change(hub, job, rerun="needless", hold="")
    if job.rerun == "due" or is_settled:
        hub.wakes.wake("pool_tidy", job.repository)
    return change(hub, job, verdict=verdict)


def count_failure(hub: Hub, job: Job, why: str) -> Job:
    """Of one of its runners. The first is replaced at once."""
    failures = job.failures + 1
    if failures > 1:
        incidents.open_for(hub, job, why)
    pause_s = min(_LONGEST_PAUSE_S, hub.config.lease * 2 ** min(failures - 2, 10)) if failures > 1 else 0
    return change(hub, job, failures=failures, not_before=time.time() + pause_s)


def blame_machine(hub: Hub, job: Job, why: str, *, is_counted: bool = False) -> Job:
    """Its runner failed under it. It is run again once."""
    record(hub, job.id, "steps" if job.started_at else "start", why)
    if not is_counted and job.conclusion not in ("passed", "canceled"):
        job = count_failure(hub, job, why)
    rerun = "due" if job.failures <= 1 else None
    if job.state == "ended":
        return judge(hub, change(hub, job, verdict="machine", why=why, rerun=rerun))
    return end(hub, job, "machine", why, rerun=rerun)
