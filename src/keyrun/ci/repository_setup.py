"""Adding, changing and removing a repository."""

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit, urlunsplit

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci import placement_rows, policy
from keyrun.ci.endings import end_run, wake_verify
from keyrun.ci.forges import actions_of, app_for, forge_of, sealed_login
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Heads, Mirror
from keyrun.ci.repositories import find_repo, info, own_url_for
from keyrun.ci.rows import CHANGES, IS_UNFINISHED, REPOS, RUNS, Repo
from keyrun.ci.sources import note_branches
from keyrun.ci.values import (
    AddedRepository,
    Automation,
    Policy,
    RepositoryInfo,
    SourceKind,
)
from keyrun.ci.versions import close_ref
from keyrun.forge.clients import locate
from keyrun.model.errors import MachineError, UsageError
from keyrun.model.times import DAY_S

_ADDRESS = re.compile(r"(?:(?:https?|ssh|git|file)://|\w[\w.-]*@\w[\w.-]*:|/)[^\x00-\x1f]*")
_FORGOTTEN = (
    "branches",
    "shadows",
    "shadow_notes",
    "secrets",
    "external_checks",
    "pool_sources",
    "pool_marks",
    "listeners",
    "environments",
)


def add(
    hub: Hub,
    caller: Caller,
    name: str,
    url: str,
    forge: SourceKind | None,
    token: str | None,
    rules: Policy,
    automation: Automation,
    own_url: str,
    *,
    is_insights_only: bool = False,
    is_pools_only: bool = False,
) -> AddedRepository:
    caller.require_every_repository("add one")
    _refuse_if_taken(hub, name, url)
    _check_submodules(caller, rules.submodules)
    secret = secrets.token_hex(32)
    if is_insights_only and forge not in (None, "github"):
        raise UsageError("usage", "insights are for repositories on GitHub", "Leave one of the two options out.")
    repo = located(hub, name, url, "github" if is_insights_only else forge, token)._replace(
        hook_secret=hub.vault.seal(secret, "hook", name),
        policy=rules,
        automation=automation,
        is_insights_only=is_insights_only or is_pools_only,
    )
    is_insights_only = repo.is_insights_only
    try:
        actions = actions_of(hub, repo) if is_insights_only else None
        heads = Heads({}, actions.about().default_branch) if actions else Mirror(hub, repo).remote_heads()
    except MachineError as error:
        hint = "Check the address, which the server must be able to reach, and the token."
        raise UsageError("repository_unreachable", error.message, hint) from None
    repo = repo._replace(default_branch=heads.default)
    with hub.db.transaction():
        _refuse_if_taken(hub, name, repo.url)
        hub.db.execute("DELETE FROM repositories WHERE name = ?", (name,))
        REPOS.insert(hub.db, repo)
        # Only the default branch is news.
        note_branches(
            hub, name, {branch: commit for branch, commit in heads.branches.items() if branch != heads.default}
        )
        hub.set_setting(f"own-url {name}", own_url)
        note(hub.db, caller, "repo.add", repo.url, name)
        hub.wakes.wake("branches", name)
        keep_watching(hub, repo)
    about = vars(info(hub, repo))
    notes = about["notes"]
    hook_url = f"{hub.url or own_url}/api/v1/hooks/repos/{name}"
    if not (client := forge_of(hub, repo)):
        if url.startswith("http") and not is_pools_only:
            notes.append("it is polled as a plain git remote; for pull requests and checks, give --forge and a token")
        return AddedRepository(**about, webhook_url=hook_url, webhook_secret=secret)
    try:
        if not is_insights_only:
            client.ensure_webhook(hook_url, secret)
    except MachineError as error:
        notes.append(f"add the webhook by hand, for pushes and pull requests; until then it is polled: {error.message}")
    return AddedRepository(**about, webhook_url=hook_url, webhook_secret=secret)


def start_running_tasks(hub: Hub, repo: Repo) -> None:
    """For one that was added for insights or pools alone."""
    heads = Mirror(hub, repo).remote_heads()
    with hub.db.transaction():
        REPOS.update(hub.db, repo.name, is_insights_only=False)
        note_branches(
            hub, repo.name, {name: commit for name, commit in heads.branches.items() if name != heads.default}
        )
        hub.wakes.wake("branches", repo.name)
        keep_watching(hub, repo._replace(is_insights_only=False))
    with suppress(MachineError):  # it is polled too
        if client := forge_of(hub, repo):
            hook_url = f"{own_url_for(hub, repo.name)}/api/v1/hooks/repos/{repo.name}"
            client.ensure_webhook(hook_url, hub.vault.open(repo.hook_secret, "hook", repo.name))


def keep_watching(hub: Hub, repo: Repo) -> None:
    if not repo.is_insights_only:
        hub.wakes.wake("poll", repo.name)
        hub.wakes.wake("daily_audit", repo.name, delay_s=DAY_S)
    if repo.forge == "github":
        hub.wakes.wake("actions", repo.name)


