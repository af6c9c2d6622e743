"""`keyrun runs`, and finding the run and task that a command is about."""

import math
from dataclasses import dataclass

from keyrun.admission.prices import Rates
from keyrun.local.session import Session
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.model.ids import GitId
from keyrun.model.results import UNFINISHED, Execution, Status, TaskRun, count
from keyrun.model.task import unsharded
from keyrun.model.times import timestamp
from keyrun.store.history import RunRecord


@dataclass(frozen=True)
class RunSummary:
    run: str
    status: Status
    counts: dict[str, int]
    commit: GitId | None
    tree: GitId
    targets: list[str]
    started_at: str
    duration_s: float | None


@dataclass(frozen=True)
class Runs:
    runs: list[RunSummary]


@dataclass(frozen=True)
class RunDetail(RunSummary):
    tasks: list[TaskRun]
    vcpu_seconds: float
    """Processor time that its own executions used."""
    usd: float
    """That time at a server's default price."""


def list_runs(session: Session, limit: int, status: Status | None = None, before: str | None = None) -> Runs:
    last = find_run(session, before).number if before else math.inf
    runs = session.store.history.runs(session.checkout, -1 if status or before else limit)
    chosen = [run for run in runs if status in (None, run.status) and run.number < last]
    return Runs([summary_of(session, run) for run in chosen[:limit]])


def show_run(session: Session, run_id: str | None) -> RunDetail:
    run = find_run(session, run_id)
    tasks = list(session.store.history.tasks(run).values())
    executions = (execution_of(session, task) for task in tasks if task.source == "ran")
    used = round(sum((execution.cpu_s for execution in executions if execution), 0.0), 3)
    return RunDetail(
        **vars(summary_of(session, run)),
        tasks=tasks,
        vcpu_seconds=used,
        usd=Rates().of_processor_time(used),
    )


def find_task(session: Session, name: str, run_id: str | None) -> tuple[RunRecord, TaskRun]:
    """With no ID, the latest run that had the task."""
    history = session.store.history
    name = name.encode(errors="backslashreplace").decode()
    with_it = (history.latest_run_of(session.checkout, each) for each in (name, f"{name}#1") if not run_id)
    run = next(filter(None, with_it), None) or find_run(session, run_id)
    if (task := history.task(run, name)) is None:
        tasks = history.tasks(run)
        if shards := sorted(each for each in tasks if unsharded(each) == name):
            failed = (each for each in shards if tasks[each].status == "FAILED")
            hint = f'Name one, such as "{next(failed, shards[0])}".'
            raise UsageError("unknown_task", f'task "{name}" ran in shards', hint)
        if run.status in UNFINISHED:
            hint = "The run is still going. Ask again when the task has ended."
            raise UsageError("unknown_task", f'no task "{name}" has ended in run {run.id}', hint)
        hint = did_you_mean(name, tasks, f"Run it first, or see that run's tasks with `keyrun runs show {run.id}`.")
        raise UsageError("unknown_task", f'run {run.id} has no task "{name}"', hint)
    return run, task


def execution_of(session: Session, task: TaskRun) -> Execution | None:
    return session.store.results.execution(task.execution) if task.execution else None


def never_executed(run: RunRecord, task: TaskRun, what: str) -> UsageError:
    why = task.message or task.status.lower()
    message = f'task "{task.task}" has no {what} in run {run.id}: {why}'
    return UsageError(f"no_{what}", message, "Run it again, or name another run with --run.")


def find_run(session: Session, run_id: str | None) -> RunRecord:
    history = session.store.history
    if run_id is None:
        if runs := history.runs(session.checkout, 1):
            return runs[0]
        raise UsageError("no_runs", "this repository has no run yet", "Start one with `keyrun run`.")
    if run := history.run(run_id.encode(errors="backslashreplace").decode()):
        return run
    raise UsageError("unknown_run", f'there is no run "{run_id}"', "`keyrun runs list` shows the runs.")


def summary_of(session: Session, run: RunRecord) -> RunSummary:
    counts = run.counts or count(list(session.store.history.tasks(run).values()))
    duration_s = run.duration_s and round(run.duration_s, 3)
    return RunSummary(
        run.id, run.status, counts, run.commit, run.tree, run.targets, timestamp(run.started_at), duration_s
    )
