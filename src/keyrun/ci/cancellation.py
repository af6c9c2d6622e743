"""What a canceled run keeps of the tasks that it had asked for. Each function is called in a transaction."""

import time

from keyrun.ci.hub import Hub
from keyrun.ci.rows import JOBS, RUNS, WANTS, Lease
from keyrun.model.results import Execution, TaskRun
from keyrun.store.history import History

_ITS_JOBS = "SELECT job FROM wants WHERE run = ?"
_WHY = {"queued": "it had not started", "leased": "it was running", "done": "it had only just ended"}


def record_canceled_tasks(hub: Hub, run_id: str) -> None:
    run, now = RUNS.get(hub.db, run_id), time.time()
    unended = "run = ? AND purpose = 'task' AND task NOT IN (SELECT task FROM run_tasks WHERE run = ?)"
    by_id = {job.id: job for job in JOBS.select(hub.db, f"id IN ({_ITS_JOBS})", run.id)}
    leased = f"SELECT job, granted_at FROM leases WHERE ending IS NULL AND job IN ({_ITS_JOBS})"
    since, tasks = dict(hub.db.execute(leased, (run.id,))), {}
    for want in WANTS.select(hub.db, unended, run.id, run.number):
        job = by_id[want.job]
        tasks[want.task] = TaskRun(
            want.task, job.spec.kind, "CANCELED", None, want.key, False, want.reasons, "canceled",
            message=f"{_WHY[job.state]} when the run was canceled",
            duration_s=now - since[job.id] if job.id in since else None,
        )  # fmt: skip
    History(hub.db, bool).add_tasks(run.record, list(tasks.values()))
    if run.counts:
        RUNS.update(hub.db, run.id, counts=run.counts | {"canceled": run.counts["canceled"] + len(tasks)})


def keep_log_of_stopped(hub: Hub, lease: Lease, execution: Execution) -> None:
    """People cancel a task that hangs in order to read what it printed."""
    query = """UPDATE run_tasks SET execution = ?, duration_s = ?
               WHERE run = (SELECT number FROM runs WHERE id = ?) AND task = ? AND key = ? AND status = 'CANCELED'"""
    hub.db.execute(query, (execution.id, execution.duration_s, lease.run, lease.task, execution.key))
