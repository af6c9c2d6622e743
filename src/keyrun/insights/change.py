"""The runs of a pull request's newest commit, or one run, fetched afresh and judged."""

import re
from typing import NamedTuple

from keyrun.db.protocol import Records
from keyrun.forge import actions as github
from keyrun.forge.actions import Actions
from keyrun.forge.actions_values import About, Pull, Run
from keyrun.forge.http import Refused
from keyrun.insights.definitions import Definitions
from keyrun.insights.fetching import Fetcher, Manners
from keyrun.insights.judging import Judge, stem
from keyrun.insights.records import Facts, Ledger
from keyrun.insights.standing import RunState, standing, state_of
from keyrun.insights.sync import workflow_files
from keyrun.insights.values import Asked, Gap
from keyrun.model.errors import UsageError
from keyrun.model.times import timestamp
from keyrun.workflows.workflow import FOLDER

_OF_A_PULL = ("pull_request", "push", "dynamic")
_BASE_RUNS = 3
"""Of each workflow. The newest may have been canceled."""


class Change(NamedTuple):
    facts: Facts
    pull: Pull | None
    commit: str
    runs: list[RunState]
    unstarted: list[str]
    """Workflows that the pull request should have started."""
    gaps: list[Gap]


def fetch_change(db: Records, actions: Actions, asked: Asked, manners: Manners) -> Change:
    """Whatever cannot be fetched is an error: a verdict from older records could be wrong."""
    ledger = Ledger(db, actions.source)
    fetcher = Fetcher(ledger, actions, manners)
    about = fetcher.patiently(actions.about)
    pull, runs = fetcher.patiently(lambda: _runs(actions, about, asked))
    _read(fetcher, runs, pull)
    fetcher.evidence(about.name, [run.id for run in runs])
    facts, gaps, bases = (ledger.state()[0] or Facts(about))._replace(about=about), [], []
    judged = [(s.run.workflow, each) for s in _judged(ledger, facts, [], runs) for each in s.latest + s.earlier]
    if failed := {(workflow, stem(each.job)) for workflow, each in judged if each.judgement.verdict == "code"}:
        bases = _base_runs(fetcher, about, [run for run in runs if run.workflow in dict(failed)])
        _read(fetcher, bases)
        fetcher.evidence(about.name, [run.id for run in bases], lambda run, job: (run.workflow, stem(job)) in failed)
    may_have_a_gate = failed and sum(not each.job.has_passed for _, each in judged) > 1
    is_repeated = len({(run.workflow, run.event) for run in runs}) < len(runs)
    is_silent = pull is not None and _is_silent(pull, runs)
    if may_have_a_gate or is_repeated or is_silent:
        facts = _with_workflows(fetcher, facts)
        message = f"no workflow file can be read to judge by; that takes the permission {github.CONTENTS}"
        gaps = [Gap("workflows_not_read", message)] * (facts.files is None)
    if fetcher.faults:
        raise fetcher.faults[0]
    unstarted = _unstarted(facts, pull, runs) if pull and is_silent else []
    states = _judged(ledger, facts, bases, runs)
    states = standing(states, Definitions(facts)) if pull else states
    return Change(facts, pull, pull.head if pull else runs[0].commit_id, states, unstarted, gaps)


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
    listed = {run.id: run for run in actions.runs_of(pull.head) if run.event.startswith(_OF_A_PULL)}.values()
    of_its_branch = (run for run in listed if (run.branch, run.fork) == (pull.branch, pull.fork))
    own = [run for run in of_its_branch if run.event == "push" or run.pull_request in (None, pull.number)]
    # A commit can head several pull requests. Another's run counts, as it does on GitHub, if this one has none.
    lines = {(run.workflow, run.event) for run in own}
    others = (run for run in listed if (run.workflow, run.event) not in lines)
    own += [
        run for run in others if run.event.startswith("pull_request") or run.branch == f"refs/pull/{pull.number}/head"
    ]
    own += _failed_in_the_queue(actions, pull, min(run.created_at for run in own)) if own and pull.is_open else []
    return pull, [run._replace(target=pull.target) for run in own]


def _failed_in_the_queue(actions: Actions, pull: Pull, pushed_at: float) -> list[Run]:
    """Of its last time there."""
    entry = re.compile(rf"gh-readonly-queue/.+/pr-{pull.number}-[0-9a-f]+")
    listed = actions.latest_runs(event="merge_group", created=f">={timestamp(pushed_at)}")
    own = sorted((run for run in listed if entry.fullmatch(run.branch)), key=lambda run: run.created_at)
    ended_badly = ("failure", "timed_out", "cancelled")  # a job that runs out of time cancels its run
    return [run for run in own if run.commit_id == own[-1].commit_id and run.conclusion in ended_badly]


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


def _with_workflows(fetcher: Fetcher, facts: Facts) -> Facts:
    try:
        found = facts._replace(files=fetcher.patiently(lambda: workflow_files(fetcher.actions, facts)))
    except Refused:
        return facts
    with fetcher.ledger.db.transaction():
        fetcher.ledger.keep_facts(found)
    return found


def _is_silent(pull: Pull, runs: list[Run]) -> bool:
    """A merge conflict, or [skip ci], stops every workflow of the event pull_request, and no other."""
    ran = {run.event for run in runs if run.conclusion != "skipped"}
    if any(run.event == "pull_request" for run in runs):
        return ran.isdisjoint({"pull_request", "push"})
    return pull.is_open or "push" not in ran


def _unstarted(facts: Facts, pull: Pull, runs: list[Run]) -> list[str]:
    """If they cannot be read, the folder stands for whichever there are."""
    if skipped := sorted({run.workflow for run in runs if run.event == "pull_request"}):
        return skipped
    if facts.files is not None:
        return Definitions(facts).always_started(pull.target, or_by_paths=pull.has_conflict)
    return [FOLDER] if runs and (pull.has_conflict or not any(run.event == "push" for run in runs)) else []


def _judged(ledger: Ledger, facts: Facts, bases: list[Run], runs: list[Run]) -> list[RunState]:
    judge = Judge(facts.about.default_branch, filter(None, (run.target for run in runs)), Definitions(facts))
    states = []
    for run, jobs in ledger.with_jobs(sorted([*bases, *runs], key=lambda run: (run.created_at, run.id))):
        judged = judge.judge(run, jobs)
        if run in runs:
            states.append(state_of(run, judged, [job for job, _ in jobs]))
    return states
