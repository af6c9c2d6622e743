"""Making, changing and removing pools, and connecting repositories to their CI systems."""

from collections.abc import Mapping, Sequence
from typing import Any

from keyrun.auth import tokens
from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci.forges import forge_of
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo, own_url_for
from keyrun.ci.rows import Repo
from keyrun.ci.sources import active_repo
from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.catalog import Given, system_named
from keyrun.forge.queues.protocol import System
from keyrun.model.errors import MachineError, UsageError
from keyrun.pools import jobs, overview
from keyrun.pools.labels import STANDARD
from keyrun.pools.rows import JOBS, POOLS, RUNNERS, SOURCES, Pool, Source
from keyrun.pools.settings import Settings
from keyrun.pools.sources import own_source, pools_for, queue_of
from keyrun.pools.values import PoolInfo, SourceInfo


def create(hub: Hub, caller: Caller, name: str, changes: Mapping[str, Any]) -> PoolInfo:
    """`changes` has fields of the settings, with only those of a lane that change, and `alert_url`."""
    caller.require_every_repository("make a pool")
    with hub.db.transaction():
        if POOLS.find(hub.db, name):
            raise UsageError("conflict", f'there is a pool "{name}" already', "Change it with `keyrun pool set`.")
        POOLS.insert(hub.db, pool := Pool(name, Settings(), None, {}))
        added = _apply(hub, caller, pool, changes, "pool.create")
    return _with_webhooks(hub, caller, name, added)


def configure(hub: Hub, caller: Caller, name: str, changes: Mapping[str, Any]) -> PoolInfo:
    caller.require_every_repository("change a pool")
    with hub.db.transaction():
        added = _apply(hub, caller, overview.find_pool(hub, caller, name), changes, "pool.set")
    return _with_webhooks(hub, caller, name, added)


def remove(hub: Hub, caller: Caller, name: str) -> PoolInfo:
    """Its hosts' tokens go with it, or they would open a later pool of the same name."""
    caller.require_every_repository("remove a pool")
    with hub.db.transaction():
        pool = overview.find_pool(hub, caller, name)
        is_its = "(pool = ?1 OR host IN (SELECT id FROM pool_hosts WHERE pool = ?1))"
        if RUNNERS.first(hub.db, f"state != 'ended' AND {is_its}", name):
            raise UsageError("conflict", f"the pool {name} still has runners", "Stop its hosts, which lets jobs end.")
        if other := next((each for each in POOLS.select(hub.db) if each.settings.overflow == name), None):
            hint = f"Run `keyrun pool set {other.name} --overflow ''` first."
            raise UsageError("conflict", f"the pool {other.name} overflows to it", hint)
        was = overview.show(hub, caller, name)
        for token in tokens.TOKENS.select(hub.db, "pool = ? AND revoked_at IS NULL", name):
            tokens.revoke(hub.db, caller, token.id)
        hub.db.execute("DELETE FROM pools WHERE name = ?", (name,))
        for table in ("pool_hosts", "pool_incidents"):
            hub.db.execute(f"DELETE FROM {table} WHERE pool = ?", (name,))
        _route_again(hub, pool.settings.repositories)
        note(hub.db, caller, "pool.remove", name)
    return was


def connect(
    hub: Hub,
    caller: Caller,
    name: str,
    system: System | None,
    url: str | None,
    project: str | None,
    queue: str | None,
    token: str | None,
) -> SourceInfo:
    repo = find_repo(hub, caller, name)
    if url and not token:
        raise UsageError("usage", "another address needs a token of its own", "Add --token-stdin.")
    source = _source(repo, system, url, project, queue, has_token=bool(token))
    source = source._replace(credential=token and hub.vault.seal(token, "pool login", repo.name))
    try:
        queue_of(hub, repo, source).active([size.label() for size in STANDARD])
    except ForgeError as error:
        raise UsageError("repository_unreachable", error.message, error.hint) from None
    with hub.db.transaction():
        before = SOURCES.find(hub.db, repo.name)
        if before and before[:5] != source[:5] and JOBS.first(hub.db, "repository = ? AND state != 'ended'", repo.name):
            message = f"{repo.name} still has jobs on {system_named(before.system).title}"
            raise UsageError("conflict", message, "Let them end first.")
        hub.db.execute("DELETE FROM pool_sources WHERE repository = ?", (repo.name,))
        SOURCES.insert(hub.db, source)
        hub.wakes.wake("pool_poll", repo.name)
        note(hub.db, caller, "pool.connect", f"{source.project} at {source.api_url}", repo.name)
    return overview.source_info(source)


