"""`keyrun runs`, on a server."""

from collections.abc import Iterable
from typing import NamedTuple

from keyrun.admission.prices import usd
from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden
from keyrun.ci import jobs, preflights
from keyrun.ci.endings import end_run, start_run, wake_report
from keyrun.ci.hub import Hub
from keyrun.ci.queue import active_tasks
from keyrun.ci.repositories import find_repo, visible
from keyrun.ci.rows import CHANGES, RUNS, Change, Request, RunRow
from keyrun.ci.values import ServerRun, ServerRunDetail, ServerRuns
from keyrun.ci.verified import batches
from keyrun.ci.versions import latest, start_over
from keyrun.db.protocol import batches as in_batches
from keyrun.db.protocol import marks
from keyrun.model.errors import UsageError
from keyrun.model.results import UNFINISHED, Status, count
from keyrun.model.times import timestamp
from keyrun.store.history import History

_TELLING: tuple[Status, ...] = ("FAILED", "HELD", "RUNNING", "QUEUED", "CANCELED", "PASSED")


class Which(NamedTuple):
    """With no run, the newest version of the pull request, or else of the default branch."""

    repo: str | None = None
    pull_request: int | None = None
    run: str | None = None


class Filter(NamedTuple):
    repo: str | None = None
    pull_request: int | None = None
    branch: str | None = None
    author: str | None = None
    status: Status | None = None


def list_runs(hub: Hub, caller: Caller, wanted: Filter, before: str | None, limit: int) -> ServerRuns:
    repo, pull_request, branch, author, status = wanted
    names = [find_repo(hub, caller, repo).name] if repo or pull_request else [r.name for r in visible(hub, caller)]
    condition, values = f"repository IN ({marks(names)})", list[object](names)
    of_change = {
        "ref = ?": pull_request and pull_ref(pull_request),
        "branch = ?": branch,
        "lower(author) = lower(?)": author,
    }
    if given := {clause: value for clause, value in of_change.items() if value}:
        condition += f" AND change IN (SELECT id FROM changes WHERE {' AND '.join([condition, *given])})"
        values += [*names, *given.values()]
    if status:
        condition += " AND status = ?"
        values.append(status)
    if before:
        condition += " AND number < ?"
        values.append(find_run(hub, caller, before).number)
    return summaries(hub, RUNS.select(hub.db, f"{condition} ORDER BY number DESC LIMIT ?", *values, limit))


def summaries(hub: Hub, runs: Iterable[RunRow]) -> ServerRuns:
    listed = list(runs)
    changes = {
        change.id: change
        for ids in in_batches({run.change for run in listed})
        for change in CHANGES.select(hub.db, f"id IN ({marks(ids)})", *ids)
    }
    return ServerRuns([summary_of(run, changes[run.change]) for run in listed])


def show_run(hub: Hub, run: RunRow, *, with_hits: bool = True) -> ServerRunDetail:
    with hub.db.snapshot():
        run = RUNS.get(hub.db, run.id)
        tasks = list(History(hub.db, bool).tasks(run.record, with_hits=with_hits).values())
        active = active_tasks(hub, run) if run.status in UNFINISHED else []
        seconds, cost = metered(hub, run)
    return ServerRunDetail(
        **vars(summary_of(run, CHANGES.get(hub.db, run.change))), tasks=tasks, active=active,
        vcpu_seconds=seconds, usd=cost, notes=list(run.notes), answer=run.answer,
    )  # fmt: skip


def metered(hub: Hub, run: RunRow) -> tuple[float, float]:
    """In vCPU seconds and in dollars."""
    ((seconds, cost),) = hub.db.execute("SELECT sum(vcpu_seconds), sum(cost) FROM leases WHERE run = ?", (run.id,))
    return float(seconds or 0), usd(int(cost or 0))


def find_run(hub: Hub, caller: Caller, run_id: str) -> RunRow:
    if (run := RUNS.find(hub.db, run_id)) and caller.sees(run.repository):
        return run
    raise UsageError("unknown_run", f'there is no run "{run_id}"', "`keyrun runs list --repo NAME` shows the runs.")


def find_change(hub: Hub, caller: Caller, which: Which) -> Change:
    if which.run:
        return CHANGES.get(hub.db, find_run(hub, caller, which.run).change)
    repo = find_repo(hub, caller, which.repo)
    if which.pull_request and repo.forge == "git":
        hint = f"Name a run: `keyrun runs list --repo {repo.name}` shows them."
        raise UsageError("unknown_pull_request", f"{repo.name} is a plain git remote: it has no pull requests", hint)
    ref = pull_ref(which.pull_request) if which.pull_request else f"refs/heads/{repo.default_branch}"
    if (change := latest(hub, repo.name, ref)) and change.is_prepared:
        return change
    if change and (under_way := batches.before(hub, repo, change)):  # it waits for its batch
        return CHANGES.get(hub.db, under_way[-1])
    what = f"pull request {which.pull_request}" if which.pull_request else "the default branch"
    raise UsageError("no_runs", f"the newest version of {what} of {repo.name} has no run yet", "Ask again in a moment.")


