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
from keyrun.ci import jobs, matching
from keyrun.ci.holds import refresh_holds
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import open_ledger, post
from keyrun.ci.rows import IS_UNFINISHED, JOBS, LEASES, WORKERS, Lease, Worker, new_id
from keyrun.ci.workers import worker_of
from keyrun.db.protocol import marks
from keyrun.remote.messages import Assignment, Claimed

_AVOIDED_S, _PAUSE_S = 30, 1
"""For how long a job keeps away from the worker that failed it, with another one online and with none."""
_KNOWN_S = 24 * 3600
_FEW = 200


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
            for job, run, task, lane, accounts, estimate, number, *size in _candidates(hub, worker, now)
        ]
        turns = hub.setting("turns") or {}
        choice = choose(
            requests, room=room, limits=hub.config.limits, in_use=in_use, turns=turns, ledger=open_ledger(db)
        )
        if choice is None:
            return Claimed(None)
        (job_id, run, task), lane, size, accounts, estimate, _ = choice.request
        job = JOBS.get(db, job_id)
        lease = Lease(
            new_id("l"), job_id, worker.id, run, task, lane, accounts, size, billed_vcpus(size), estimate, now,
            now + hub.config.lease, isolation=matching.isolation_of(worker, job, hub.config),
        )  # fmt: skip
        LEASES.insert(db, lease)
        JOBS.update(db, job_id, state="leased")
        post(db, postings(accounts, day_of(now), estimate))
        hub.set_setting("turns", dict(choice.turns))
        hub.queue_changed()  # others may have been waiting behind this one
        for waiting in jobs.wanting(hub, job_id):
            if waiting.status != "RUNNING":
                refresh_holds(hub, waiting.id)
        manifest = db.value("SELECT manifest FROM job_manifests WHERE job = ?", job_id)
    return Claimed(Assignment(lease.id, task, job.origin, size, manifest, job.spec, lease.isolation))


def _suited(hub: Hub, worker: Worker, now: float) -> tuple[str, list[Any]]:
    """A condition for the jobs `j` that this worker could take now, and its values."""
    fits, values = "j.cpus <= ? AND j.memory <= ?", list[Any](worker.size[:2])
    others = WORKERS.select(hub.db, "is_revoked = 0 AND id != ? AND seen_at > ?", worker.id, now - _KNOWN_S)
    if worker.tier == "mixed":
        # As on a laptop, a task that is larger than any machine runs alone.
        large = JOBS.select(hub.db, f"state = 'queued' AND (cpus > ? OR memory > ?) LIMIT {_FEW}", *values)
        unmatched = [
            job.id for job in large if not any(matching.could_take(other, job, hub.config) for other in others)
        ]
        fits, values = f"({fits} OR j.id IN ({marks(unmatched)}))", values + unmatched
    peers = (o for o in others if o.platform == worker.platform and o.keys.keys() & worker.keys.keys())
    has_peer = any(peer.instance and peer.seen_at > now - hub.config.lease for peer in peers)
    matches, its_values = matching.condition(worker, hub.config)
    condition = f"""j.state = 'queued' AND {fits} AND {matches}
                    AND (j.failed_on IS NULL OR j.failed_on != ? OR j.failed_at < ?)"""
    return condition, [*values, *its_values, worker.id, now - (_AVOIDED_S if has_peer else _PAUSE_S)]


def _candidates(hub: Hub, worker: Worker, now: float) -> list[Any]:
    """Each run's first job for this worker. One that several runs want comes once for each, in that run's lane."""
    suited, values = _suited(hub, worker, now)
    # Looking through every run's wants is dear when few of them suit.
    few = hub.db.column(f"SELECT j.id FROM jobs j WHERE {suited} LIMIT {_FEW}", *values)
    if not few:
        return []
    among = f"AND runs.id IN (SELECT run FROM wants WHERE job IN ({marks(few)}))" if len(few) < _FEW else ""
    first = f"""SELECT v.number FROM wants v JOIN jobs j ON j.id = v.job WHERE v.run = runs.id AND {suited}
                ORDER BY v.rank, v.number LIMIT 1"""
    query = f"""SELECT job, run, wants.task, lane, accounts, estimate, runs.number, cpus, memory, gpus
                FROM runs JOIN wants ON wants.number = ({first}) JOIN jobs ON jobs.id = job
                WHERE {IS_UNFINISHED} {among}"""
    return hub.db.execute(query, (*values, *(few if among else ())))


def _within(size: Size, worker: Worker) -> Size:
    return Size(min(size.cpus, worker.cpus), min(size.memory, worker.memory), size.gpus)


def _accounts(text: str) -> tuple[Account, ...]:
    return tuple(Account(**each) for each in json.loads(text))
