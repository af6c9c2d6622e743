"""The pools as they stand: their hosts, lanes, budgets and incidents."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from keyrun.admission.budgets import PERIODS, Account
from keyrun.admission.prices import usd
from keyrun.auth.roles import Caller
from keyrun.ci import ledger
from keyrun.ci.hub import Hub
from keyrun.ci.values import BudgetUse
from keyrun.insights.tallies import spread
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.model.times import DAY_S, timestamp
from keyrun.pools import claims, hosts, incidents
from keyrun.pools.labels import read_label
from keyrun.pools.rows import HOSTS, INCIDENTS, JOBS, POOLS, SOURCES, Host, Pool, Source
from keyrun.pools.scheduling import UNKNOWN_S
from keyrun.pools.values import Arrival, HostInfo, Load, PoolInfo, PoolLane, Pools, SourceInfo

_LISTED = 200
MAX_ARRIVALS = 200_000


def visible(hub: Hub, caller: Caller) -> list[Pool]:
    pools = POOLS.select(hub.db, "1 = 1 ORDER BY name")
    return [pool for pool in pools if caller.repositories is None or any(map(caller.sees, pool.settings.repositories))]


def find_pool(hub: Hub, caller: Caller, name: str) -> Pool:
    known = {pool.name: pool for pool in visible(hub, caller)}
    if name in known:
        return known[name]
    hint = did_you_mean(name, known, "`keyrun pool list` shows them.")
    raise UsageError("unknown_pool", f'there is no pool "{name}"', hint)


def list_pools(hub: Hub, caller: Caller) -> Pools:
    pools, accounts = visible(hub, caller), set[Account]()
    query = "SELECT DISTINCT repository, accounts FROM pool_jobs WHERE pool = ? AND queued_at > ?"
    for pool in pools:
        for repository, listed in hub.db.execute(query, (pool.name, time.time() - DAY_S)):
            accounts.update(Account(**each) for each in json.loads(listed) if caller.sees(repository))
    return Pools([_info(hub, caller, pool) for pool in pools], budgets_of(hub, sorted(accounts))[:_LISTED])


def show(hub: Hub, caller: Caller, name: str) -> PoolInfo:
    return _info(hub, caller, find_pool(hub, caller, name))


def budgets_of(hub: Hub, accounts: Iterable[Account]) -> list[BudgetUse]:
    book = ledger.open_ledger(hub.db)
    capped = ((account, period, book.cap(account, period)) for account in accounts for period in PERIODS)
    return [
        BudgetUse(*account, period, usd(cap), usd(spent := book.spent(account, period)), usd(max(0, cap - spent)))
        for account, period, cap in capped
        if cap is not None
    ]


def source_info(source: Source) -> SourceInfo:
    synced_at = timestamp(source.synced_at) if source.synced_at else None
    return SourceInfo(source.repository, source.system, source.project, synced_at, source.error)


def load(hub: Hub, caller: Caller, name: str, days: int) -> Load:
    """A job that never ran is taken to last as long as was debited for it. One that was run again counts once."""
    caller.require_every_repository("read a pool's whole load")
    pool, now = find_pool(hub, caller, name), time.time()
    condition = """pool = ? AND queued_at > ? AND (verdict IS NULL OR started_at > 0 OR rerun = 'due')
                   ORDER BY queued_at DESC LIMIT ?"""
    arrivals = [
        Arrival(
            job.queued_at, (job.ended_at or now) - job.started_at if job.started_at else UNKNOWN_S, job.repository,
            job.label, job.lane, job.size.size, job.accounts,
        )
        for job in reversed(JOBS.select(hub.db, condition, name, now - days * DAY_S, MAX_ARRIVALS))
        if job.size
    ]  # fmt: skip
    sizes = [host.size for host in hosts.online(hub, name)]
    return Load(pool.settings, sizes, ledger.budgets(hub.db), hub.config.rates, arrivals)


def _info(hub: Hub, caller: Caller, pool: Pool) -> PoolInfo:
    db, now, settings = hub.db, time.time(), pool.settings
    settings = settings._replace(repositories=tuple(filter(caller.sees, settings.repositories)))
    if not caller.may("administer"):
        settings = settings._replace(env=tuple(f"{each.partition('=')[0]}=***" for each in settings.env))
    sources = [source_info(each) for each in SOURCES.select(db) if each.repository in settings.repositories]
    own = [
        _host(hub, host, pool)
        for host in HOSTS.select(db, "pool = ? AND seen_at > ? ORDER BY name, id", pool.name, now - 7 * DAY_S)
    ]
    query = """SELECT lane, hold != '', count(*) FROM pool_jobs WHERE pool = ? AND (state = 'queued' OR rerun = 'due')
               GROUP BY 1, 2"""
    waiting = Counter({(lane, bool(is_held)): count for lane, is_held, count in db.execute(query, (pool.name,))})
    query = "SELECT lane, repository, label, started_at - queued_at FROM pool_jobs WHERE pool = ? AND queued_at > ?"
    waits, lanes_of = defaultdict[str, list[int]](list), defaultdict[tuple[str, str], set[str]](set)
    for lane, repository, label, wait_s in db.execute(query, (pool.name, now - DAY_S)):
        waits[lane] += [] if wait_s is None else [round(wait_s)]
        lanes_of[repository, label].add(lane)
    used = claims.in_use(hub, pool.name)
    lanes = [
        PoolLane(
            *each, used[each.lane], waiting[each.lane, False], waiting[each.lane, True], spread(waits[each.lane]).p95
        )
        for each in settings.lanes
    ]
    notes = [
        f"in {repository}, agents' jobs with {label} can take people's runners: give them {label}-agent"
        for (repository, label), its_lanes in sorted(lanes_of.items())
        if its_lanes >= {"agents", "people"}
        and caller.sees(repository)
        and (read_label(label) or ("", ""))[1] == "people"
    ]
    notes += [
        f"{name} is not served: add it, and unless its own forge runs its jobs, run `keyrun pool connect`"
        for name in settings.repositories
        if name not in {source.repo for source in sources}
    ]
    if not any(host.state != "offline" for host in own):
        notes.append(
            f"no host is online: run `keyrun pool host` with `keyrun token create --role pool --pool {pool.name}`"
        )
    unresolved = INCIDENTS.select(db, "pool = ? AND resolved_at IS NULL ORDER BY opened_at", pool.name)
    listed = [incidents.info(each) for each in unresolved if caller.sees(each.repository)]
    labels = [size.label() for size in settings.sizes]
    return PoolInfo(pool.name, settings, labels, bool(pool.alert_url), sources, own, lanes, listed, notes)


def _host(hub: Hub, host: Host, pool: Pool) -> HostInfo:
    running = hosts.runners_of(hub, host)
    info = HostInfo(
        host.id, host.name, "online", host.platform, host.size, len(running), sum(not each.job for each in running),
        host.condition.image, host.condition.problem, timestamp(host.seen_at),
    )  # fmt: skip
    if time.time() > host.seen_at + hub.config.lease or not (host.instance or running):
        return info._replace(state="offline")
    if not host.instance:
        return info._replace(state="draining")
    return info if host.condition.isolation == pool.settings.isolation else info._replace(state="unready")
