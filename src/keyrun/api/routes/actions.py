"""Insights for GitHub Actions."""

from typing import Annotated

from fastapi import Depends, Query
from pydantic import Field

from keyrun.api.routing import Body, Number, Routes, Text, TheCaller, TheHub
from keyrun.ci import insights
from keyrun.insights.settings import CostSettings, ShownSettings
from keyrun.insights.values import (
    COST_DAYS,
    MAX_DAYS,
    STATUS_DAYS,
    Asked,
    ChangeVerdict,
    Costs,
    Overview,
    Rerun,
    Scope,
    Shown,
)

routes = Routes("insights")

RunNumber = Annotated[int, Field(ge=1, lt=2**53)]
Days = Annotated[int, Field(ge=1, le=MAX_DAYS)]


async def _scope(
    repo: Annotated[Text | None, Query(description="Its name here, or OWNER/NAME.")] = None,
    is_all: Annotated[
        bool, Query(alias="all", description="All of that one's account, or with no `repo`, all.")
    ] = False,
    refresh: Annotated[bool, Query(description="Sync first, for up to 20 s. Not for viewers.")] = False,
) -> Scope:
    return Scope(repo, is_all, 0, refresh)


Within = Annotated[Scope, Depends(_scope)]


class WantedRerun(Body):
    repo: Text | None = None
    pull_request: Number | None = None
    run: RunNumber | None = None
    dry_run: bool = False


@routes("GET /actions/overview", "read")
def actions_overview(
    hub: TheHub,
    caller: TheCaller,
    scope: Within,
    days: Days = STATUS_DAYS,
    show: Shown = "all",
    limit: Annotated[int, Query(ge=0, le=10**7, description="Of the jobs that are listed.")] = 100,
) -> Overview:
    """Runners, waits, failures and advice."""
    return insights.overview_of(hub, caller, scope._replace(days=days), show, limit)


@routes("GET /actions/costs", "read")
def actions_costs(hub: TheHub, caller: TheCaller, scope: Within, days: Days = COST_DAYS) -> Costs:
    """By repository and place. All money is an estimate."""
    return insights.costs_of(hub, caller, scope._replace(days=days))


@routes("GET /actions/verdict", "read")
def actions_verdict(
    hub: TheHub,
    caller: TheCaller,
    repo: Text | None = None,
    pull_request: Number | None = None,
    run: RunNumber | None = None,
) -> ChangeVerdict:
    """On a pull request's newest commit, or on one run. It asks GitHub afresh."""
    return insights.verdict_on(hub, caller, repo, Asked(pull_request, run))


@routes("POST /actions/rerun", "run")
def actions_rerun(hub: TheHub, caller: TheCaller, wanted: WantedRerun) -> Rerun:
    """The jobs whose verdict is `machine` or `never_ran`."""
    return insights.run_again(hub, caller, wanted.repo, Asked(wanted.pull_request, wanted.run), is_dry=wanted.dry_run)


@routes("GET /actions/settings", "read")
def actions_settings(hub: TheHub, caller: TheCaller) -> ShownSettings:
    return insights.show_settings(hub, caller)


@routes("PUT /actions/settings", "administer")
def save_actions_settings(hub: TheHub, caller: TheCaller, settings: CostSettings) -> ShownSettings:
    return insights.save_settings(hub, caller, settings)
