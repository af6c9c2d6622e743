"""Culprit searches and audits: runs that end in an answer."""

import random
from contextlib import closing, suppress
from typing import Any

from keyrun.auth.audit_log import note
from keyrun.auth.roles import OPERATOR, Caller
from keyrun.ci import holdings, preflights
from keyrun.ci.advancing import ended_by_errors
from keyrun.ci.backlog import Waiting
from keyrun.ci.endings import end_run
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.provenance import made_by
from keyrun.ci.repositories import find_repo
from keyrun.ci.revoking import redo_what_used
from keyrun.ci.rows import CHANGES, JOBS, REPOS, RUNS, Change, Repo, Request, RunRow
from keyrun.ci.runs import Which, find_change
from keyrun.ci.session import ServedSession, open_session
from keyrun.ci.sources import tested_repo
from keyrun.local.audit import Audit, Finding, Problem, Skipped, recheck
from keyrun.local.culprit import culprit
from keyrun.model.errors import KeyrunError
from keyrun.model.ids import GitId
from keyrun.model.plain import plain
from keyrun.model.results import UNFINISHED, Execution
from keyrun.model.times import DAY_S
from keyrun.store.blobs import BadBlob
from keyrun.store.results import Results

_RUNS_SAMPLED, _RESULTS_CHECKED, _FILES_LISTED = 200, 1000, 100


def ask_culprit(hub: Hub, caller: Caller, which: Which, task: str, good: str, bad: str, test: str | None) -> RunRow:
    repo = find_repo(hub, caller, which.repo)
    mirror, head = preflights.fetched_mirror(hub, repo)
    change = preflights.asked_for(caller, repo, head)
    if which.pull_request:
        change = preflights.like(caller, repo, find_change(hub, caller, which))
        mirror.ensure(change)

    def commit(rev: str) -> GitId:
        found = mirror.repository.find_commit(rev)
        is_its_own = which.pull_request and found and mirror.merge_base(found, change.tested or head) == found
        return found if found and is_its_own else preflights.on_a_branch(mirror, rev)

    arguments = {"task": task, "good": commit(good), "bad": commit(bad), "test": test}
    return preflights.start(
        hub, change._replace(kind="inquiry"), "culprit", [task], Request("culprit", arguments=arguments)
    )


def ask_audit(hub: Hub, caller: Caller, repo: Repo, sample: int, of: Change | None = None) -> RunRow:
    """With `of`, only the results that this change has used."""
    change = preflights.asked_for(caller, repo, preflights.fetched_mirror(hub, repo)[1])._replace(kind="inquiry")
    return preflights.start(
        hub, change, "audit", [], Request("audit", arguments={"sample": sample, "of": of and of.id})
    )


def daily_audit(hub: Hub, name: str) -> float | None:
    if not (repo := tested_repo(hub, name)):
        return None
    if hub.config.audit_sample and repo.default_branch:
        ask_audit(hub, OPERATOR, repo, hub.config.audit_sample)
    return DAY_S


def answer(hub: Hub, run_id: str) -> float | None:
    run = RUNS.get(hub.db, run_id)
    change, repo, asked = (
        CHANGES.get(hub.db, run.change),
        REPOS.get(hub.db, run.repository),
        run.request.arguments or {},
    )
    if run.status not in UNFINISHED:
        return None
    with ended_by_errors(hub, run, run.request.kind), open_session(hub, repo, change, run) as session:
        try:
            found: Any = (
                _culprit(hub, repo, change, session, **asked)
                if run.request.kind == "culprit"
                else _audit(hub, session, run, **asked)
            )
        except Waiting:  # the server is stopping
            return 1
        with hub.db.transaction():
            end_run(hub, run, "FAILED" if getattr(found, "exit_status", 0) else "PASSED", answer=plain(found))
    return None


def _culprit(
    hub: Hub, repo: Repo, change: Change, session: ServedSession, task: str, good: str, bad: str, test: str | None
) -> object:
    mirror = Mirror(hub, repo)
    mirror.fetch_branches()
    mirror.ensure(change)
    return culprit(session, task, good, bad, test=test, jobs=None)


def _audit(hub: Hub, session: ServedSession, run: RunRow, sample: int, of: str | None) -> Audit:
    revoked: list[Finding] = []
    skipped: list[Skipped] = []

    def revoke(task: str, execution: Execution, problem: Problem, detail: str, files: list[str]) -> None:
        with hub.db.transaction():
            session.store.results.revoke(execution.key, execution.id, detail)
            redo_what_used(hub, "executions.id = ?", execution.id)
            note(hub.db, "audit", "result.revoke", f"{task} ({execution.id}): {detail}", run.repository)
        revoked.append(Finding(task, execution.key, problem, detail, files[:_FILES_LISTED]))

    used, sound = _in_use(hub, run.repository, of), []
    for execution_id, task, kind, change in used:
        origin, execution = made_by(hub, execution_id)[0], session.store.results.execution(execution_id)
        job = JOBS.first(hub.db, "execution = ?", execution_id)
        assert execution and job
        is_signed = False
        with suppress(BadBlob):
            is_signed = Results(hub.db, hub.blobs, origin).is_signed(execution)
        if not is_signed:
            revoke(task, execution, "bad_signature", "its record is not the one that its worker signed", [])
        elif execution.outputs and holdings.withdraw_if_lost(hub, run.repository, execution.outputs):
            revoked.append(Finding(task, execution.key, "damaged", "its stored files were damaged or missing", []))
        else:
            session.orders.sources[execution.id] = origin, job._replace(change=change)
            sound.append((task, kind, execution))
    damaged, rerun = len(revoked), 0
    with closing(session.open_trials()) as trials:
        for task, kind, execution in sound:
            if sample in (rerun, len(skipped)):
                break
            try:
                wrong = recheck(session, trials, task, kind, execution)
            except KeyrunError as error:
                skipped.append(Skipped(task, error.message))
                continue
            rerun += 1
            with hub.db.transaction():
                counts = "hits_rerun = hits_rerun + 1, wrong_hits = wrong_hits + ?"
                hub.db.execute(f"UPDATE repositories SET {counts} WHERE name = ?", (bool(wrong), run.repository))
                if wrong:
                    revoke(task, execution, *wrong)
    return Audit(len(used), rerun, len(revoked) - damaged, damaged, revoked, skipped)


def _in_use(hub: Hub, repository: str, change: str | None) -> list[Any]:
    """Results that recent runs stood on, in a random order, but hits first. Each has a change that holds its inputs."""
    recent = f"""SELECT number FROM runs WHERE repository = ?1 AND ?2 IN ('', change)
                 ORDER BY number DESC LIMIT {_RUNS_SAMPLED}"""
    query = f"""SELECT results.execution, min(task), min(kind), max(change),
                       max(CASE source WHEN 'hit' THEN 1 ELSE 0 END)
                FROM runs JOIN run_tasks ON run = number JOIN results ON results.execution = run_tasks.execution
                WHERE number IN ({recent}) AND scope = '' GROUP BY results.execution"""
    rows = hub.db.execute(query, (repository, change or ""))
    random.shuffle(rows)
    return [row[:4] for row in sorted(rows, key=lambda row: -row[4])[:_RESULTS_CHECKED]]
