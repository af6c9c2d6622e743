"""Telling a host which runner to start next. The choice and the debit are one transaction."""

import time
from collections import Counter
from contextlib import suppress

from keyrun.admission.choice import Request
from keyrun.admission.lanes import Lane
from keyrun.admission.prices import Size, billed_vcpus
from keyrun.auth.roles import Caller
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import open_ledger
from keyrun.ci.repositories import own_url_for
from keyrun.egress.addresses import origin_of
from keyrun.pools import hosts, jobs, runners, spares
from keyrun.pools.labels import Machine, lane_named
from keyrun.pools.messages import Claimed, Order
from keyrun.pools.rows import JOBS, POOLS, RUNNERS, Host, Job, Pool, Runner
from keyrun.pools.scheduling import cap_hold, hold_of, left_of, next_job, overcommitted
from keyrun.pools.sources import require_connected

IS_ANSWERING = "repository IN (SELECT repository FROM pool_sources WHERE paused_until < ?)"


def claim(hub: Hub, caller: Caller, host_id: str, instance: str) -> Claimed:
    with hub.db.transaction():
        host, own = hosts.host_of(hub, caller, host_id), hosts.pool_of(hub, caller)
        if host.instance != instance:
            return Claimed(None, is_draining=True)
        _give_spares_their_jobs(hub, own)
        runner = _next_runner(hub, host, own) if host.condition.isolation == own.settings.isolation else None
    return Claimed(runner and _order(hub, runner, own))


def in_use(hub: Hub, pool: str) -> Counter[Lane]:
    used = Counter[Lane]()
    for job in JOBS.select(hub.db, "state IN ('starting', 'running') AND pool = ?", pool):
        used[job.lane] += billed_vcpus(job.size.size) if job.size else 0
    return used


def can_hold(host: Host, pool: Pool, machine: Machine) -> bool:
    is_ready = host.condition.isolation == pool.settings.isolation and (host.condition.nests or not machine.kvm)
    return is_ready and machine.size.fits_in(overcommitted(host.size, pool.settings.overcommit))


def _next_runner(hub: Hub, host: Host, own: Pool) -> Runner | None:
    now, whole, running = time.time(), overcommitted(host.size, own.settings.overcommit), hosts.runners_of(hub, host)
    room = left_of(whole, [each.size.size for each in running])
    overflowing = [pool for pool in POOLS.select(hub.db, "1 = 1 ORDER BY name") if pool.settings.overflow == own.name]
    for pool in (own, *overflowing):
        firsts = _firsts(hub, pool, now - (0 if pool is own else pool.settings.overflow_after_s))
        requests = [_request(job, job.size) for job in firsts if job.size and can_hold(host, own, job.size)]
        if not requests:
            continue
        choice = next_job(
            requests, whole, pool.settings.limits, in_use(hub, pool.name), pool.turns, open_ledger(hub.db)
        )
        if choice is None:
            continue
        job, machine = choice.request.id
        if not machine.size.fits_in(room):
            _make_room(hub, running, whole, machine.size)
            return None
        POOLS.update(hub.db, pool.name, turns=dict(choice.turns))
        jobs.grant(hub, job)
        if pool is not own:
            jobs.record(hub, job.id, "start", f"it overflowed to the pool {own.name}")
        hub.queue_changed()
        return runners.create(hub, host, pool.name, job.repository, job.label, machine, job.id)
    for spare in spares.lacking(hub, own):
        if can_hold(host, own, spare.machine) and spare.machine.size.fits_in(room):
            return runners.create(hub, host, own.name, *spare, None)
    return None


def _firsts(hub: Hub, pool: Pool, queued_by: float) -> list[Job]:
    now = time.time()
    query = f"""SELECT min(number) FROM pool_jobs
                WHERE state = 'queued' AND pool = ? AND not_before <= ? AND queued_at <= ? AND {IS_ANSWERING}
                GROUP BY lane, size, accounts, hold"""
    return JOBS.select(hub.db, f"number IN ({query})", pool.name, now, queued_by, now)


def _request(job: Job, machine: Machine) -> Request[tuple[Job, Machine]]:
    return Request((job, machine), job.lane, machine.size, job.accounts, job.estimate, (job.queued_at, job.number))


def _give_spares_their_jobs(hub: Hub, pool: Pool) -> None:
    """Its system will hand it one anyway."""
    for spare in RUNNERS.select(hub.db, f"state != 'ended' AND {runners.IS_SPARE} AND pool = ?", pool.name):
        condition = "state = 'queued' AND pool = ? AND repository = ? AND label = ? ORDER BY number"
        job = JOBS.first(hub.db, condition, pool.name, spare.repository, spare.label)
        if not job or require_connected(hub, job.repository).queue.binds:
            continue
        limits, vcpus = pool.settings.limits[job.lane], in_use(hub, pool.name)[job.lane] + billed_vcpus(spare.size.size)
        if not (
            hold_of(job.accounts, job.estimate, limits, open_ledger(hub.db))
            or cap_hold(job.label, job.lane, vcpus, limits)
        ):
            runners.change(hub, spare, job=jobs.grant(hub, job).id, changed_at=time.time())


def _make_room(hub: Hub, running: list[Runner], whole: Size, wanted: Size) -> None:
    staying = [each for each in running if each.state != "retiring"]
    for spare in [each for each in staying if each.job is None and each.state in ("preparing", "listening")]:
        if not wanted.fits_in(left_of(whole, [each.size.size for each in staying])):
            runners.retire(hub, spare, "a job needs its room")
            staying.remove(spare)


def _order(hub: Hub, runner: Runner, own: Pool) -> Order:
    link, settings = require_connected(hub, runner.repository), POOLS.get(hub.db, runner.pool).settings
    allowed = [*link.queue.hosts, *settings.allowed_hosts]
    with suppress(ValueError):
        allowed.append(origin_of(link.repo.url).authority)
    is_release = lane_named(runner.label) == "release"
    return Order(
        runner.id, runner.name, link.source.system, runner.repository, runner.label, runner.size,
        own.settings.isolation, tuple(dict.fromkeys(allowed)), settings.timeout_s, hub.config.pools.hung_after,
        0 if is_release else settings.warm_disk, settings.reports, settings.env, hub.downloads.upstreams(),
        own_url_for(hub, runner.repository),
    )  # fmt: skip