def configure(hub: Hub, caller: Caller, name: str, changes: dict[str, Any]) -> RepositoryInfo:
    """`changes` has fields of the policy and the automation, `default_branch` and `token`."""
    with hub.db.transaction():
        before = find_repo(hub, caller, name)
        _check_submodules(caller, changes.get("submodules", ()))
        rules = {field: tuple(value) for field, value in changes.items() if field in Policy._fields}
        repo = before._replace(policy=before.policy._replace(**rules))
        repo = repo._replace(default_branch=changes.get("default_branch", repo.default_branch))
        automation = before.automation._replace(**{f: value for f, value in changes.items() if f in Automation._fields})
        if "token" in changes:
            repo = repo._replace(credential=sealed_login(hub, name, "keyrun", changes["token"]))
        REPOS.update(hub.db, name, policy=repo.policy, default_branch=repo.default_branch, credential=repo.credential)
        REPOS.update(hub.db, name, automation=automation)
        repo = repo._replace(automation=automation)
        for branch in hub.db.column("SELECT name FROM branches WHERE repository = ?", name):
            if policy.is_protected(repo, branch) and not policy.is_protected(before, branch):
                hub.db.execute("DELETE FROM branches WHERE repository = ? AND name = ?", (name, branch))
                hub.wakes.wake("branches", name)
            elif policy.is_protected(repo, branch):
                wake_verify(hub, name, branch)
        said = ", ".join(field if field == "token" else f"{field} = {value}" for field, value in changes.items())
        note(hub.db, caller, "repo.set", said, name)
    return info(hub, repo)


def remove(hub: Hub, caller: Caller, name: str) -> RepositoryInfo:
    """Its runs and results stay, and come back if it is added again."""
    caller.require_every_repository("remove one")
    with hub.db.transaction():
        repo = find_repo(hub, caller, name)
        for change in CHANGES.select(hub.db, "repository = ? AND is_current = 1", name):
            close_ref(hub, name, change.ref)
        for run in RUNS.select(hub.db, f"repository = ? AND {IS_UNFINISHED}", name):
            end_run(hub, run, "CANCELED")
        for table in _FORGOTTEN:
            hub.db.execute(f"DELETE FROM {table} WHERE repository = ?", (name,))
        hub.db.execute("DELETE FROM settings WHERE name = ?", (f"oidc-id {name}",))
        for delivery in hub.db.column("SELECT id FROM deliveries WHERE repository = ? AND ended_at IS NULL", name):
            hub.wakes.wake("delivery", delivery)
        placement_rows.cancel_all(hub.db, name)
        REPOS.update(hub.db, name, is_active=False, credential=None)
        note(hub.db, caller, "repo.remove", repo.url, name)
    hub.cache.empty(name)  # another repository may be given its name
    return info(hub, repo)


def _check_submodules(caller: Caller, urls: Iterable[str]) -> None:
    for url in urls:
        caller.require_every_repository("let one read another")
        if _without_login(url)[1]:
            raise UsageError(
                "bad_url", "a submodule's address cannot hold a login", "On one host, they share the token."
            )


def _refuse_if_taken(hub: Hub, name: str, url: str) -> None:
    known = REPOS.find(hub.db, name)
    if known and (known.is_active or known.url != _without_login(url)[0]):
        why = "is a repository here already" if known.is_active else "still holds the results of another repository"
        hint = "Choose another name."
        if known.url == _without_login(url)[0]:
            hint = f"It need not be added again. `keyrun repo set {name}` changes its token or settings."
        raise UsageError("conflict", f'"{name}" {why}', hint)


def _without_login(url: str) -> tuple[str, tuple[str, str] | None]:
    try:
        parts = urlsplit(url) if _ADDRESS.fullmatch(url) else None
    except ValueError:
        parts = None
    if parts is None:
        hint = "Give an http, https, ssh, git or file URL, or an absolute path on the server."
        raise UsageError("bad_url", "that is not the address of a git repository", hint)
    if parts.scheme not in ("http", "https") or parts.username is None:
        return url, None
    user, password = (parts.username, parts.password) if parts.password else ("keyrun", parts.username)
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2])), (unquote(user), unquote(password))


def located(hub: Hub, name: str, given: str, forge: SourceKind | None, token: str | None) -> Repo:
    url, login = _without_login(given)
    login = (login[0] if login else "keyrun", token) if token else login
    repo = Repo(name, url, "git", None, None, login and sealed_login(hub, name, *login), "", None, Policy())
    if forge == "git":
        return repo
    as_github = locate(url, "github", may_probe=False)
    has_app = as_github is not None and app_for(hub, as_github.api_url) is not None
    place = as_github if has_app and forge is None else locate(url, forge, may_probe=login is not None)
    if place and (login or (has_app and place.kind == "github")):
        return repo._replace(forge=place.kind, api_url=place.api_url, slug=place.slug)
    if forge:
        problem = "it needs a token, or for GitHub an App" if place else "its address does not end in OWNER/NAME"
        hint = "Give --token-stdin, or run `keyrun github app`." if place else "Give the address that you clone."
        raise UsageError("bad_url", f"{url} cannot be used as a {forge} repository: {problem}", hint)
    return repo
