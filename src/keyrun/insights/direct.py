"""The operations with no server: this machine's records, and its own login to GitHub."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from keyrun.db.protocol import Records
from keyrun.forge.actions import Actions, repositories_in_scope
from keyrun.forge.github_login import Login
from keyrun.forge.protocol import ForgeError
from keyrun.insights import records
from keyrun.insights import settings as cost_settings
from keyrun.insights.change import Change, fetch_change
from keyrun.insights.costs import costs
from keyrun.insights.fetching import Manners
from keyrun.insights.overview import overview
from keyrun.insights.placement import preview, variable
from keyrun.insights.placement.values import Placements, Preview, Wanted
from keyrun.insights.records import Watched
from keyrun.insights.rerun import rerun
from keyrun.insights.settings import CostSettings, ShownSettings
from keyrun.insights.sync import is_due, sync
from keyrun.insights.values import COST_DAYS, Asked, ChangeVerdict, Costs, Gap, Overview, Report, Rerun, Scope, Shown
from keyrun.insights.verdict import verdict_of
from keyrun.local.session import in_store
from keyrun.model.observer import Observer
from keyrun.model.times import DAY_S
from keyrun.remote.naming import remote_addresses

R = TypeVar("R", bound=Report)
T = TypeVar("T")

_LONGEST_WAIT_S = 90
_RESERVE = 0.1


class Direct:
    def __init__(self, folder: str, observer: Observer) -> None:
        self._folder = folder
        self._observer = observer
        self._login = Login()

    def overview(self, scope: Scope, show: Shown, limit: int | None) -> Overview:
        return self._report(scope, lambda db, repos, now: overview(db, repos, scope.days, now, show, limit))

    def costs(self, scope: Scope) -> Costs:
        def make(db: Records, repos: Sequence[Watched], now: float) -> Costs:
            found = costs(db, repos, [Watched(each, each) for each in records.sources(db)], scope.days, now)
            if scope.is_all or not found.included[0].used_minutes:
                return found
            message = (
                "the account's other repositories share its included minutes, and count only as far as they were read"
            )
            return replace(found, missing=[*found.missing, Gap("account_not_synced", f"{message}; --all reads them")])

        return self._report(scope, make)

    def verdict(self, repo: str | None, asked: Asked) -> ChangeVerdict:
        return self._about(repo, asked, lambda actions, change: verdict_of(change, actions.slug))

    def rerun(self, repo: str | None, asked: Asked, *, is_dry: bool) -> Rerun:
        return self._about(repo, asked, lambda a, change: rerun(a, change, a.slug, is_dry=is_dry, may_deploy=True))

    def placements(self, repo: str | None) -> Placements:
        return self._placing(repo, preview.show)

    def preview(self, repo: str | None, wanted: Wanted) -> Preview:
        wanted = variable.checked(wanted)

        def previewed(db: Records, actions: Actions, watched: Watched, manners: Manners) -> Preview:
            others = [Watched(each, each) for each in records.sources(db)]
            return preview.Previewer(db, actions, watched, manners).wanted(wanted, others)

        return self._placing(repo, previewed)

    def settings(self) -> ShownSettings:
        return in_store(self._observer, lambda store: cost_settings.show(store.db))

    def save_settings(self, settings: CostSettings) -> ShownSettings:
        return in_store(self._observer, lambda store: cost_settings.save(store.db, settings))

    def _about(self, repo: str | None, asked: Asked, operation: Callable[[Actions, Change], T]) -> T:
        slug, manners = self._slug(repo), Manners(self._observer, _LONGEST_WAIT_S)
        with closing(self._login.open()) as api:
            actions = Actions(api, self._login.api_url, slug)
            return operation(actions, in_store(self._observer, lambda s: fetch_change(s.db, actions, asked, manners)))

    def _placing(self, repo: str | None, operation: Callable[[Records, Actions, Watched, Manners], T]) -> T:
        slug, manners = self._slug(repo), Manners(self._observer, _LONGEST_WAIT_S)

        def synced(db: Records) -> T:
            if is_due(db, actions.source, since := time.time() - COST_DAYS * DAY_S):
                sync(db, actions, since, manners._replace(reserve=_RESERVE))
            return operation(db, actions, Watched(slug, actions.source), manners)

        with closing(self._login.open()) as api:
            actions = Actions(api, self._login.api_url, slug)
            return in_store(self._observer, lambda store: synced(store.db))

    def _report(self, scope: Scope, make: Callable[[Records, Sequence[Watched], float], R]) -> R:
        slug = self._login.slug(scope.repo, remote_addresses(self._folder)) if scope.is_all else self._slug(scope.repo)
        manners = Manners(self._observer, _LONGEST_WAIT_S, _RESERVE)

        def synced(db: Records) -> R:
            since, repos, gaps = time.time() - scope.days * DAY_S, [], []
            for each in (Actions(api, self._login.api_url, name) for name in names):
                try:
                    if scope.refresh or is_due(db, each.source, since):
                        sync(db, each, since, manners)
                    repos.append(Watched(each.slug, each.source))
                except ForgeError as error:
                    if len(names) == 1:
                        raise
                    gaps.append(Gap(error.code, f"it is left out: {error.message}. {error.hint}", each.slug))
            found = make(db, repos, time.time())
            return replace(found, missing=[*gaps, *found.missing])

        with closing(self._login.open()) as api:
            names = repositories_in_scope(api, slug, is_all=scope.is_all)
            return in_store(self._observer, lambda store: synced(store.db))

    def _slug(self, given: str | None) -> str:
        return self._login.required_slug(given, remote_addresses(self._folder))
