"""Giving a worker its next job. The choice, the debit and the lease are one transaction."""

import json
import time
from collections import Counter
from typing import Any

from keyrun.admission.budgets import Account, day_of, postings
from keyrun.admission.choice import Request, choose
from keyrun.admission.lanes import Lane
from keyrun.admission.prices import Size, billed_vcpus
from keyrun.auth.roles import Caller
from keyrun.ci import jobs
from keyrun.ci.holds import refresh_holds
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import open_ledger, post
from keyrun.ci.rows import IS_UNFINISHED, JOBS, LEASES, Lease, Worker, new_id
from keyrun.ci.workers import worker_of
from keyrun.db.protocol import marks
from keyrun.remote.messages import Assignment, Claimed

_AVOIDED_S, _PAUSE_S = 30, 1
"""For how long a job keeps away from the worker that failed it, with another one online and with none."""
_KNOWN_S = 24 * 3600


def claim(hub: Hub, caller: Caller, worker_id: str, instance: str) -> Claimed:
    db, now = hub.db, time.time()
    with db.transaction():
        worker = worker_of(hub, caller, worker_id)
        if worker.instance != instance:
            return Claimed(None, is_draining=True)
        own = [lease.size for lease in LEASES.select(db, "worker = ? AND ending IS NULL", worker.id)]
        room = Size(*(whole - sum(size[n] for size in own) for n, whole in enumerate(worker.size)))
        if not room.cpus:
            return Claimed(None)
        in_use: Counter[Lane] = Counter()
        running: Counter[str] = Counter()
        for lane, run, vcpus in db.execute("SELECT lane, run, vcpus FROM leases WHERE ending IS NULL"):
            in_use[lane] += vcpus
            running[run] += 1
        requests = [
            Request(
                (job, run, task),
                lane,
                _within(Size(*size), worker),
                _accounts(accounts),
                estimate,
                (running[run], number),
            )
            for job, run, task, lane, accounts, estimate, number, *size in _next_of_each_run(hub, caller, worker, now)
        ]
        turns = hub.setting("turns") or {}
        choice = choose(
            requests, room=room, limits=hub.config.limits, in_use=in_use, turns=turns, ledger=open_ledger(db)
        )
        if choice is None:
            return Claimed(None)
        (job_id, run, task), lane, size, accounts, estimate, _ = choice.request
        lease = Lease(
            new_id("l"), job_id, worker.id, run, task, lane, accounts, size, billed_vcpus(size), estimate, now,
            now + hub.config.lease,
        )  # fmt: skip
        LEASES.insert(db, lease)
        JOBS.update(db, job_id, state="leased")
        post(db, postings(accounts, day_of(now), estimate))
        hub.set_setting("turns", dict(choice.turns))
        hub.queue_changed()  # others may have been waiting behind this one
        for waiting in jobs.wanting(hub, job_id):
            if waiting.status != "RUNNING":
                refresh_holds(hub, waiting.id)
        job, manifest = JOBS.get(db, job_id), db.value("SELECT manifest FROM job_manifests WHERE job = ?", job_id)
    return Claimed(Assignment(lease.id, task, job.origin, size, manifest, job.spec))


def _next_of_each_run(hub: Hub, caller: Caller, worker: Worker, now: float) -> list[Any]:
    """The first job that this worker could take. One that several runs want comes once for each, in that run's lane."""
    db, tiers = hub.db, list(worker.keys)
    alike = f"""is_revoked = 0 AND instance != '' AND id != ? AND platform = ?
                AND tier IN ({marks(tiers)}, 'mixed') AND seen_at > ?"""
    others = (worker.id, worker.platform, *tiers)
    is_alone = not db.value(f"SELECT 1 FROM workers WHERE {alike}", *others, now - hub.config.lease)
    fits, values = "j.cpus <= ? AND j.memory <= ?", [worker.cpus, worker.memory]
    if worker.tier == "mixed":
        # As on a laptop, a task that is larger than any machine runs alone.
        larger = "w.tier IN (j.tier, 'mixed') AND w.cpus >= j.cpus AND w.memory >= j.memory"
        known = "w.is_revoked = 0 AND w.platform = j.platform AND w.seen_at > ?"
        fits = f"({fits} OR NOT EXISTS (SELECT 1 FROM workers w WHERE {larger} AND {known}))"
        values.append(int(now - _KNOWN_S))
    scope = caller.repositories
    first = f"""SELECT v.number FROM wants v JOIN jobs j ON j.id = v.job
                WHERE v.run = runs.id AND j.state = 'queued' AND {fits} AND j.gpus <= ? AND j.platform = ?
                AND j.tier IN ({marks(tiers)}) AND (j.host IS NULL OR j.host = ?) AND j.is_open <= ?
                AND (j.failed_on IS NULL OR j.failed_on != ? OR j.failed_at < ?)
                ORDER BY v.rank, v.number LIMIT 1"""
    query = f"""SELECT job, run, wants.task, lane, accounts, estimate, runs.number, cpus, memory, gpus
                FROM runs JOIN wants ON wants.number = ({first}) JOIN jobs ON jobs.id = job
                WHERE {IS_UNFINISHED} {"" if scope is None else f"AND runs.repository IN ({marks(scope)})"}"""
    own = (worker.gpus, worker.platform, *tiers, worker.host, worker.runs_open, worker.id)
    return db.execute(query, (*values, *own, now - (_PAUSE_S if is_alone else _AVOIDED_S), *(scope or ())))


def _within(size: Size, worker: Worker) -> Size:
    return Size(min(size.cpus, worker.cpus), min(size.memory, worker.memory), size.gpus)


def _accounts(text: str) -> tuple[Account, ...]:
    return tuple(Account(**each) for each in json.loads(text))
