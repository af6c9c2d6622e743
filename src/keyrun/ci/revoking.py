"""Revoking a token. A worker's takes its results with it."""

from keyrun.auth import tokens
from keyrun.auth.roles import Caller
from keyrun.cache.server import sessions
from keyrun.ci import jobs, leases
from keyrun.ci.access import token_info
from keyrun.ci.endings import start_run, wake_verify
from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES, LEASES, RUNS, WORKERS
from keyrun.ci.runs import latest_runs
from keyrun.ci.values import RevokedToken
from keyrun.model.results import UNFINISHED
from keyrun.model.trust import WORKER_REVOKED

_ITS_OWN = "worker IN (SELECT id FROM workers WHERE token = ?)"


def revoke_token(hub: Hub, caller: Caller, name: str, *, keep_results: bool) -> RevokedToken:
    """`name` is a token's ID, or that of a worker that uses it."""
    db, revoked = hub.db, []
    with db.transaction():
        worker = WORKERS.find(db, name)
        token = tokens.revoke(db, caller, worker.token if worker else name)
        db.execute("UPDATE workers SET is_revoked = 1 WHERE token = ?", (token.id,))
        sessions.end_those_of(db, token.id)
        for lease in LEASES.select(db, f"ending IS NULL AND {_ITS_OWN}", token.id):
            leases.lose(hub, lease, WORKER_REVOKED)
        if not keep_results:
            gone = f"DELETE FROM results WHERE execution IN (SELECT id FROM executions WHERE {_ITS_OWN}) RETURNING key"
            revoked = db.column(gone, token.id)
            db.execute(f"UPDATE executions SET revoked = ? WHERE {_ITS_OWN}", (WORKER_REVOKED, token.id))
            redo_what_used(hub, _ITS_OWN, token.id)
    return RevokedToken(**vars(token_info(token)), results_revoked=len(revoked))


def redo_what_used(hub: Hub, condition: str, value: str) -> None:
    """In a transaction. A green check that could still let a merge through must not rest on a revoked result."""
    used = f"""SELECT run FROM run_tasks JOIN executions ON executions.id = execution
               WHERE run_tasks.status != 'CANCELED' AND {condition}"""
    live = "change IN (SELECT id FROM changes WHERE is_current = 1)"
    for run in RUNS.select(
        hub.db, f"number IN ({used}) AND ({live} OR status IN ('QUEUED', 'RUNNING', 'HELD'))", value
    ):
        change = CHANGES.get(hub.db, run.change)
        if run.status in UNFINISHED:
            jobs.wake_run(hub, run)
        elif change.kind == "protected":
            wake_verify(hub, change.repository, change.branch)
        elif change.kind in ("pull_request", "merge_queue", "branch") and run in latest_runs(hub, change):
            start_run(hub, change, run.check_name, run.targets, run.request)
