"""The engine's questions about a run, asked of a server."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from keyrun.auth.roles import Caller
from keyrun.ci import holdings
from keyrun.ci.endings import run_error
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.notices import clusters
from keyrun.ci.rows import CHANGES, JOBS, REPOS, Change, RunRow
from keyrun.ci.runs import Which, find_change, find_runs, latest_runs, targets_of
from keyrun.ci.session import ServedSession, open_session, origin_of
from keyrun.ci.supplies import Supplies
from keyrun.ci.values import OutputTree, RunError, ServerFailures
from keyrun.local import explain, failures, tests
from keyrun.local.history import execution_of, find_task, never_executed
from keyrun.local.plan import Plan, plan
from keyrun.model.errors import UsageError
from keyrun.model.results import UNFINISHED, TaskRun
from keyrun.plan.manifest import Manifest
from keyrun.remote.messages import Sandboxed

F = TypeVar("F", bound=failures.Failure)


@contextmanager
def about(hub: Hub, run: RunRow) -> Iterator[ServedSession]:
    with open_session(hub, REPOS.get(hub.db, run.repository), CHANGES.get(hub.db, run.change), run) as session:
        yield session


def run_with(hub: Hub, caller: Caller, which: Which, task: str) -> RunRow:
    runs = find_runs(hub, caller, which)
    ended = "SELECT 1 FROM run_tasks WHERE run = ? AND task IN (?, ?)"
    wanted = "SELECT 1 FROM wants WHERE run = ? AND task = ?"
    having = (r for r in runs if hub.db.value(ended, r.number, task, f"{task}#1") or hub.db.value(wanted, r.id, task))
    return next(having, runs[0])


def explanation(hub: Hub, caller: Caller, which: Which, task: str) -> explain.Explanation:
    run = run_with(hub, caller, which, task)
    with about(hub, run) as session:
        return explain.explain(session, task, run.id)


def failures_of(hub: Hub, runs: Sequence[RunRow], pull_request: int | None = None) -> failures.Failures:
    found: dict[str, failures.Failure] = {}
    for run in runs:
        with about(hub, run) as session:
            lists = failures.failures(session, run.id)
        for each in (*lists.failures, *lists.pre_existing, *lists.flaky):
            found.setdefault(each.task, pointed(each, run, pull_request))
    listed = sorted(found.values(), key=lambda each: (each.verdict == "machine", each.task))
    groups = (("code", "machine"), ("pre_existing",), ("flaky",))
    return failures.Failures(*([each for each in listed if each.verdict in group] for group in groups))


def all_failures(hub: Hub, caller: Caller, which: Which) -> ServerFailures:
    return served_failures(hub, find_runs(hub, caller, which), None if which.run else which.pull_request)


def served_failures(hub: Hub, runs: Sequence[RunRow], pull_request: int | None) -> ServerFailures:
    """No failures must not read as a pass."""
    found = failures_of(hub, runs, pull_request)
    others = [run.check_name for run in runs if run.request.kind == "external" and run.status == "FAILED"]
    error = next(filter(None, (run.error or _refused_task(hub, run) for run in runs)), None)
    status = next((run.status for run in runs if run.status in UNFINISHED), runs[0].status)
    met = clusters.met_by(hub, CHANGES.get(hub.db, runs[0].change), found)
    return ServerFailures(**vars(found), status=status, error=error, failed_elsewhere=others, clusters=met)


def _refused_task(hub: Hub, run: RunRow) -> RunError | None:
    """Those that were skipped for a dependency have no key."""
    query = "SELECT task, message FROM run_tasks WHERE run = ? AND verdict = 'never_ran' AND key IS NOT NULL"
    for task, why in hub.db.execute(f"{query} ORDER BY task LIMIT 1", (run.number,)):
        return run_error(UsageError("never_ran", f'"{task}" was skipped: {why}', "See `keyrun runs show`."))
    return None


def failed_log(hub: Hub, caller: Caller, which: Which, task: str) -> failures.FailedLog:
    run = run_with(hub, caller, which, task)
    with about(hub, run) as session:
        return pointed(failures.failed_log(session, task, run.id), run, None if which.run else which.pull_request)


def output_tree(hub: Hub, caller: Caller, which: Which, name: str) -> OutputTree:
    run = run_with(hub, caller, which, name)
    with about(hub, run) as session:
        record, task = find_task(session, name, run.id)
    if task.outputs is None:
        raise never_executed(record, task, "outputs")
    check_may_read_outputs(hub, caller, run, task)
    return OutputTree(run.id, name, task.outputs)


def check_may_read_outputs(hub: Hub, caller: Caller, run: RunRow, task: TaskRun) -> None:
    if hub.db.value("SELECT scope FROM executions WHERE id = ?", task.execution) == run.id:
        caller.require("administer", "read outputs that may hold a secret")


def blobs_of(hub: Hub, caller: Caller, run: RunRow, digests: Sequence[str]) -> Iterator[bytes]:
    change = CHANGES.get(hub.db, run.change)
    reader = origin_of(change, run) if caller.role in ("admin", "owner") else change.origin
    return holdings.send(hub, holdings.readable(hub, reader, digests))


def sandbox(hub: Hub, caller: Caller, which: Which, name: str) -> tuple[Sandboxed, Supplies]:
    run = run_with(hub, caller, which, name)
    with about(hub, run) as session:
        record, task = find_task(session, name, run.id)
        execution = execution_of(session, task)
    if execution is None or not (job := JOBS.first(hub.db, "execution = ?", execution.id)):
        raise never_executed(record, task, "sandbox")
    if job.scope == run.id:
        caller.require("administer", "enter a sandbox that may hold a secret")
    text = hub.blobs.read(execution.key)
    supplies = Supplies(hub, job._replace(change=run.change), Manifest.decode(text))
    return Sandboxed(run.id, name, text.decode(), job.spec, execution.isolation), supplies


def plan_of(hub: Hub, change: Change, targets: Sequence[str]) -> Plan:
    """With no targets, a pushed change is planned as its checks."""
    repo, runs = REPOS.get(hub.db, change.repository), latest_runs(hub, change)
    if change.tested is None:
        error = next((run.error for run in runs if run.error), None)
        raise UsageError(*error[:3]) if error else UsageError("no_runs", "it has not been fetched", "Ask again.")
    Mirror(hub, repo).ensure(change)
    with open_session(hub, repo, change) as session:
        planned = plan(session, targets or targets_of(hub, change), rev=change.tested, base=change.base)
    return replace(planned, commit=change.commit_id)


def tests_of(
    hub: Hub, caller: Caller, which: Which, *, flaky: bool, order: tests.Order, limit: int | None
) -> tests.Tests:
    change = find_change(hub, caller, which)
    repo = REPOS.get(hub.db, change.repository)
    Mirror(hub, repo).ensure(change)
    with open_session(hub, repo, change) as session:
        return tests.list_tests(
            session, flaky=flaky, order=order, limit=limit, rev=change.tested or str(change.commit_id)
        )


def pointed(failure: F, run: RunRow, pull_request: int | None) -> F:
    place = f"--repo {run.repository} --pull-request {pull_request}" if pull_request else f"--run {run.id}"
    words = shlex.split(failure.repro.command)
    name = failure.repro.command.removeprefix(f"keyrun {words[1]} ").removesuffix(f" --run {run.id}")
    command = (
        f"keyrun repro {name} {place}" if words[1] == "repro" else f"keyrun runs rerun {place.removeprefix('--run ')}"
    )
    return replace(failure, repro=failures.Repro(command))
