"""The runs of a pull request's newest commit, or one run, fetched afresh and judged."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from keyrun.db.protocol import Records
from keyrun.forge import actions as github
from keyrun.forge.actions import Actions
from keyrun.forge.actions_values import About, Job, Pull, Run
from keyrun.forge.http import Refused
from keyrun.insights.definitions import Definitions
from keyrun.insights.fetching import Fetcher, Manners
from keyrun.insights.judging import Judge, Judged
from keyrun.insights.records import Facts, Ledger
from keyrun.insights.sync import workflow_files
from keyrun.insights.values import Asked, Gap
from keyrun.local.history import timestamp
from keyrun.model.errors import UsageError

_OF_A_PULL = ("pull_request", "push", "dynamic")
_BASE_RUNS = 3
"""Of each workflow. The newest may have been canceled."""


class RunState(NamedTuple):
    run: Run
    latest: list[Judged]
    earlier: list[Judged]
    unfinished: list[Job]
    skipped: set[str]
    is_replaced: bool = False
    """It is here only for failures that its successor skipped."""


class Change(NamedTuple):
    facts: Facts
    pull: Pull | None
    commit: str
    runs: list[RunState]
    gaps: list[Gap]


def fetch_change(db: Records, actions: Actions, asked: Asked, manners: Manners) -> Change:
    """Whatever cannot be fetched is an error: a verdict from older records could be wrong."""
    ledger = Ledger(db, actions.source)
    fetcher = Fetcher(ledger, actions, manners)
    about = fetcher.patiently(actions.about)
    pull, runs = fetcher.patiently(lambda: _runs(actions, about, asked))
    _read(fetcher, runs, pull)
    fetcher.evidence(about.name, [run.id for run in runs])
    facts = (ledger.state()[0] or Facts(about))._replace(about=about)
    judged, gaps = _judged(ledger, facts, [], runs), []
    failed = {
        (s.run.workflow, j.job.name) for s in judged for j in s.latest + s.earlier if j.judgement.verdict == "code"
    }
    if failed:
        bases = _base_runs(fetcher, about, [run for run in runs if run.workflow in dict(failed)])
        _read(fetcher, bases)
        fetcher.evidence(about.name, [run.id for run in bases], lambda run, job: (run.workflow, job.name) in failed)
        # Only beside another failure can one be a mere report.
        if paths := {s.run.workflow for s in judged if sum(not j.job.has_passed for j in s.latest + s.earlier) > 1}:
            try:
                facts = facts._replace(
                    files=fetcher.patiently(lambda: workflow_files(actions, facts, paths.__contains__))
                )
            except Refused:
                message = "a job that only reports on others cannot be told from one that failed"
                gaps.append(Gap("workflows_not_read", f"{message}; that takes the permission {github.CONTENTS}"))
        judged = _judged(ledger, facts, bases, runs)
    if fetcher.faults:
        raise fetcher.faults[0]
    return Change(facts, pull, pull.head if pull else runs[0].commit_id, _current(judged), gaps)


def _runs(actions: Actions, about: About, asked: Asked) -> tuple[Pull | None, list[Run]]:
    if (asked.pull_request is None) == (asked.run is None):
        raise UsageError("usage", "name either a pull request or a run", "`keyrun runner status` lists both.")
    if asked.run is not None:
        if not (run := actions.run(asked.run)):
            hint = f"Give the number in the run's address. The credential needs the permission {github.ACTIONS}."
            raise UsageError("unknown_run", f"{about.name} has no run {asked.run}", hint)
        return None, [run]
    if not (pull := actions.pull(asked.pull_request or 0)):
        hint = f"Check its number, and that the credential has the permission {github.PULLS}."
        raise UsageError("unknown_pull_request", f"{about.name} has no pull request {asked.pull_request}", hint)
    listed = {run.id: run._replace(target=pull.target) for run in actions.runs_of(pull.head)}.values()
    own = [run for run in listed if (run.branch, run.fork) == (pull.branch, pull.fork)]
    # A commit can head several pull requests. Another's run counts, as it does on GitHub, if this one has none.
    lines = {(run.workflow, run.event) for run in own}
    own += [run for run in listed if (run.workflow, run.event) not in lines and run.event != "push"]
    return pull, [run for run in own if run.event.startswith(_OF_A_PULL)]


def _read(fetcher: Fetcher, runs: list[Run], pull: Pull | None = None) -> None:
    with fetcher.ledger.db.transaction():
        fetcher.ledger.keep_runs(runs)
        fetcher.ledger.note_pulls([pull] if pull else [])
    fetcher.jobs([run for run in runs if not fetcher.ledger.is_read(run)])


def _base_runs(fetcher: Fetcher, about: About, runs: list[Run]) -> list[Run]:
    base, before = runs[0].target or about.default_branch, max(run.created_at for run in runs)
    wanted = {"branch": base, "event": "push", "created": f"<={timestamp(before)}"}
    listed = fetcher.patiently(lambda: fetcher.actions.latest_runs(**wanted))
    listed.sort(key=lambda run: -run.created_at)
    own = {run.id for run in runs}
    workflows = {run.workflow for run in runs}
    return [run for w in workflows for run in [r for r in listed if r.workflow == w and r.id not in own][:_BASE_RUNS]]


def _judged(ledger: Ledger, facts: Facts, bases: list[Run], runs: list[Run]) -> list[RunState]:
    judge = Judge(facts.about.default_branch, filter(None, (run.target for run in runs)), Definitions(facts))
    states = []
    for run, jobs in ledger.with_jobs(sorted([*bases, *runs], key=lambda run: (run.created_at, run.id))):
        judged = judge.judge(run, jobs)
        if run in runs:
            states.append(_state(run, judged, [job for job, _ in jobs]))
    return states


def _state(run: Run, judged: list[Judged], jobs: list[Job]) -> RunState:
    attempts: defaultdict[str, int] = defaultdict(int)
    for job in jobs:
        attempts[job.name] = max(attempts[job.name], job.attempt)

    def is_latest(job: Job) -> bool:
        # A matrix can have other jobs in a later attempt.
        is_outdated = run.conclusion == "success" and job.attempt < run.attempt and not job.has_passed
        return job.attempt == attempts[job.name] and not is_outdated

    earlier = [each for each in judged if not is_latest(each.job) and not each.job.has_passed]
    unfinished = [job for job in jobs if job.conclusion is None]
    skipped = {job.name for job in jobs if job.conclusion == "skipped" and is_latest(job)}
    return RunState(run, [each for each in judged if is_latest(each.job)], earlier, unfinished, skipped)


def _current(states: list[RunState]) -> list[RunState]:
    """A label or a review starts a workflow again on the same commit. A job that this skips keeps its last verdict."""
    lines = defaultdict(list)
    for state in reversed(states):
        if state.run.conclusion != "skipped":
            lines[state.run.workflow, state.run.event].append(state)
    found = []
    for newest, *older in lines.values():
        found.append(newest)
        known = {each.job.name for each in newest.latest} | {job.name for job in newest.unfinished}
        for state in older:
            names = {each.job.name for each in state.latest if _is_among(each.job.name, newest.skipped)} - known
            if kept := [each for each in state.latest if each.job.name in names]:
                found.append(RunState(state.run, kept, [], [], set(), is_replaced=True))
            known |= names
    return found


def _is_among(name: str, skipped: Iterable[str]) -> bool:
    """A skipped job's matrix, the expressions in its name, and the workflow that it calls are not spelled out."""
    starts = (each.partition("${{")[0] if "${{" in each else (f"{each} (", f"{each} / ") for each in skipped)
    return name in skipped or any(map(name.startswith, starts))
