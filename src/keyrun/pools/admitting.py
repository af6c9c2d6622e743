"""What a host asks about one runner: its registration, whether the job that it took may start, and how that ended."""

import time
from collections.abc import Sequence
from contextlib import suppress

from keyrun.auth.roles import Caller
from keyrun.cache.server import writers
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import open_ledger
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.systems.github import GitHubQueue
from keyrun.forge.runners import Release
from keyrun.model.errors import UsageError
from keyrun.pools import following, jobs, runners
from keyrun.pools.claims import in_use
from keyrun.pools.hosts import runner_of
from keyrun.pools.incidents import job_page
from keyrun.pools.messages import Admission, Concluded, Ending, Note, Registration, Report
from keyrun.pools.rows import JOBS, POOLS, Job, Pool, Runner
from keyrun.pools.scheduling import cap_hold, hold_of, out_of_turn
from keyrun.pools.sources import Connected, connected, pausing_on_failure, pools_for, require_connected
from keyrun.pools.standing import Standing, standing_of

_AFTERWARDS_S = 3600
"""For which a job's cache token outlasts its time limit, so that its entries can still be stored."""


def program(hub: Hub, caller: Caller, runner_id: str, processor: str) -> Release:
    runner = runner_of(hub, caller, runner_id)
    with pausing_on_failure(hub, runner.repository):
        if not isinstance(queue := require_connected(hub, runner.repository).queue, GitHubQueue):
            raise UsageError("usage", "only GitHub lists its runner's releases", "Install this one on the host.")
        return queue.release(processor)


def register(hub: Hub, caller: Caller, runner_id: str) -> Registration:
    """If the server dies in the middle of this, the registration is found by its name, and removed."""
    runner = runner_of(hub, caller, runner_id)
    if runner.state != "preparing":
        raise UsageError("conflict", f"the runner is {runner.state} already", "Claim another.")
    with pausing_on_failure(hub, runner.repository):
        job = JOBS.get(hub.db, runner.job).forge_id if runner.job else None
        made = require_connected(hub, runner.repository).queue.register(runner.name, runner.label, job)
    with hub.db.transaction():
        runner = runners.change(hub, runner_of(hub, caller, runner_id), forge_id=made.id, is_registered=True)
        if runner.state == "preparing":
            runners.change(hub, runner, state="listening")
            return Registration(made.settings)
        hub.wakes.wake("pool_tidy", runner.repository)
    raise UsageError("conflict", "the runner is not needed any more", "Claim another.")


def admit(hub: Hub, caller: Caller, runner_id: str, hint: str, *, is_target: bool) -> Admission:
    """`is_target` is for a system that tells only the runner of pull_request_target."""
    runner = runner_of(hub, caller, runner_id)
    if runner.state in ("stopping", "ended") or not runner.forge_id:
        if runner.ending == "refused" and runner.job:  # telling its system may be what failed
            with suppress(Refused):
                job = JOBS.get(hub.db, runner.job)
                require_connected(hub, job.repository).queue.turn_away(job.forge_id, f"keyrun: {runner.why}")
        return Admission("refused", runner.why or "this runner has not been registered")
    link, seen = require_connected(hub, runner.repository), None
    if not runner.has_taken:
        meant = JOBS.get(hub.db, runner.job) if runner.job else None
        with pausing_on_failure(hub, runner.repository):
            if not (seen := link.queue.taken_by(runner.forge_id, hint, meant and (meant.forge_id, meant.run))):
                return Admission("unknown")
            following.note(hub, link, [seen])
    with hub.db.transaction():
        runner = runner_of(hub, caller, runner_id)
        if link.queue.binds and runner.job and runner.state == "listening":
            runner = runners.take(hub, runner, JOBS.get(hub.db, runner.job))[0]
        if runner.state in ("stopping", "ended"):
            return Admission("refused", runner.why)
        if not (runner.has_taken and runner.job):
            runners.stop(hub, runner, "refused", why := "this job has ended, or has none of the pools' labels")
            return Admission("refused", why)
        job = JOBS.get(hub.db, runner.job)
        if is_target:
            job = jobs.change(hub, job, cause=job.cause._replace(event="pull_request_target"))
        admission = _decide(hub, link, runner, job)
    if admission.decision == "refused":
        link.queue.turn_away(job.forge_id, f"keyrun: {admission.why}")
    return admission


