"""Insights, from the server if it watches the repository, and otherwise from GitHub."""

import os
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from keyrun.client.actions_routes import ActionsRoutes
from keyrun.forge.clients import split_url
from keyrun.insights.direct import Direct
from keyrun.insights.placement.values import Placements, Preview, Wanted
from keyrun.insights.settings import CostSettings, ShownSettings
from keyrun.insights.values import Asked, ChangeVerdict, Costs, Overview, Rerun, Scope, Shown
from keyrun.model.errors import KeyrunError, UsageError
from keyrun.model.observer import Observer
from keyrun.model.plain import plain
from keyrun.remote.client import Client
from keyrun.remote.naming import remote_addresses

T = TypeVar("T")

_ALL_JOBS = 10**7


class Source(Protocol):
    def overview(self, scope: Scope, show: Shown, limit: int | None) -> Overview: ...

    def costs(self, scope: Scope) -> Costs: ...

    def verdict(self, repo: str | None, asked: Asked) -> ChangeVerdict: ...

    def rerun(self, repo: str | None, asked: Asked, *, is_dry: bool) -> Rerun: ...

    def placements(self, repo: str | None) -> Placements: ...

    def preview(self, repo: str | None, wanted: Wanted) -> Preview: ...

    def settings(self) -> ShownSettings: ...

    def save_settings(self, settings: CostSettings) -> ShownSettings: ...


class Served(ActionsRoutes):
    def overview(self, scope: Scope, show: Shown, limit: int | None) -> Overview:
        query = _query(scope) | {"show": show, "limit": _ALL_JOBS if limit is None else limit}
        return self._call(Overview, "GET", "overview", query=query)

    def costs(self, scope: Scope) -> Costs:
        return self._call(Costs, "GET", "costs", query=_query(scope))

    def verdict(self, repo: str | None, asked: Asked) -> ChangeVerdict:
        return self._call(ChangeVerdict, "GET", "verdict", query={"repo": repo, **asked._asdict()})

    def rerun(self, repo: str | None, asked: Asked, *, is_dry: bool) -> Rerun:
        return self._call(Rerun, "POST", "rerun", json={"repo": repo, "dry_run": is_dry, **asked._asdict()})

    def placements(self, repo: str | None) -> Placements:
        return self._call(Placements, "GET", "placement", query={"repo": repo})

    def preview(self, repo: str | None, wanted: Wanted) -> Preview:
        return self._call(Preview, "POST", "placement/preview", json={"repo": repo, **wanted._asdict()})

    def settings(self) -> ShownSettings:
        return self._call(ShownSettings, "GET", "settings")

    def save_settings(self, settings: CostSettings) -> ShownSettings:
        return self._call(ShownSettings, "PUT", "settings", json=plain(settings))


def ask(
    folder: str,
    observer: Observer,
    repo: str | None,
    question: Callable[[Source, str | None], T],
    *,
    is_direct: bool = False,
    is_all: bool = False,
) -> T:
    """`question` is given the repository's name as that source knows it."""
    unknown = None
    if os.environ.get("KEYRUN_SERVER") and not is_direct:
        name = repo if is_all else name_on_server(folder, repo)
        try:
            return question(Served(Client.from_environment), name)
        except UsageError as error:
            if error.code != "unknown_repository":
                raise
            unknown = error
    try:
        return question(Direct(folder, observer), repo)
    except UsageError as error:
        raise unknown if unknown and error.code in ("no_token", "unknown_repository") else error from None


def name_on_server(folder: str, given: str | None) -> str | None:
    return given or os.environ.get("KEYRUN_REPO") or _of_remote(folder)


def heard_runners(observer: Observer) -> set[str] | None:
    """Those that the server's heartbeats list. None if there is no server to ask."""
    if not os.environ.get("KEYRUN_SERVER"):
        return None
    try:
        machines = Served(Client.from_environment).overview(Scope(None, True, 1), "failed", 0).machines
    except KeyrunError as error:
        observer.warning(f"keyrun's runners are told by their names alone: {error.message}")
        return None
    return {runner.name for machine in machines for runner in machine.runners}


def _of_remote(folder: str) -> str | None:
    return next((parts[1] for parts in map(split_url, remote_addresses(folder)) if parts), None)


def _query(scope: Scope) -> dict[str, Any]:
    return {"repo": scope.repo, "all": scope.is_all, "days": scope.days, "refresh": scope.refresh}
