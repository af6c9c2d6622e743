"""GitHub Actions: the CI page, a pull request's verdict, and the cost settings."""

from typing import Any

from starlette.responses import Response

from keyrun.api.routes.actions import Days, RunNumber
from keyrun.api.routing import Number, TheHub
from keyrun.ci import insights
from keyrun.console.visit import Name, Pages, TheVisit
from keyrun.insights import settings as cost_settings
from keyrun.insights.prices import INCLUDED_MINUTES
from keyrun.insights.values import COST_DAYS, STATUS_DAYS, Asked, Rerun, Scope
from keyrun.model.plain import plain

pages = Pages()

_FAILURES = 25
_POWER = ("idle_watts", "loaded_watts", "wear_per_hour")
_LISTS = ("account_plans", "prices", "labels")


@pages("GET /ci", "read")
def overview(visit: TheVisit, hub: TheHub, repo: Name | None = None, days: Days | None = None) -> Response:
    if not (known := [each.name for each in insights.on_github(hub, visit.caller)]):
        return visit.page("ci_empty")
    scope = Scope(repo, repo is None, days or STATUS_DAYS)
    return visit.page(
        "ci", repositories=known, repo=repo or (known[0] if len(known) == 1 else None), days=days,
        overview=insights.overview_of(hub, visit.caller, scope, "failed", _FAILURES),
        costs=insights.costs_of(hub, visit.caller, scope._replace(days=days or COST_DAYS)),
    )  # fmt: skip


@pages("POST /ci/sync", "run", "ask for a sync")
def sync_now(visit: TheVisit, hub: TheHub, repo: Name | None = None, days: Days | None = None) -> Response:
    insights.refresh(hub, visit.caller, Scope(repo, repo is None, max(days or 0, COST_DAYS)))
    return visit.go_to("ci", repo=repo, days=days)


@pages("GET /ci/verdict", "read")
def verdict(
    visit: TheVisit,
    hub: TheHub,
    repo: Name | None = None,
    pull_request: Number | None = None,
    run: RunNumber | None = None,
) -> Response:
    return _verdict(visit, hub, repo, Asked(pull_request, run), None)


@pages("POST /ci/rerun", "run", "run jobs again")
def rerun(
    visit: TheVisit,
    hub: TheHub,
    repo: Name | None = None,
    pull_request: Number | None = None,
    run: RunNumber | None = None,
) -> Response:
    asked = Asked(pull_request, run)
    return _verdict(visit, hub, repo, asked, insights.run_again(hub, visit.caller, repo, asked, is_dry=False))


@pages("GET /ci/settings", "administer")
def settings(visit: TheVisit, hub: TheHub, machine: Name | None = None) -> Response:
    shown = insights.show_settings(hub, visit.caller)
    edited = next((each for each in shown.settings.machines if each.name == machine), None)
    return visit.page("ci_settings", shown=shown, plans=INCLUDED_MINUTES, edited=edited)


@pages("POST /ci/set-costs", "administer", "change the cost settings")
def set_costs(visit: TheVisit, hub: TheHub) -> Response:
    with visit.keeping_the_form(), hub.db.transaction():
        new = plain(cost_settings.show(hub.db).settings)
        new |= {name: visit.form[name].strip() for name in new.keys() & visit.form.keys() - {"machines"}}
        new |= {
            name: cost_settings.pairs(_lines(visit.form[name]), name.replace("_", " "))
            for name in _LISTS
            if name in visit.form
        }
        insights.save_settings(hub, visit.caller, cost_settings.checked(new | {"usd_rate": new["usd_rate"] or None}))
        return visit.go_to("ci/settings", saved=1)
    return settings(visit, hub)


@pages("POST /ci/set-machine", "administer", "change the cost settings")
def set_machine(visit: TheVisit, hub: TheHub) -> Response:
    form = visit.form
    changes: dict[str, Any] = {name: form.get(name, "").strip() or None for name in _POWER}
    changes |= {"runners": _lines(form.get("runners", "")), "is_always_on": form.get("power") != "on-demand"}
    return _with_machine(visit, hub, form.get("name", "").strip(), changes)


@pages("POST /ci/remove-machine", "administer", "change the cost settings")
def remove_machine(visit: TheVisit, hub: TheHub, name: Name) -> Response:
    return _with_machine(visit, hub, name, None)


def _with_machine(visit: TheVisit, hub: TheHub, name: str, changes: dict[str, Any] | None) -> Response:
    with visit.keeping_the_form(), hub.db.transaction():
        new = cost_settings.with_machine(cost_settings.show(hub.db).settings, name, changes)
        insights.save_settings(hub, visit.caller, new)
        return visit.go_to("ci/settings", saved=1)
    return settings(visit, hub)


def _verdict(visit: TheVisit, hub: TheHub, repo: str | None, asked: Asked, done: Rerun | None) -> Response:
    return visit.page("ci_verdict", found=insights.verdict_on(hub, visit.caller, repo, asked), asked=asked, done=done)


def _lines(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.splitlines())))
