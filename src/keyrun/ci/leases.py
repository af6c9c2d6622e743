"""A lease, from its start to its one ending."""

import time
from collections.abc import Sequence
from typing import Literal

from keyrun.admission.budgets import day_of, settlement
from keyrun.admission.prices import cost, metered_seconds
from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.auth.secrets import Binding
from keyrun.ci import jobs
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import post
from keyrun.ci.rows import CHANGES, JOBS, LEASES, WORKERS, Job, Lease, Outcome, Worker
from keyrun.db.protocol import marks
from keyrun.model.errors import UsageError
from keyrun.model.results import LIVE_LOG_SIZE
from keyrun.plan.manifest import Manifest
from keyrun.remote.messages import Heartbeat, Started

MAX_ATTEMPTS = 3


class LeaseEnded(UsageError):
    def __init__(self, lease_id: str) -> None:
        super().__init__(
            "lease_ended", f'this token holds no live lease "{lease_id}"', "Stop the task, and claim another."
        )


def held(hub: Hub, caller: Caller, lease_id: str) -> tuple[Lease, Job]:
    own = "id = ? AND ending IS NULL AND worker IN (SELECT id FROM workers WHERE token = ? AND is_revoked = 0)"
    if not (lease := LEASES.first(hub.db, own, lease_id, caller.id)):
        raise LeaseEnded(lease_id)
    return lease, JOBS.get(hub.db, lease.job)


def manifest_of(hub: Hub, job: Job) -> Manifest:
    if (text := hub.db.value("SELECT manifest FROM job_manifests WHERE job = ?", job.id)) is None:
        raise LeaseEnded(job.id)
    return Manifest.decode(text.encode())


def start(hub: Hub, caller: Caller, lease_id: str) -> Started:
    """The worker has its inputs, and asks whether to go ahead. Secrets are released here and nowhere else."""
    with hub.db.transaction():
        lease, job = held(hub, caller, lease_id)
        names = manifest_of(hub, job).recipe.secrets
        own = {name: _secret(hub, job, job.task, name) for name in names}
        if not jobs.is_wanted(hub, job.id):
            end(hub, lease, "canceled")
            jobs.finish(hub, job, Outcome(failure="canceled"))
        elif missing := [name for name, value in own.items() if value is None]:
            end(hub, lease, "failed")
            change = CHANGES.get(hub.db, job.change)
            why = f"no secret {missing[0]} is bound to it on {change.branch} in the {change.lane} lane"
            jobs.finish(hub, job, Outcome(failure=f"{why}. See `keyrun secret set`."))
        else:
            LEASES.update(hub.db, lease.id, has_started=True)
            for name in names:
                note(hub.db, caller, "secret.release", f"{name} to {job.task} in {lease.run}", job.repository)
            above = [_secret(hub, job, task, name) for task, name in job.spec.secrets_above]
            given = {name: value for name, value in own.items() if value}
            return Started(given, sorted({*given.values(), *filter(None, above)}))
    raise LeaseEnded(lease_id)


def _secret(hub: Hub, job: Job, task: str, name: str) -> str | None:
    change = CHANGES.get(hub.db, job.change)
    if job.tier != "protected" or not change.gets_secrets:
        return None
    return hub.secrets.value_for(Binding(job.repository, name, task, change.branch, change.lane))


def heartbeat(hub: Hub, worker: Worker, lease_ids: Sequence[str]) -> Heartbeat:
    """A lease runs out if its worker never heard of it, if nobody wants it, or if it is long past its timeout."""
    now = time.time()
    with hub.db.transaction():
        WORKERS.update(hub.db, worker.id, seen_at=now)
        query = f"""UPDATE leases SET expires_at = ? WHERE worker = ? AND ending IS NULL AND id IN ({marks(lease_ids)})
                    AND EXISTS (SELECT 1 FROM wants WHERE wants.job = leases.job)
                    AND granted_at + (SELECT longest_s FROM jobs WHERE jobs.id = leases.job) > ? RETURNING id"""
        wanted = set(hub.db.column(query, now + hub.config.lease, worker.id, *lease_ids, now))
    return Heartbeat([lease for lease in lease_ids if lease not in wanted])


def add_log(hub: Hub, caller: Caller, lease_id: str, offset: int, data: bytes) -> None:
    with hub.db.transaction():
        held(hub, caller, lease_id)
        last = "SELECT start + length(data) FROM live_logs WHERE lease = ? ORDER BY start DESC LIMIT 1"
        size = hub.db.value(last, lease_id) or 0
        # What was sent before is sent again if the answer to it was lost.
        if offset <= size and (new := data[size - offset :][: LIVE_LOG_SIZE - size]):
            hub.db.execute("INSERT INTO live_logs VALUES (?, ?, ?)", (lease_id, size, new))


def end(hub: Hub, lease: Lease, ending: Literal["finished", "failed", "lost", "canceled"], seconds: float = 0) -> None:
    """In a transaction. Nobody pays for a machine's failure, or for longer than the lease has lasted."""
    seconds = min(seconds, time.time() - lease.granted_at)
    actual = cost(hub.config.rates, lease.size, seconds)
    LEASES.update(hub.db, lease.id, ending=ending, cost=actual, vcpu_seconds=lease.vcpus * metered_seconds(seconds))
    post(hub.db, settlement(lease.accounts, day_of(lease.granted_at), estimate=lease.estimate, actual=actual))
    hub.db.execute("DELETE FROM live_logs WHERE lease = ?", (lease.id,))
    hub.queue_changed()


def lose(hub: Hub, lease: Lease, why: str) -> None:
    """In a transaction."""
    end(hub, lease, "lost")
    job = JOBS.get(hub.db, lease.job)
    if not try_again(hub, lease, job):
        jobs.finish(hub, job, Outcome(lease.run, lease.task, failure=why))


def try_again(hub: Hub, lease: Lease, job: Job) -> bool:
    """An open task that has started may have changed the world, so it is never run again unasked."""
    if (job.is_open and lease.has_started) or job.attempts + 1 >= MAX_ATTEMPTS or not jobs.is_wanted(hub, job.id):
        return False
    JOBS.update(
        hub.db, job.id, state="queued", attempts=job.attempts + 1, failed_on=lease.worker, failed_at=time.time()
    )
    return True


def expire(hub: Hub) -> None:
    """In a transaction. What a clock wrote before it was set back would otherwise wait for that time to come again."""
    now, length = time.time(), hub.config.lease
    hub.db.execute("UPDATE leases SET expires_at = ?1 WHERE ending IS NULL AND expires_at > ?1", (now + length,))
    hub.db.execute("UPDATE jobs SET failed_at = ?1 WHERE state = 'queued' AND failed_at > ?1", (now,))
    for lease in LEASES.select(hub.db, "ending IS NULL AND expires_at < ?", now):
        lose(hub, lease, f"the worker {WORKERS.get(hub.db, lease.worker).name} was lost")


def forgive(hub: Hub) -> None:
    """After a time without a server or a database, in which no worker could renew."""
    until = time.time() + hub.config.lease
    hub.db.execute("UPDATE leases SET expires_at = ?1 WHERE ending IS NULL AND expires_at < ?1", (until,))