def _source(
    repo: Repo, system: System | None, url: str | None, project: str | None, queue: str | None, *, has_token: bool
) -> Source:
    if system in (None, repo.forge) and not url and (own := own_source(repo)):
        return own
    if not (system and has_token):
        hint = f"Run `keyrun pool connect {repo.name} --system SYSTEM --token-stdin`."
        raise UsageError(
            "usage", f"keyrun does not know which CI system runs the jobs of {repo.name}, or has no token for it", hint
        )
    its = system_named(system)
    if place := its.locate(Given(repo.url, url, project, queue)):
        return Source(repo.name, system, *place)
    raise UsageError(
        "bad_url", f"{repo.url} does not say where its project on {its.title} is", "Give --url and --project."
    )


def _apply(hub: Hub, caller: Caller, pool: Pool, changes: Mapping[str, Any], action: str) -> list[Repo]:
    """Returns the repositories that are new to it."""
    before, fields = pool.settings, {name: value for name, value in changes.items() if name in Settings._fields}
    lanes = tuple(each._replace(**changes.get("lanes", {}).get(each.lane, {})) for each in before.lanes)
    fields = {name: tuple(dict.fromkeys(value)) if isinstance(value, list) else value for name, value in fields.items()}
    fields["lanes"] = lanes
    settings = before._replace(**fields)
    added = [find_repo(hub, caller, name) for name in settings.repositories if name not in before.repositories]
    POOLS.update(hub.db, pool.name, settings=settings._replace(overflow=settings.overflow or None))
    if "alert_url" in changes:
        url = changes["alert_url"]
        POOLS.update(hub.db, pool.name, alert_url=hub.vault.seal(url, "pool alert", pool.name) if url else None)
    _check(POOLS.select(hub.db, "1 = 1 ORDER BY name"))
    for repo in filter(None, (active_repo(hub, name) for name in settings.repositories)):
        if not SOURCES.find(hub.db, repo.name):
            SOURCES.insert(hub.db, _source(repo, None, None, None, None, has_token=False))
        hub.wakes.wake("pool_poll", repo.name)
    hub.wakes.wake("pool_watch")
    _route_again(hub, [*before.repositories, *settings.repositories])
    said = ", ".join(name if name in ("alert_url", "env") else f"{name} = {value}" for name, value in changes.items())
    note(hub.db, caller, action, f"{pool.name}: {said}"[:2000])
    return added


def _check(pools: list[Pool]) -> None:
    by_name, owners = {pool.name: pool.settings for pool in pools}, dict[tuple[str, str], str]()
    for name, settings in by_name.items():
        if len({size.name for size in settings.sizes}) < len(settings.sizes):
            raise UsageError("usage", "two sizes have one name", "Give each its own, as in --size big=8c,64GiB.")
        for repository, size in ((r, s) for r in settings.repositories for s in settings.sizes):
            if (other := owners.setdefault((repository, size.name), name)) != name:
                hint = "Their runners could take each other's jobs. Rename one's sizes, as in --size forks-4c=4c."
                raise UsageError(
                    "conflict", f"the pools {other} and {name} would both offer {size.label()} to {repository}", hint
                )
        if settings.isolation != "microvm" and any(size.kvm for size in settings.sizes):
            raise UsageError("usage", "a size with kvm needs microVMs", "Leave --isolation namespaces out.")
        if lane := next((each for each in settings.lanes if each.cap and each.floor > each.cap), None):
            raise UsageError("usage", f"the floor of the {lane.lane} lane is above its cap", "Lower the floor.")
        if settings.overflow:
            if settings.overflow == name or not (target := by_name.get(settings.overflow)):
                raise UsageError("unknown_pool", f'there is no other pool "{settings.overflow}"', "Make it first.")
            if (target.is_trusted, target.isolation) != (settings.is_trusted, settings.isolation):
                message = f"{name} overflows to {settings.overflow}, which differs in trust or isolation"
                raise UsageError("conflict", message, "A job must be as safe on either. Make the two alike.")


def _route_again(hub: Hub, repositories: Sequence[str]) -> None:
    for repo in filter(None, (active_repo(hub, name) for name in set(repositories))):
        pools = pools_for(hub, repo.name)
        for job in JOBS.select(hub.db, "state = 'queued' AND repository = ?", repo.name):
            jobs.change(hub, job, **jobs.route(hub, repo, pools, job))
    hub.queue_changed()


def _with_webhooks(hub: Hub, caller: Caller, name: str, added: list[Repo]) -> PoolInfo:
    info = overview.show(hub, caller, name)
    for repo in added:
        source, forge = SOURCES.find(hub.db, repo.name), forge_of(hub, repo)
        try:
            if forge and source and source.system == repo.forge:
                url = f"{own_url_for(hub, repo.name)}/api/v1/hooks/repos/{repo.name}"
                forge.ensure_webhook(url, hub.vault.open(repo.hook_secret, "hook", repo.name))
        except MachineError as error:
            info.notes.append(f"{repo.name} has no webhook for jobs, and so is only polled: {error.message}")
    return info
