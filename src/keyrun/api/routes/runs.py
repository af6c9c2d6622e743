"""Starting, listing and steering runs."""

from typing import Annotated, Self

import anyio
from fastapi import Depends, Query, Request
from pydantic import Field, model_validator

from keyrun.api.routing import BYTES, About, Body, LongText, Number, ObjectId, Routes, Text, TheCaller, TheHub
from keyrun.auth.roles import Caller
from keyrun.ci import inquiries, preflights, questions, rows, runs
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo
from keyrun.ci.values import ServerRunDetail, ServerRuns, SharedHistory
from keyrun.local.plan import Plan
from keyrun.model.ids import GitId
from keyrun.model.results import Status

routes = Routes("runs")

Targets = Annotated[list[Text], Field(max_length=1000)]


class Chosen(Body):
    """A pull request, or else a commit of a branch."""

    repo: Text | None = None
    pull_request: Number | None = None
    rev: Text | None = None
    base: Text | None = None
    targets: Targets = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_one_choice(self) -> Self:
        if self.pull_request and (self.rev or self.base):
            raise ValueError("a pull request has its own commit and base, so give no `rev` or `base` with it")
        return self


class Wanted(Chosen):
    rerun: bool = False
    fail_fast: bool = False
    diagnose: bool = True


class Commits(Body):
    commits: list[ObjectId] = Field(max_length=5000)


class CulpritQuestion(Body):
    task: Text
    good: Text
    bad: Text
    test: LongText | None = None


@routes("GET /runs", "read")
def list_runs(
    hub: TheHub,
    caller: TheCaller,
    repo: Text | None = None,
    pull_request: Number | None = None,
    branch: Annotated[Text | None, Query(description="With the pull requests that come from it.")] = None,
    author: Text | None = None,
    status: Status | None = None,
    before: Annotated[Text | None, Query(description="The last run of the previous page.")] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 50,
) -> ServerRuns:
    """The newest first."""
    return runs.list_runs(hub, caller, runs.Filter(repo, pull_request, branch, author, status), before, limit)


@routes("GET /runs/{run}", "read")
def show_run(hub: TheHub, caller: TheCaller, run: Text, hits: bool = True) -> ServerRunDetail:
    return runs.show_run(hub, runs.find_run(hub, caller, run), with_hits=hits)


@routes("GET /status", "read")
def show_status(hub: TheHub, caller: TheCaller, which: About) -> ServerRunDetail:
    """The most telling run: a failed one, then a held one, then one that has not ended."""
    return runs.show_run(hub, runs.find_runs(hub, caller, which)[0])


@routes("POST /runs", "run")
def start_run(hub: TheHub, caller: TheCaller, wanted: Wanted) -> ServerRunDetail:
    """Runs code that has been pushed. The forge is not told."""
    repo, targets = find_repo(hub, caller, wanted.repo), wanted.targets
    if wanted.pull_request:
        pushed = runs.find_change(hub, caller, runs.Which(repo.name, wanted.pull_request))
        change, targets = preflights.like(caller, repo, pushed), targets or runs.targets_of(hub, pushed)
    else:
        change = preflights.of_branches(hub, caller, repo, wanted.rev, wanted.base)
    request = rows.Request("check", wanted.rerun, wanted.fail_fast, wanted.diagnose)
    return runs.show_run(hub, preflights.start(hub, change, "remote", targets, request))


@routes("POST /plan", "read")
def plan(hub: TheHub, caller: TheCaller, chosen: Chosen) -> Plan:
    if chosen.rev or chosen.base:
        change = preflights.of_branches(hub, caller, find_repo(hub, caller, chosen.repo), chosen.rev, chosen.base)
    else:
        change = runs.find_change(hub, caller, runs.Which(chosen.repo, chosen.pull_request))
    return questions.plan_of(hub, change, chosen.targets)


@routes("POST /preflights/history", "run")
def shared_history(hub: TheHub, caller: TheCaller, known: Commits, repo: Text | None = None) -> SharedHistory:
    """Which of these commits an upload need not repeat."""
    return preflights.shared_history(hub, find_repo(hub, caller, repo), list(map(GitId, known.commits)))


async def _uploaded(
    request: Request,
    hub: TheHub,
    caller: TheCaller,
    head: ObjectId,
    base: ObjectId | None = None,
    rev: ObjectId | None = None,
    repo: Text | None = None,
) -> rows.Change:
    def keep(hub: Hub, caller: Caller, pack: bytes) -> rows.Change:
        ids = (GitId(each) if each else None for each in (base, rev))
        return preflights.uploaded(hub, caller, find_repo(hub, caller, repo), pack, GitId(head), *ids)

    return await anyio.to_thread.run_sync(keep, hub, caller, await request.body())


Upload = Annotated[rows.Change, Depends(_uploaded)]


@routes("POST /preflights", "run", takes=BYTES)
def start_preflight(
    hub: TheHub,
    change: Upload,
    targets: Annotated[Targets, Query(default_factory=list)],
    rerun: bool = False,
    fail_fast: bool = False,
    diagnose: bool = True,
) -> ServerRunDetail:
    """The body is a git pack that holds the commits `head` and `base`."""
    return runs.show_run(
        hub, preflights.start(hub, change, "remote", targets, rows.Request("check", rerun, fail_fast, diagnose))
    )


@routes("POST /preflights/plan", "run", takes=BYTES)
def plan_preflight(hub: TheHub, change: Upload, targets: Annotated[Targets, Query(default_factory=list)]) -> Plan:
    return questions.plan_of(hub, change, targets)


@routes("POST /cancel", "run")
def cancel(hub: TheHub, caller: TheCaller, which: About) -> ServerRuns:
    return runs.cancel(hub, caller, which)


@routes("POST /rerun", "run")
def rerun(hub: TheHub, caller: TheCaller, which: About) -> ServerRuns:
    return runs.rerun(hub, caller, which)


@routes("POST /approve", "administer")
def approve(hub: TheHub, caller: TheCaller, which: About) -> ServerRuns:
    return runs.approve(hub, caller, which)


@routes("POST /culprit", "run")
def ask_culprit(hub: TheHub, caller: TheCaller, which: About, asked: CulpritQuestion) -> ServerRunDetail:
    """The run's `answer` has the culprit when it has ended."""
    return runs.show_run(hub, inquiries.ask_culprit(hub, caller, which, asked.task, asked.good, asked.bad, asked.test))


@routes("POST /audit", "administer")
def ask_audit(
    hub: TheHub, caller: TheCaller, which: About, sample: Annotated[int, Query(ge=0, le=10_000)] = 10
) -> ServerRunDetail:
    """The run's `answer` has the findings when it has ended."""
    of = runs.find_change(hub, caller, which) if which.pull_request or which.run else None
    repo = find_repo(hub, caller, of.repository if of else which.repo)
    return runs.show_run(hub, inquiries.ask_audit(hub, caller, repo, sample, of))
