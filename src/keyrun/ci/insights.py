"""Insights on a server: a sync of each GitHub repository in turn, and the reports on what it has stored."""

import time
from dataclasses import replace

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci import placement_watch
from keyrun.ci.forges import actions_of
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import visible
from keyrun.ci.rows import REPOS, Repo
from keyrun.ci.sources import active_repo
from keyrun.forge.actions import Actions, source_of
from keyrun.forge.protocol import ForgeError
from keyrun.insights import settings as cost_settings
from keyrun.insights.change import fetch_change
from keyrun.insights.costs import costs
from keyrun.insights.fetching import Manners
from keyrun.insights.overview import overview
from keyrun.insights.records import Watched
from keyrun.insights.rerun import rerun
from keyrun.insights.settings import CostSettings, ShownSettings
from keyrun.insights.sync import sync
from keyrun.insights.values import COST_DAYS, Asked, ChangeVerdict, Costs, Gap, Overview, Rerun, Scope, Shown
from keyrun.insights.verdict import verdict_of
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.model.times import DAY_S

_RESERVE, FOR_AN_ANSWER = 0.25, Manners(reserve=0.1)
"""Checks are posted with the same credential."""
_TURN_S, _REFRESH_S = 120, 20


def sync_in_turn(hub: Hub, name: str) -> float | None:
    if not (repo := active_repo(hub, name)) or repo.forge != "github":
        return None
    stopped = _sync(hub, repo, COST_DAYS, time.monotonic() + _TURN_S)
    return (stopped and stopped.retry_after_s) or hub.config.sync_actions


def on_github(hub: Hub, caller: Caller) -> list[Repo]:
    return [repo for repo in visible(hub, caller) if repo.forge == "github"]


def overview_of(hub: Hub, caller: Caller, scope: Scope, show: Shown, limit: int | None) -> Overview:
    repos = _in_scope(hub, caller, scope)
    found = overview(hub.db, repos, scope.days, time.time(), show, limit)
    return replace(found, advice=[*placement_watch.advice(hub, {repo.name for repo in repos}), *found.advice])


def costs_of(hub: Hub, caller: Caller, scope: Scope) -> Costs:
    others = list(map(watched, on_github(hub, caller)))
    found = costs(hub.db, _in_scope(hub, caller, scope), others, scope.days, time.time())
    unseen = Gap("account_not_synced", "repositories that this token may not see take no share of included minutes")
    return found if caller.repositories is None else replace(found, missing=[*found.missing, unseen])


def verdict_on(hub: Hub, caller: Caller, name: str | None, asked: Asked) -> ChangeVerdict:
    repo = find_on_github(hub, caller, name)
    return verdict_of(fetch_change(hub.db, actions_for(hub, repo), asked, FOR_AN_ANSWER), repo.name)


def run_again(hub: Hub, caller: Caller, name: str | None, asked: Asked, *, is_dry: bool) -> Rerun:
    repo = find_on_github(hub, caller, name)
    actions = actions_for(hub, repo)
    change = fetch_change(hub.db, actions, asked, FOR_AN_ANSWER)
    done = rerun(actions, change, repo.name, is_dry=is_dry, may_deploy=caller.may("administer"))
    for each in done.runs:
        if each.outcome == "started":
            note(hub.db, caller, "actions.rerun", f"run {each.run} of {each.workflow}", repo.name)
    return done


def show_settings(hub: Hub, caller: Caller) -> ShownSettings:
    caller.require_every_repository("see the cost settings")
    return cost_settings.show(hub.db)


def save_settings(hub: Hub, caller: Caller, settings: CostSettings) -> ShownSettings:
    caller.require_every_repository("change the cost settings")
    with hub.db.transaction():
        note(hub.db, caller, "actions.settings", f"the {settings.plan} plan, in {settings.currency}")
        return cost_settings.save(hub.db, settings)


def refresh(hub: Hub, caller: Caller, scope: Scope) -> None:
    """For as long as a request can wait. The report says what is left, and the syncs in turn go on with it."""
    caller.require("run", "ask for a sync")
    deadline = time.monotonic() + _REFRESH_S
    for repo in _chosen(hub, caller, scope):
        if time.monotonic() < deadline:
            _sync(hub, repo, scope.days, deadline)


def _sync(hub: Hub, repo: Repo, days: int, deadline: float) -> ForgeError | None:
    manners = Manners(reserve=_RESERVE, should_pause=lambda: hub.stopping.is_set() or time.monotonic() > deadline)
    began = time.time()
    try:
        stopped = sync(hub.db, actions := actions_for(hub, repo), began - days * DAY_S, manners)
        placement_watch.settle_lost_runs(hub, actions)
    except ForgeError as error:
        stopped = error
    placement_watch.follow(hub, watched(repo), None if stopped else began)
    if repo.is_insights_only and stopped and stopped.code == "forge_refused":
        REPOS.update(hub.db, repo.name, error=stopped.message)
    elif repo.is_insights_only and not stopped:
        REPOS.update(hub.db, repo.name, error=None, synced_at=time.time())
    return stopped


def _in_scope(hub: Hub, caller: Caller, scope: Scope) -> list[Watched]:
    if scope.refresh:
        refresh(hub, caller, scope)
    return list(map(watched, _chosen(hub, caller, scope)))


def _chosen(hub: Hub, caller: Caller, scope: Scope) -> list[Repo]:
    if not scope.is_all:
        return [find_on_github(hub, caller, scope.repo)]
    account = scope.repo and watched(find_on_github(hub, caller, scope.repo)).account
    if not (every := [repo for repo in on_github(hub, caller) if account in (None, watched(repo).account)]):
        find_on_github(hub, caller, None)  # it says that there is none
    return list({watched(repo).source: repo for repo in every}.values())


def find_on_github(hub: Hub, caller: Caller, name: str | None) -> Repo:
    """By its name here, or else on GitHub. With none, the only one."""
    known = on_github(hub, caller)
    named = [r for r in known if r.name == name] or [r for r in known if (r.slug or "").lower() == (name or "").lower()]
    if named or (not name and len(known) == 1):
        return (named or known)[0]
    add_it = "Add it with `keyrun repo add NAME URL --insights-only --token-stdin`."
    hint = did_you_mean(name or "", [repo.name for repo in known], add_it)
    problem = f'there is no GitHub repository "{name}"' if name else "there is no GitHub repository"
    if known and not name:
        problem, hint = "name a repository", f"There are: {', '.join(repo.name for repo in known[:20])}."
    raise UsageError("unknown_repository", problem, hint)


def actions_for(hub: Hub, repo: Repo) -> Actions:
    actions = actions_of(hub, repo)
    assert actions, "it is on GitHub"
    return actions


def watched(repo: Repo) -> Watched:
    return Watched(repo.name, source_of(repo.api_url or "", repo.slug or ""))
