"""`keyrun runs`, on a server."""

from collections.abc import Iterable
from typing import NamedTuple

from keyrun.admission.prices import usd
from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden
from keyrun.ci import jobs
from keyrun.ci.endings import end_run, start_run, wake_report
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo, visible
from keyrun.ci.rows import CHANGES, JOBS, RUNS, WANTS, Change, RunRow
from keyrun.ci.values import ActiveTask, ServerRun, ServerRunDetail, ServerRuns
from keyrun.ci.versions import latest, start_over
from keyrun.ci.workers import what_it_waits_for
from keyrun.db.protocol import marks
from keyrun.local.history import timestamp
from keyrun.model.errors import UsageError
from keyrun.model.results import UNFINISHED, Status, count
from keyrun.store.history import History

_TELLING: tuple[Status, ...] = ("FAILED", "HELD", "RUNNING", "QUEUED", "CANCELED", "PASSED")


class Which(NamedTuple):
    """With no run, the newest version of the pull request, or else of the default branch."""

    repo: str | None = None
    pull_request: int | None = None
    run: str | None = None


def list_runs(
    hub: Hub, caller: Caller, repo: str | None, pull_request: int | None, before: str | None, limit: int
) -> ServerRuns:
    names = [find_repo(hub, caller, repo).name] if repo or pull_request else [r.name for r in visible(hub, caller)]
    condition, values = f"repository IN ({marks(names)})", list[object](names)
    if pull_request:
        condition += " AND change IN (SELECT id FROM changes WHERE repository = ? AND ref = ?)"
        values += [names[0], pull_ref(pull_request)]
    if before:
        condition += " AND number < ?"
        values.append(find_run(hub, caller, before).number)
    return summaries(hub, RUNS.select(hub.db, f"{condition} ORDER BY number DESC LIMIT ?", *values, limit))


def summaries(hub: Hub, runs: Iterable[RunRow]) -> ServerRuns:
    return ServerRuns([_summary(run, CHANGES.get(hub.db, run.change)) for run in runs])


def show_run(hub: Hub, run: RunRow, *, with_hits: bool = True) -> ServerRunDetail:
    with hub.db.snapshot():
        run = RUNS.get(hub.db, run.id)
        tasks = list(History(hub.db, bool).tasks(run.record, with_hits=with_hits).values())
        active = _active(hub, run) if run.status in UNFINISHED else []
        ((seconds, cost),) = hub.db.execute("SELECT sum(vcpu_seconds), sum(cost) FROM leases WHERE run = ?", (run.id,))
    return ServerRunDetail(
        **vars(_summary(run, CHANGES.get(hub.db, run.change))), tasks=tasks, active=active,
        vcpu_seconds=float(seconds or 0), usd=usd(int(cost or 0)), notes=list(run.notes), answer=run.answer,
    )  # fmt: skip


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
    what = f"pull request {which.pull_request}" if which.pull_request else "the default branch"
    raise UsageError("no_runs", f"the newest version of {what} of {repo.name} has no run yet", "Ask again in a moment.")


def find_runs(hub: Hub, caller: Caller, which: Which) -> list[RunRow]:
    """One for each check, the most telling first."""
    if which.run:
        return [find_run(hub, caller, which.run)]
    change = find_change(hub, caller, which)
    if not (runs := latest_runs(hub, change)):
        raise UsageError("no_runs", f"no check runs on {change.ref}", "A protected branch runs the post_merge checks.")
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
            _require_say_over(hub, caller, run, "cancel")
            if run.status in UNFINISHED:
                end_run(hub, run, "CANCELED")
                note(hub.db, caller, "run.cancel", run.id, run.repository)
    return summaries(hub, (RUNS.get(hub.db, run.id) for run in runs))


def rerun(hub: Hub, caller: Caller, which: Which) -> ServerRuns:
    """Of a pull request's checks, those that did not pass."""
    with hub.db.transaction():
        runs, change = find_runs(hub, caller, which), find_change(hub, caller, which)
        _require_say_over(hub, caller, runs[0], "rerun")
        runs = [run for run in runs if run.status in ("FAILED", "CANCELED")] or runs
        if any(run.status in UNFINISHED for run in runs):
            raise UsageError("conflict", f"run {runs[0].id} has not ended", "Wait for it, or cancel it first.")
        if not (change.is_current or change.kind == "protected"):
            raise UsageError("conflict", f"{change.ref} has moved on, or is closed", "Rerun its newest version.")
        for run in runs:
            note(hub.db, caller, "run.rerun", run.id, run.repository)
        return summaries(hub, [new for run in runs if (new := run_again(hub, change, run))])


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


def _require_say_over(hub: Hub, caller: Caller, run: RunRow, verb: str) -> None:
    if CHANGES.get(hub.db, run.change).kind == "protected":
        caller.require("administer", f"{verb} a run of a protected branch")
    if caller.role == "agent" and run.lane != "agents":
        raise Forbidden(f"an agent may {verb} only the runs of agents")


def _summary(run: RunRow, change: Change) -> ServerRun:
    return ServerRun(
        run.id, run.status, run.counts or count([]), run.commit_id, run.tree, run.targets, timestamp(run.started_at),
        run.duration_s and round(run.duration_s, 3), run.repository, run.check_name, change.ref, change.pull_request,
        change.tested, change.author, change.tier, run.lane, bool(change.definitions_changed), run.held, run.error,
    )  # fmt: skip


def _active(hub: Hub, run: RunRow) -> list[ActiveTask]:
    own = "job IN (SELECT job FROM wants WHERE run = ?)"
    query = f"SELECT job, name FROM leases JOIN workers ON workers.id = worker WHERE ending IS NULL AND {own}"
    running, workers = dict(hub.db.execute(query, (run.id,))), jobs.online_workers(hub)
    by_id = {job.id: job for job in JOBS.select(hub.db, "id IN (SELECT job FROM wants WHERE run = ?)", run.id)}
    found = []
    for want in WANTS.select(hub.db, "run = ? ORDER BY rank, number", run.id):
        job, aside = by_id[want.job], "" if want.purpose == "task" else "to check a result, "
        if job.id in running:
            found.append(ActiveTask(want.task, "RUNNING", f"{aside}on {running[job.id]}", want.reasons))
        elif job.state == "queued" and run.held:
            found.append(ActiveTask(want.task, "HELD", run.held.message, want.reasons))
        elif job.state == "queued":
            is_paused = hub.config.limits[run.lane].cap == 0
            what = f"the {run.lane} lane, which is paused" if is_paused else what_it_waits_for(job, workers)
            found.append(ActiveTask(want.task, "QUEUED", f"{aside}waiting for {what}", want.reasons))
    return found