def find_runs(hub: Hub, caller: Caller, which: Which) -> list[RunRow]:
    """One for each check, the most telling first."""
    if which.run:
        return [find_run(hub, caller, which.run)]
    change = find_change(hub, caller, which)
    if not (runs := latest_runs(hub, change)):
        hint = "Add a check(): a protected branch runs those with post_merge = True, and all else runs the others."
        raise UsageError("no_runs", f"no check runs on {change.ref}", hint)
    return sorted(runs, key=lambda run: (_TELLING.index(run.status), run.request.kind != "check"))


def latest_runs(hub: Hub, change: Change) -> list[RunRow]:
    runs = RUNS.select(hub.db, "change = ? ORDER BY number", change.id)
    return list({(run.check_name, run.request.kind): run for run in runs}.values())


def targets_of(hub: Hub, change: Change) -> list[str]:
    """Those of all its checks. None stands for every task."""
    own = [run.targets for run in latest_runs(hub, change) if run.request.kind == "check"]
    return [target for each in own for target in each] if all(own) else []


def pull_ref(number: int) -> str:
    return f"refs/pull/{number}/head"


def cancel(hub: Hub, caller: Caller, which: Which) -> ServerRuns:
    with hub.db.transaction():
        runs = find_runs(hub, caller, which)
        for run in runs:
            require_say_over(hub, caller, run, "cancel")
            if run.status in UNFINISHED:
                end_run(hub, run, "CANCELED")
                note(hub.db, caller, "run.cancel", run.id, run.repository)
    return summaries(hub, (RUNS.get(hub.db, run.id) for run in runs))


def rerun(hub: Hub, caller: Caller, which: Which) -> ServerRuns:
    """Of a pull request's checks, those that did not pass."""
    with hub.db.transaction():
        runs, change = find_runs(hub, caller, which), find_change(hub, caller, which)
        require_say_over(hub, caller, runs[0], "rerun")
        runs = [run for run in runs if run.status in ("FAILED", "CANCELED")] or runs
        if any(run.status in UNFINISHED for run in runs):
            raise UsageError("conflict", f"run {runs[0].id} has not ended", "Wait for it, or cancel it first.")
        if not can_run_again(change):
            if change.tier == "protected":
                raise UsageError("conflict", "the server started this run for itself", "See `keyrun deliver run`.")
            raise UsageError("conflict", f"{change.ref} has moved on, or is closed", "Rerun its newest version.")
        for run in runs:
            note(hub.db, caller, "run.rerun", run.id, run.repository)
        return summaries(hub, [new for run in runs if (new := run_again(hub, change, run))])


def can_run_again(change: Change) -> bool:
    """A search for a culprit and a delivery start their own runs."""
    return change.kind == "protected" or (change.is_current and change.tier != "protected")


def run_task_afresh(hub: Hub, caller: Caller, run: RunRow, task: str) -> RunRow:
    """As `keyrun run --remote --rerun TASK` would on that run's code. The forge is not told."""
    change = preflights.like(caller, find_repo(hub, caller, run.repository), CHANGES.get(hub.db, run.change))
    return preflights.start(hub, change, "remote", [task], Request(rerun=True))


def run_again(hub: Hub, change: Change, run: RunRow) -> RunRow | None:
    """In a transaction. A change that could not be merged or fetched starts over, and has no run at once."""
    if change.tested is None:
        start_over(hub, change)
        return None
    return start_run(hub, change, run.check_name, run.targets, run.request)


def approve(hub: Hub, caller: Caller, which: Which) -> ServerRuns:
    """It holds for this version alone."""
    with hub.db.transaction():
        change = find_change(hub, caller, which)
        if not (change.awaits_approval and change.is_current):
            why = "is waiting for no approval" if change.is_current else "has moved on since, or is closed"
            raise UsageError("conflict", f"{change.ref} {why}", "`keyrun runs list` shows which runs are held.")
        CHANGES.update(hub.db, change.id, approved_by=caller.label)
        note(hub.db, caller, "run.approve", f"{change.ref} at {change.commit_id}", change.repository)
        for run in RUNS.select(hub.db, "change = ? AND status = 'HELD'", change.id):
            RUNS.update(hub.db, run.id, status="QUEUED", held=None)
            jobs.wake_run(hub, run)
        wake_report(hub, change)
        return summaries(hub, latest_runs(hub, change))


def require_say_over(hub: Hub, caller: Caller, run: RunRow, verb: str) -> None:
    if CHANGES.get(hub.db, run.change).tier == "protected":
        caller.require("administer", f"{verb} a run of a protected branch")
    if caller.role == "agent" and run.lane != "agents":
        raise Forbidden(f"an agent may {verb} only the runs of agents")


def summary_of(run: RunRow, change: Change) -> ServerRun:
    return ServerRun(
        run.id, run.status, run.counts or count([]), run.commit_id, run.tree, run.targets, timestamp(run.started_at),
        run.duration_s and round(run.duration_s, 3), run.repository, run.check_name, change.ref, change.pull_request,
        change.tested, change.author, change.tier, run.lane, bool(change.definitions_changed), run.held, run.error,
        change.branch,
    )  # fmt: skip
