"""Runs, tests and the hit rate."""

from typing import Literal

from starlette.responses import Response

from keyrun.api.routing import Days, Number
from keyrun.ci.runs import Filter
from keyrun.console.visit import Name, Pages, TheVisit
from keyrun.model.results import RUN_STATUSES, Status

pages = Pages()

_RUNS, _TESTS = 50, 100


@pages("GET /runs", "read")
def run_list(
    visit: TheVisit,
    repo: Name | None = None,
    pull_request: Number | None = None,
    branch: Name = "",
    author: Name = "",
    status: Status | None = None,
    before: Name | None = None,
) -> Response:
    wanted = Filter(repo, pull_request, branch.strip() or None, author.strip() or None, status)
    found: list[object] = []
    with visit.keeping_the_form():
        found += visit.records.runs(wanted, before, _RUNS + 1)
    return visit.page(
        "runs", runs=found[:_RUNS], has_more=len(found) > _RUNS, wanted=wanted, before=before, statuses=RUN_STATUSES,
        repositories=visit.records.repositories(),
    )  # fmt: skip


@pages("GET /tests", "read")
def test_list(visit: TheVisit, repo: Name | None = None, show: Literal["flaky", "slow"] = "flaky") -> Response:
    known = visit.records.repositories()
    if visit.console.is_served and not known:
        return visit.go_to("repos")
    repo, is_flaky = repo or next(iter(known), None), show == "flaky"
    found = visit.records.tests(repo, flaky=is_flaky, order="score" if is_flaky else "duration", limit=_TESTS)
    return visit.page("tests", tests=found.tests, show=show, repo=repo, repositories=known, limit=_TESTS)


@pages("GET /hit-rate", "read")
def hit_rate(visit: TheVisit, repo: Name | None = None, days: Days = 30) -> Response:
    known = visit.records.repositories()
    if visit.console.is_served and not known:
        return visit.go_to("repos")
    repo = repo or next(iter(known), None)
    return visit.page("hit_rate", rate=visit.records.hit_rate(repo, days), days=days, repo=repo, repositories=known)
