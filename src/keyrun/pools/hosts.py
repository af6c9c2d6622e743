"""Enrolling a pool's machines, and keeping in touch with them."""

import time
from collections.abc import Collection

from keyrun.admission.prices import Size
from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci import vm_images
from keyrun.ci.hub import Hub
from keyrun.forge.queues.catalog import system_named
from keyrun.model.errors import UsageError
from keyrun.model.ids import canonical_json, digest_of
from keyrun.pools import runners
from keyrun.pools.messages import Beat, Condition, Enrolled
from keyrun.pools.rows import HOSTS, IS_LIVE, POOLS, RUNNERS, SOURCES, Host, Pool, Runner

_BEATS_PER_LEASE = 10
_TO_TELL_S = 20
"""A runner that has been refused a job is left this long to say so to its system."""


def enroll(hub: Hub, caller: Caller, name: str, identity: str, platform: str, size: Size, instance: str) -> Enrolled:
    """One that starts again has lost what it held."""
    host_id = f"h-{digest_of(canonical_json([caller.id, identity]))[:14]}"
    with hub.db.transaction():
        pool = pool_of(hub, caller)
        if other := next((each for each in online(hub, pool.name) if each.platform != platform), None):
            message = (
                f"the pool {pool.name} has the host {other.name}, which is {other.platform}, and this is {platform}"
            )
            raise UsageError("conflict", message, "A label must mean one processor. Make a pool for each.")
        if known := HOSTS.find(hub.db, host_id):
            hub.db.execute("DELETE FROM pool_hosts WHERE id = ?", (host_id,))
            for runner in runners_of(hub, known) if known.instance != instance else ():
                runners.end(hub, runner, "lost", f"the host {name} was restarted")
        else:
            note(hub.db, caller, "pool.enroll", f"{name} ({host_id}): {pool.name}")
        HOSTS.insert(
            hub.db, Host(host_id, caller.id, pool.name, name, platform, size, instance, time.time(), Condition())
        )
    return Enrolled(host_id, pool.name, hub.config.lease / _BEATS_PER_LEASE)


def heartbeat(
    hub: Hub,
    caller: Caller,
    host_id: str,
    instance: str,
    held: Collection[str],
    condition: Condition,
    *,
    is_draining: bool,
) -> Beat:
    now = time.time()
    with hub.db.transaction():
        host, pool = host_of(hub, caller, host_id), pool_of(hub, caller)
        if host.instance not in ("", instance):
            raise UsageError("conflict", "another process has enrolled as this host", "Give each its own --name.")
        HOSTS.update(hub.db, host.id, seen_at=now, condition=condition, instance="" if is_draining else host.instance)
        if condition != host.condition or is_draining:
            hub.queue_changed()
        for runner in runners_of(hub, host):
            if runner.id not in held and now > runner.created_at + hub.config.lease:
                why = f"the host {host.name} does not have it"
                runners.end(hub, runner, "lost" if runner.forge_id else "stopped", why)
            elif is_draining and runner.state in ("preparing", "listening") and not runner.has_taken:
                runners.retire(hub, runner, f"the host {host.name} is draining")
        own = {runner.id: runner for runner in runners_of(hub, host)}
    stop = [each for each in held if each not in own or _must_stop(own[each], now)]
    retire = [each.id for each in own.values() if each.state == "retiring" and _may_retire(hub, each)]
    isolation = pool.settings.isolation
    return Beat(stop, retire, isolation, vm_images.current_for(hub, host.platform) if isolation == "microvm" else None)


def _must_stop(runner: Runner, now: float) -> bool:
    return runner.state == "stopping" and (runner.ending != "refused" or now > runner.changed_at + _TO_TELL_S)


def _may_retire(hub: Hub, runner: Runner) -> bool:
    source = SOURCES.find(hub.db, runner.repository)
    return not (runner.is_registered and source and system_named(source.system).assigns_unseen)


def pool_of(hub: Hub, caller: Caller) -> Pool:
    if pool := POOLS.find(hub.db, caller.pool or ""):
        return pool
    raise UsageError("unknown_pool", f'the pool "{caller.pool}" has been removed', "Use a token of another.")


def host_of(hub: Hub, caller: Caller, host_id: str) -> Host:
    if host := HOSTS.first(hub.db, "id = ? AND token = ?", host_id, caller.id):
        return host
    raise UsageError("unknown_host", f'this token has no host "{host_id}"', "Enroll first.")


def runner_of(hub: Hub, caller: Caller, runner_id: str) -> Runner:
    condition = "id = ? AND host IN (SELECT id FROM pool_hosts WHERE token = ?)"
    if runner := RUNNERS.first(hub.db, condition, runner_id, caller.id):
        return runner
    raise UsageError("unknown_runner", f'this token has no runner "{runner_id}"', "Claim one first.")


def runners_of(hub: Hub, host: Host) -> list[Runner]:
    return RUNNERS.select(hub.db, f"{IS_LIVE} AND host = ?", host.id)


def online(hub: Hub, pool: str) -> list[Host]:
    return HOSTS.select(hub.db, "pool = ? AND instance != '' AND seen_at > ?", pool, time.time() - hub.config.lease)
