"""Webhooks. Nothing in one is believed but where to look and who pushed, so doubles and replays do no harm."""

import time
from collections.abc import Mapping

from keyrun.auth.audit_log import note
from keyrun.ci.forges import app_secrets, kind_of
from keyrun.ci.hub import Hub
from keyrun.ci.reporting import context_of
from keyrun.ci.rows import CHANGES, REPOS, Repo
from keyrun.ci.runs import latest_runs, run_again
from keyrun.ci.sources import active_repo, wake_pull
from keyrun.forge import webhooks
from keyrun.forge.catalog import Webhooks
from keyrun.forge.protocol import Event
from keyrun.model.errors import UsageError


def from_repository(hub: Hub, name: str, body: bytes, headers: Mapping[str, str]) -> None:
    repo = active_repo(hub, name)
    its = kind.webhooks if repo and (kind := kind_of(repo)) else Webhooks()
    if repo is None or not its.is_signed(hub.vault.open(repo.hook_secret, "hook", name), body, headers):
        raise _unsigned()
    if event := its.parse(body, headers):
        _take(hub, repo, event)


def from_app(hub: Hub, body: bytes, headers: Mapping[str, str]) -> None:
    hosts = [url for url, secret in app_secrets(hub).items() if webhooks.is_signed(secret, body, headers)]
    if not hosts:
        raise _unsigned()
    if event := webhooks.parse(body, headers):
        condition = "is_active = 1 AND api_url = ? AND lower(slug) = ?"
        for repo in REPOS.select(hub.db, condition, hosts[0], event.repository.lower()):
            _take(hub, repo, event)


def _take(hub: Hub, repo: Repo, event: Event) -> None:
    with hub.db.transaction():
        if event.kind == "pull_request" and event.pull_request:
            wake_pull(hub, repo.name, event.pull_request)
        elif event.kind == "job":
            hub.wakes.wake("pool_run", f"{repo.name} {event.run}")
        elif event.kind == "rerun":
            _rerun(hub, repo, event)
        else:
            if event.kind == "push" and event.commit and event.ref:
                push = repo.name, event.commit, event.ref[:300], event.sender[:200], event.sender_is_bot, time.time()
                hub.db.execute("INSERT INTO pushes VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", push)
            hub.wakes.wake("branches", repo.name)


def _rerun(hub: Hub, repo: Repo, event: Event) -> None:
    """Only of what failed before a merge: after one, a run may deploy."""
    condition = (
        "repository = ? AND commit_id = ? AND is_current = 1 AND kind IN ('branch', 'pull_request', 'merge_queue')"
    )
    for change in CHANGES.select(hub.db, condition, repo.name, event.commit):
        for run in latest_runs(hub, change):
            is_meant = event.context in (None, context_of(repo, change, run.check_name), context_of(repo, change, None))
            if is_meant and run.status in ("FAILED", "CANCELED"):
                note(hub.db, f"{event.sender} on {repo.forge}", "run.rerun", run.id, repo.name)
                run_again(hub, change, run)


def _unsigned() -> UsageError:
    return UsageError("unauthorized", "the webhook's signature does not hold", "Check its secret.")
