"""A server's console."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from keyrun.auth import people
from keyrun.auth.providers import read_secret
from keyrun.auth.roles import Caller, Forbidden
from keyrun.ci import questions, repositories, runs
from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES
from keyrun.ci.view import hit_rate_of, viewing
from keyrun.console import assets
from keyrun.console.app import Console, Section
from keyrun.console.pages import (
    access,
    actions,
    budgets,
    cache,
    fleet,
    lists,
    merges,
    placement,
    pools,
    repos,
    run,
    shadow,
    sign_in,
    task,
)
from keyrun.console.visit import Visit
from keyrun.local.history import RunSummary
from keyrun.local.hit_rate import HitRate
from keyrun.local.tests import Order, Tests
from keyrun.local.view import RunView
from keyrun.model.errors import UsageError

T = TypeVar("T")


class ServedConsole(Console):
    is_served = True
    sections = (
        Section("runs", "Runs"),
        Section("repos", "Repositories"),
        Section("verified", "Merges"),
        Section("tests", "Tests"),
        Section("hit-rate", "Hit rate"),
        Section("cache", "Cache"),
        Section("ci", "CI"),
        Section("ci/placement", "Placement"),
        Section("shadow", "Shadow"),
        Section("pools", "Pools"),
        Section("queue", "Queue"),
        Section("budgets", "Budgets"),
        Section("workers", "Workers"),
        Section("tokens", "Settings", "administer"),
    )

    def __init__(self, hub: Hub) -> None:
        modules = (
            run,
            task,
            lists,
            repos,
            merges,
            fleet,
            budgets,
            cache,
            actions,
            placement,
            shadow,
            pools,
            access,
            sign_in,
        )
        super().__init__(assets.router, *(module.pages.router for module in modules))
        self._hub = self._app.state.hub = hub
        self.public_url = hub.url
        for provider in hub.config.sign_in.values():
            read_secret(provider)  # a wrong path stops the start

    def person(self, scope: Scope) -> Caller | None:
        return people.recognize(self._hub.db, self._hub.config.sign_in, self.cookie(Request(scope)).value)

    def records(self, caller: Caller) -> "_Served":
        return _Served(self._hub, caller)

    def ask_to_sign_in(self, visit: Visit) -> Response:
        return sign_in.choices(visit, self._hub)


class _Served:
    def __init__(self, hub: Hub, caller: Caller) -> None:
        self._asking = hub, caller

    def about(self, run: str, operation: Callable[[RunView], T]) -> T:
        with viewing(*self._asking, run) as view:
            return operation(view)

    def repositories(self) -> list[str]:
        return [repo.name for repo in repositories.visible(*self._asking)]

    def runs(self, wanted: runs.Filter, before: str | None, limit: int) -> Sequence[RunSummary]:
        return runs.list_runs(*self._asking, wanted, before, limit).runs

    def tests(self, repo: str | None, *, flaky: bool, order: Order, limit: int) -> Tests:
        try:
            return questions.tests_of(*self._asking, runs.Which(repo), flaky=flaky, order=order, limit=limit)
        except UsageError as error:
            if error.code != "no_runs":
                raise
            return Tests([])

    def hit_rate(self, repo: str | None, days: int) -> HitRate:
        return hit_rate_of(*self._asking, repo, days)

    def may_steer(self, view: RunView) -> bool:
        (hub, caller), row = self._asking, runs.find_run(*self._asking, view.run.id)
        try:
            runs.require_say_over(hub, caller, row, "steer")
        except Forbidden:
            return False
        return caller.may("run") and (view.is_unfinished or runs.can_run_again(CHANGES.get(hub.db, row.change)))

    def cancel(self, run: str) -> None:
        runs.cancel(*self._asking, runs.Which(run=run))

    def rerun(self, run: str, task: str | None) -> str | None:
        if task:
            return runs.run_task_afresh(*self._asking, runs.find_run(*self._asking, run), task).id
        return next((new.run for new in runs.rerun(*self._asking, runs.Which(run=run)).runs), None)
