"""Why a job waits. The words change only when the reason does, for each change is recorded."""

import time
from functools import cache, cached_property

from keyrun.admission.budgets import Ledger
from keyrun.admission.choice import never_fits
from keyrun.admission.prices import billed_vcpus
from keyrun.ci.holds import budget_named
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import open_ledger
from keyrun.forge.queues.catalog import system_named
from keyrun.pools import claims, hosts
from keyrun.pools.labels import Machine
from keyrun.pools.rows import POOLS, SOURCES, Job, Pool
from keyrun.pools.scheduling import hold_of


class Waits:
    """At one moment."""

    def __init__(self, hub: Hub) -> None:
        self._pools = {pool.name: pool for pool in POOLS.select(hub.db)}
        self._sources = {source.repository: source for source in SOURCES.select(hub.db)}
        self._in_use = cache(lambda pool: claims.in_use(hub, pool))
        self._online = cache(lambda pool: hosts.online(hub, pool))
        self._hub = hub

    def hold(self, job: Job) -> str:
        pool = self._pools.get(job.pool)
        return hold_of(job.accounts, job.estimate, pool.settings.limits[job.lane], self._ledger) if pool else ""

    def reason(self, job: Job) -> str:
        """For one that is queued."""
        if job.other_labels:
            return f"it also asks for {', '.join(job.other_labels)}; give it the one label {job.label}"
        if not (pool := self._pools.get(job.pool)) or not job.size:
            return f"no pool offers {job.label} to {job.repository}"
        limits, source = pool.settings.limits[job.lane], self._sources.get(job.repository)
        if short := self._ledger.shortfall(job.accounts, job.estimate):
            return f"{self.hold(job)}. There is too little left of {budget_named(short)}"
        if limits.cap == 0:
            return f"the {job.lane} lane is paused"
        if never_fits(job.size.size, limits):
            return f"it is larger than the {job.lane} lane's cap of {limits.cap} vCPUs"
        if source and source.paused_until > time.time():
            system = system_named(source.system).title
            return f"{system} cannot be asked; `keyrun pool show {pool.name}` says why"
        if lack := self._lack(pool, job.size):
            return lack
        if job.not_before > time.time():
            return "its last runner could not be started, so the next comes after a pause"
        if limits.cap is not None and self._in_use(pool.name)[job.lane] + billed_vcpus(job.size.size) > limits.cap:
            return f"the {job.lane} lane is at its cap of {limits.cap} vCPUs"
        return f"it waits for its turn in the {job.lane} lane"

    def _lack(self, pool: Pool, machine: Machine) -> str:
        serving = filter(None, [pool, self._pools.get(pool.settings.overflow or "")])
        online = [(host, each) for each in serving for host in self._online(each.name)]
        if any(claims.can_hold(host, each, machine) for host, each in online):
            return ""
        if not online:
            return f"no host of the pool {pool.name} is online"
        if unready := next(
            (host for host, each in online if host.condition.isolation != each.settings.isolation), None
        ):
            return f"the host {unready.name} is not ready: {unready.condition.problem or 'it is starting'}"
        remedy = "add a larger one, or see --size and --overcommit of `keyrun pool set`"
        return f"no host of the pool {pool.name} has {machine.described}: {remedy}"

    @cached_property
    def _ledger(self) -> Ledger:
        return open_ledger(self._hub.db)
