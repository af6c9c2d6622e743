"""Jobs, and the runs that want them. Each function is called in a transaction."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from keyrun.ci.hub import Hub
from keyrun.ci.matching import could_take
from keyrun.ci.rows import IS_UNFINISHED, JOBS, RUNS, WANTS, WORKERS, Job, Outcome, RunRow, Want, Worker
from keyrun.ci.wakes import Kind
from keyrun.db.protocol import batches, marks
from keyrun.model.trust import Origin
from keyrun.store.results import readable_by


class Order(NamedTuple):
    job: Job
    manifest: str
    want: Want


def place(hub: Hub, reader: Origin, orders: Sequence[Order]) -> None:
    """A want joins a job under way for its key, if `reader` could read its result and a worker could take it."""
    readable, values = readable_by(reader)
    under_way: dict[str, str] = {}
    workers = online_workers(hub)
    for keys in batches({order.job.key for order in orders if order.job.is_joinable}):
        condition = f"key IN ({marks(keys)}) AND state != 'done' AND is_joinable = 1 AND {readable}"
        for job in JOBS.select(hub.db, f"{condition} ORDER BY state DESC, tier DESC", *keys, *values):
            takers = (w for w in workers if could_take(w, job, hub.config, at_any_size=w.tier == "mixed"))
            if job.tier == reader.tier or job.state == "leased" or any(takers):
                under_way[job.key] = job.id
    new, wants = [], []
    for order in orders:
        job_id = under_way.setdefault(order.job.key, order.job.id) if order.job.is_joinable else order.job.id
        new += [order] if job_id == order.job.id else []
        wants.append(order.want._replace(job=job_id))
    JOBS.insert(hub.db, *(order.job for order in new))
    hub.db.executemany("INSERT INTO job_manifests VALUES (?, ?)", [(order.job.id, order.manifest) for order in new])
    WANTS.insert(hub.db, *wants)
    hub.queue_changed()


def online_workers(hub: Hub) -> list[Worker]:
    return WORKERS.select(hub.db, "is_revoked = 0 AND instance != '' AND seen_at > ?", time.time() - hub.config.lease)


def drop_wants(hub: Hub, run: str, condition: str = "1 = 1", *values: object) -> None:
    """A job that nobody else wants is taken off the queue. If it is running, its worker is told to stop."""
    dropped = hub.db.column(f"DELETE FROM wants WHERE run = ? AND {condition} RETURNING job", run, *values)
    for batch in batches(set(dropped)):
        unwanted = f"id IN ({marks(batch)}) AND NOT EXISTS (SELECT 1 FROM wants WHERE job = jobs.id)"
        hub.db.execute(f"UPDATE jobs SET is_joinable = 0 WHERE state = 'leased' AND {unwanted}", batch)
        gone = hub.db.column(f"DELETE FROM jobs WHERE state = 'queued' AND {unwanted} RETURNING id", *batch)
        hub.db.executemany("DELETE FROM job_manifests WHERE job = ?", [(job,) for job in gone])
    if dropped:
        hub.queue_changed()


def is_wanted(hub: Hub, job: str) -> bool:
    return bool(hub.db.value("SELECT 1 FROM wants WHERE job = ? LIMIT 1", job))


def finish(hub: Hub, job: Job, outcome: Outcome, execution: str | None = None) -> None:
    JOBS.update(hub.db, job.id, state="done", outcome=outcome, execution=execution)
    hub.db.execute("DELETE FROM job_manifests WHERE job = ?", (job.id,))
    for run in wanting(hub, job.id):
        wake_run(hub, run)


def wanting(hub: Hub, job: str) -> list[RunRow]:
    return RUNS.select(hub.db, f"id IN (SELECT run FROM wants WHERE job = ?) AND {IS_UNFINISHED}", job)


def wake_run(hub: Hub, run: RunRow) -> None:
    kinds: dict[str, Kind] = {"check": "run", "external": "request", "culprit": "culprit", "audit": "audit"}
    kinds["breakage"] = "breakage"
    hub.wakes.wake(kinds[run.request.kind], run.id, run.lane)
