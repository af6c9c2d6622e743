"""Whether a commit is verified. That follows from its tasks' executions, and never from a run's status alone."""

from collections.abc import Iterator

from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES, RUNS, Change, RunRow
from keyrun.ci.runs import latest_runs
from keyrun.model.results import UNFINISHED

_LOOKED_AT = 200


def lack_of(hub: Hub, change: Change) -> str | None:
    """None if it is verified."""
    if not change.is_prepared:
        return "it waits for its batch"
    # A rerun takes the place of a verdict only when it has one of its own.
    every = sorted(
        RUNS.select(hub.db, "change = ?", change.id), key=lambda run: (run.status in ("PASSED", "FAILED"), run.number)
    )
    latest = {(run.check_name, run.request.kind): run for run in every}.values()
    runs = [run for run in latest if run.request.kind == "check" or run.check_name in change.required]
    if other := min(
        (run for run in runs if run.status != "PASSED"), key=lambda run: run.status != "FAILED", default=None
    ):
        said = "has failed" if other.status == "FAILED" else f"is {other.status.lower()}"
        return f'the check "{other.check_name}" {said}, in {other.id}'
    own = [run for run in runs if run.request.kind == "check"]
    if not any(hub.db.value("SELECT 1 FROM run_tasks WHERE run = ? LIMIT 1", run.number) for run in own):
        return "no post_merge check has a task"
    return next(filter(None, (lack_in(hub, run) for run in own)), None)


def lack_in(hub: Hub, run: RunRow) -> str | None:
    """None if each of its tasks has a protected pass that still stands."""
    query = """SELECT task, status, tier, revoked FROM run_tasks LEFT JOIN executions ON executions.id = execution
               WHERE run = ? AND (status != 'PASSED' OR coalesce(tier, '') != 'protected' OR revoked IS NOT NULL)
               ORDER BY task LIMIT 1"""
    for task, status, tier, revoked in hub.db.execute(query, (run.number,)):
        if status != "PASSED" or tier is None:
            return f'"{task}" has not passed in {run.id}'
        if revoked:
            return f'the result of "{task}" in {run.id} has been revoked: {revoked}'
        return f'the result of "{task}" in {run.id} is of the {tier} tier, and only protected ones count'
    return None


def versions(hub: Hub, repository: str, branch: str, after: int = 0) -> list[Change]:
    """Of a protected branch, those that have had their turn. The newest first."""
    condition = "repository = ? AND ref = ? AND kind = 'protected' AND is_prepared = 1 AND number > ?"
    return CHANGES.select(
        hub.db, f"{condition} ORDER BY number DESC LIMIT ?", repository, f"refs/heads/{branch}", after, _LOOKED_AT
    )


def judged(hub: Hub, repository: str, branch: str) -> Iterator[tuple[Change, list[RunRow]]]:
    """Those whose own checks have all given a verdict, with these. The newest first."""
    for change in versions(hub, repository, branch):
        runs = [run for run in latest_runs(hub, change) if run.request.kind == "check"]
        if all(run.status not in (*UNFINISHED, "CANCELED") for run in runs):
            yield change, runs
