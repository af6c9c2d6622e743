"""`keyrun environment`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci import policy
from keyrun.ci.delivery import freezes
from keyrun.ci.delivery.rows import ENVIRONMENTS, Environment
from keyrun.ci.delivery.values import EnvironmentInfo, Environments, Settings
from keyrun.ci.forges import own_login, sealed_login
from keyrun.ci.hub import Hub
from keyrun.ci.proposals import Proposer
from keyrun.ci.repositories import find_repo, names_meant
from keyrun.ci.repository_setup import located
from keyrun.ci.rows import Repo
from keyrun.model.errors import MachineError, UsageError, did_you_mean


def find(hub: Hub, repository: str, name: str) -> Environment:
    if found := ENVIRONMENTS.find(hub.db, f"{repository} {name}"):
        return found
    known = hub.db.column("SELECT name FROM environments WHERE repository = ?", repository)
    hint = did_you_mean(name, known, f"An admin may `keyrun environment set {name}`.")
    raise UsageError("unknown_environment", f'{repository} has no environment "{name}"', hint)


def source_of(repo: Repo, environment: Environment) -> str:
    return environment.settings.source or repo.default_branch or ""


def target_of(environment: Environment) -> str:
    return environment.settings.branch or environment.place.default_branch or ""


def show(hub: Hub, caller: Caller, repo_name: str | None) -> Environments:
    listed = (
        ENVIRONMENTS.select(hub.db, "repository = ? ORDER BY name", name)
        for name in names_meant(hub, caller, repo_name)
    )
    return Environments([_info(hub, each) for own in listed for each in own])


def configure(
    hub: Hub, caller: Caller, repo_name: str | None, name: str, changes: Mapping[str, Any]
) -> EnvironmentInfo:
    """`changes` has fields of the settings, and `url`, `forge`, `token`, `registry_login` and `prometheus`."""
    caller.require_every_repository("let one write to another")
    repo = find_repo(hub, caller, repo_name)
    before = ENVIRONMENTS.find(hub.db, key := f"{repo.name} {name}")
    if not before and not all(changes.get(field) for field in ("url", "registry", "file")):
        raise UsageError("usage", f'"{name}" is a new environment', "Give --registry, --url and --file.")
    place = (
        before.place
        if before and not changes.keys() & {"url", "forge", "token"}
        else _place(hub, repo, key, before, changes)
    )
    given: dict[str, Any] = {
        field: None if value == "" else value for field, value in changes.items() if field in Settings._fields
    }
    settings = (before.settings if before else Settings())._replace(**given)
    settings = settings._replace(freezes=tuple(settings.freezes))
    if settings.is_production and "approvals" not in changes:
        settings = settings._replace(approvals=max(1, settings.approvals))
    environment = (before or Environment(key, repo.name, name, settings, place))._replace(
        settings=settings, place=place
    )
    secrets: dict[str, Any] = {
        f: changes[f] and hub.vault.seal(changes[f], f, key) for f in ("registry_login", "prometheus") if f in changes
    }
    if before and before.settings.registry.partition("/")[0] != settings.registry.partition("/")[0]:
        secrets.setdefault("registry_login", None)  # or it would be sent to another host
    environment = environment._replace(**secrets)
    _check(repo, environment)
    environment = _reached(hub, environment)
    with hub.db.transaction():
        hub.db.execute("DELETE FROM environments WHERE id = ?", (key,))
        ENVIRONMENTS.insert(hub.db, environment)
        said = ", ".join(
            f"{field} = {value}" if field in Settings._fields else field for field, value in changes.items()
        )
        note(hub.db, caller, "environment.set", f"{name}: {said}"[:2000], repo.name)
        _wake(hub, environment)
    return _info(hub, environment)


def remove(hub: Hub, caller: Caller, repo_name: str | None, name: str) -> None:
    caller.require_every_repository("remove an environment")
    with hub.db.transaction():
        environment = find(hub, find_repo(hub, caller, repo_name).name, name)
        hub.db.execute("DELETE FROM environments WHERE id = ?", (environment.id,))
        note(hub.db, caller, "environment.remove", name, environment.repository)
        _wake(hub, environment)


def _place(hub: Hub, repo: Repo, key: str, before: Environment | None, changes: Mapping[str, Any]) -> Repo:
    """With no token, one that the server has for the same site serves."""
    url, name = changes.get("url") or (before.place.url if before else ""), f"environment {key}"
    token, forge = changes.get("token"), changes.get("forge")
    for known in filter(None, [before and before.place, repo]):
        if urlsplit(known.url)[:2] == urlsplit(url)[:2] and url.startswith("http"):
            forge = forge or known.forge
            if not token and (login := own_login(hub, known)):
                return located(hub, name, url, forge, login[1])._replace(credential=sealed_login(hub, name, *login))
    return located(hub, name, url, forge, token)


def _check(repo: Repo, environment: Environment) -> None:
    settings = environment.settings
    analyses = [each for each in (settings.canary_task, settings.canary_query) if each]
    problems = {
        "it needs a registry and a file: give --registry and --file": not (settings.registry and settings.file),
        "production needs at least one approval: give --approvals": settings.is_production and not settings.approvals,
        "production needs a canary: give --canary-file": settings.is_production and not settings.canary_file,
        "a canary is a --canary-file with either --canary-task or --canary-query": len(analyses)
        != bool(settings.canary_file),
        "the canary needs a file of its own": settings.canary_file == settings.file,
        "--canary-query needs --prometheus": settings.canary_query and not environment.prometheus,
        "--merge needs a forge, and a token for it": settings.merges and environment.place.forge == "git",
        f'"{settings.source}" is no protected branch': settings.source
        and not policy.is_protected(repo, settings.source),
    }
    try:
        for freeze in settings.freezes:
            freezes.covers(freeze, datetime.now(UTC))
    except ValueError as error:
        problems[str(error)] = True
    if problem := next((text for text, applies in problems.items() if applies), None):
        raise UsageError("usage", problem, "`keyrun environment set --help` lists the options.")


def _reached(hub: Hub, environment: Environment) -> Environment:
    git = Proposer(hub, environment.place, is_patient=True)
    try:
        environment = environment._replace(
            place=environment.place._replace(default_branch=git.mirror.remote_heads().default)
        )
        head = git.head_of(target_of(environment), git.mirror.fetch_branches())
    except MachineError as error:
        raise UsageError("repository_unreachable", error.message, "Check the address and the token.") from None
    for path in filter(None, (environment.settings.file, environment.settings.canary_file)):
        if git.read(head, path) is None:
            message = f'{environment.place.url} has no file "{path}" on {target_of(environment)}'
            raise UsageError("usage", message, "Give its path from that repository's root.")
    return environment


def _wake(hub: Hub, environment: Environment) -> None:
    hub.wakes.wake("deliveries", environment.repository, "release")
    query = "SELECT id FROM deliveries WHERE repository = ? AND environment = ? AND ended_at IS NULL"
    for delivery in hub.db.column(query, environment.repository, environment.name):
        hub.wakes.wake("delivery", delivery, "release")


def _info(hub: Hub, each: Environment) -> EnvironmentInfo:
    url = each.prometheus and hub.vault.open(each.prometheus, "prometheus", each.id)
    notes = ["its repository is a plain git remote, so keyrun pushes a branch, which you merge"] * (
        each.place.forge == "git"
    )
    if freeze := freezes.covering(each.settings.freezes, datetime.now(UTC)):
        notes.append(f"it is frozen now: {freeze}")
    host = urlsplit(url).netloc.rpartition("@")[2] if url else None
    return EnvironmentInfo(
        each.repository, each.name, each.place.url, each.settings, bool(each.registry_login), host, notes
    )
