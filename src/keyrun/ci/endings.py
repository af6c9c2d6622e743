"""Starting and ending runs. Each function is called in a transaction."""

import time
from collections.abc import Sequence
from typing import Any

from keyrun.ci import jobs, run_totals
from keyrun.ci.cancellation import record_canceled_tasks
from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES, RUNS, Change, Request, RunRow, new_id
from keyrun.ci.values import Hold, RunError
from keyrun.model.errors import KeyrunError
from keyrun.model.plain import plain_error
from keyrun.model.results import UNFINISHED, Status

_SHOWN = 5


def start_run(hub: Hub, change: Change, check: str, targets: list[str], request: Request) -> RunRow:
    run = RunRow(
        new_id("r"), change.repository, change.id, check, change.checkout, change.commit_id, targets, "QUEUED",
        time.time(), change.lane, change.accounts, request,
    )  # fmt: skip
    if change.awaits_approval and request.kind in ("check", "external"):
        run = run._replace(status="HELD", held=_approval_hold(run, change.definitions_changed))
    RUNS.insert(hub.db, run)
    if run.status == "QUEUED":
        jobs.wake_run(hub, run)
    wake_report(hub, change)
    return run


def end_run(hub: Hub, run: RunRow, status: Status, *, keeps_jobs: bool = False, **fields: Any) -> None:
    """The first ending stays."""
    if hub.db.value("SELECT status FROM runs WHERE id = ?", run.id) not in UNFINISHED:
        return
    RUNS.update(
        hub.db, run.id, status=status, held=None, remaining=0, duration_s=time.time() - run.started_at, **fields
    )
    run_totals.add(hub.db, RUNS.get(hub.db, run.id))
    if status == "CANCELED":
        record_canceled_tasks(hub, run.id)
    if not keeps_jobs:
        jobs.drop_wants(hub, run.id)
    wake_report(hub, change := CHANGES.get(hub.db, run.change))
    if run.request.then:
        hub.wakes.wake(*run.request.then)
    elif change.kind == "protected":
        wake_verify(hub, change.repository, change.branch)
    elif change.kind == "pull_request" and status != "CANCELED":
        hub.wakes.wake("judged", change.id, change.lane)


def wake_verify(hub: Hub, repository: str, branch: str) -> None:
    hub.wakes.wake("verify", f"{repository} {branch}")


def hold_for_approval(hub: Hub, run: RunRow, reasons: list[str]) -> None:
    change = CHANGES.get(hub.db, run.change)
    if change.approved_by:  # meanwhile
        jobs.wake_run(hub, run)
        return
    CHANGES.update(hub.db, change.id, definitions_changed=reasons[:100])
    RUNS.update(hub.db, run.id, status="HELD", held=_approval_hold(run, reasons))
    wake_report(hub, change)


def _approval_hold(run: RunRow, reasons: Sequence[str]) -> Hold:
    why = "; ".join(reasons[:_SHOWN]) + (f"; and {len(reasons) - _SHOWN} more" if reasons[_SHOWN:] else "")
    return Hold("approval", f"{why}. An admin may `keyrun runs approve {run.id}`")


def run_error(error: KeyrunError) -> RunError:
    return RunError(**plain_error(error)["error"], exit_status=error.exit_status)


def wake_report(hub: Hub, change: Change) -> None:
    if change.is_reported and hub.db.value("SELECT forge FROM repositories WHERE name = ?", change.repository) != "git":
        hub.wakes.wake("report", f"{change.repository} {change.commit_id}", change.lane)