def _decide(hub: Hub, link: Connected, runner: Runner, job: Job) -> Admission:
    url = job_page(hub, job.repository, job.id)

    def turn_away(why: str, **more: object) -> Admission:
        runners.stop(hub, runner, "refused", why)
        jobs.record(hub, job.id, "start", why)
        jobs.end(hub, job, "canceled" if job.conclusion == "canceled" else "never_ran", why, **more)
        return Admission("refused", why, url=url)

    if not job.granted_at and not job.started_at:
        job = jobs.change(hub, job, **jobs.route(hub, link.repo, pools_for(hub, job.repository), job))
    pool = POOLS.find(hub.db, runner.pool)
    if job.conclusion or not pool or pool.name != job.pool or job.repository not in pool.settings.repositories:
        return turn_away("this job has ended" if job.conclusion else f"no pool offers {job.label} to this job any more")
    standing = standing_of(hub, link.repo, pool, job.cause, job.label)
    if standing.refusal:
        return turn_away(standing.refusal)
    if not job.granted_at:
        limits = pool.settings.limits[job.lane]
        hold = hold_of(job.accounts, job.estimate, limits, open_ledger(hub.db))
        hold = hold or cap_hold(job.label, job.lane, in_use(hub, pool.name)[job.lane], limits)
        match out_of_turn(hold, overclaims=standing.overclaims, has_displaced=runner.has_displaced):
            case "refuse":
                return turn_away(f"{job.label} is not for this job, which took the runner of one that it is for")
            case "put_back":
                return turn_away(f"{hold}. This job took another's runner, and was put back", rerun="due", hold=hold)
        job = jobs.grant(hub, job)
    return _start(hub, pool, runner, job, standing, url)


def _start(hub: Hub, pool: Pool, runner: Runner, job: Job, standing: Standing, url: str) -> Admission:
    """It may be repeated, if the answer was lost."""
    now, cause = time.time(), job.cause
    scope = f"refs/heads/{cause.branch}" if cause.ref.startswith("refs/pull/0/") else cause.ref
    token, writer = writers.create(
        hub.db, job.repository, standing.token_class, "for-jobs", scope=scope,
        name=f"{job.name}: {cause.event} on {cause.ref}"[:250], made_by=f"the pool {pool.name}, for {job.id}",
        expires_at=now + pool.settings.timeout_s + _AFTERWARDS_S,
    )  # fmt: skip
    if job.writer:
        writers.WRITERS.update(hub.db, job.writer, ended_at=now, outcome="revoked")
    elif standing.overclaims:
        jobs.record(hub, job.id, "wait", f"{job.label} is not for this job, so it is in the {job.lane} lane")
    granted_at = max(job.queued_at, min(job.granted_at or now, max(runner.created_at, job.queued_at)))
    times = {"started_at": job.started_at or now, "granted_at": granted_at}
    jobs.change(hub, job, state="running", token_class=standing.token_class, writer=writer.id, **times)
    runners.change(hub, runner, state="running")
    return Admission("admitted", "", standing.token_class, token, url)


def conclusion(hub: Hub, caller: Caller, runner_id: str) -> Concluded:
    """The runner's program has ended. Its system says how the job did."""
    runner = runner_of(hub, caller, runner_id)
    if not (runner.has_taken and runner.job):
        return Concluded(None)
    if not (job := JOBS.get(hub.db, runner.job)).conclusion:
        following.look_at(hub, require_connected(hub, job.repository), job.forge_id, job.run)
    if conclusion := JOBS.get(hub.db, job.id).conclusion:
        runners.change(hub, runner, has_exited=True)
    return Concluded(conclusion)


def end(
    hub: Hub, caller: Caller, runner_id: str, ending: Ending, why: str, report: Report, notes: Sequence[Note]
) -> None:
    with hub.db.transaction():
        runner = runner_of(hub, caller, runner_id)
        if runner.state != "ended" and runner.job and runner.has_taken:
            for each in notes:
                jobs.record(hub, runner.job, *each)
        runners.end(hub, runner, ending, why, report)
    if not runner.has_taken and ending in ("exited", "failed"):  # it may be too old
        try:
            link = connected(hub, runner.repository)
        except ForgeError:
            return
        if link and isinstance(link.queue, GitHubQueue):
            link.queue.forget_releases()
