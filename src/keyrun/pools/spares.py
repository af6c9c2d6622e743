"""Runners that wait for jobs that have not come yet. How many is learned from the last hour's arrivals."""

import time
from collections import Counter, defaultdict
from typing import NamedTuple

from keyrun.ci.hub import Hub
from keyrun.pools import runners
from keyrun.pools.labels import Machine, read_label
from keyrun.pools.rows import RUNNERS, Pool
from keyrun.sandbox.vm.demand import largest_burst

_MEMORY_S = 3600
_LONGEST_S = 1800
"""So that none keeps an old runner, image or warm disk."""
_AFTER_A_FAILURE_S = 600


class Spare(NamedTuple):
    repository: str
    label: str
    machine: Machine


def lacking(hub: Hub, pool: Pool) -> list[Spare]:
    if not (wanted := _wanted(hub, pool)):
        return []
    condition = "pool = ? AND created_at > ? AND has_taken = 0 AND ending IN ('hung', 'failed', 'exited')"
    if RUNNERS.first(hub.db, condition, pool.name, time.time() - _AFTER_A_FAILURE_S):
        return []
    waiting = RUNNERS.select(hub.db, f"state != 'ended' AND {runners.IS_SPARE} AND pool = ?", pool.name)
    return list(wanted - Counter(Spare(each.repository, each.label, each.size) for each in waiting))


def retire_surplus(hub: Hub, pool: Pool) -> None:
    condition = f"state != 'ended' AND {runners.IS_SPARE} AND pool = ? ORDER BY created_at DESC"
    if waiting := RUNNERS.select(hub.db, condition, pool.name):
        wanted = _wanted(hub, pool)
        for runner in waiting:
            wanted[kind := Spare(runner.repository, runner.label, runner.size)] -= 1
            if wanted[kind] < 0 or time.time() > runner.created_at + _LONGEST_S:
                runners.retire(hub, runner, "it is not needed")


def _wanted(hub: Hub, pool: Pool) -> Counter[Spare]:
    """Each label's largest burst. None where a job that must wait could take it, or a runner is bound to its job."""
    now, arrivals = time.time(), defaultdict[Spare, list[float]](list)
    query = """SELECT repository, label, queued_at FROM pool_jobs j
               WHERE pool = ? AND queued_at > ? AND lane != 'agents' AND repository IN (
                   SELECT repository FROM pool_sources WHERE paused_until < ? AND system NOT IN ('forgejo', 'buildkite')
               ) ORDER BY queued_at"""
    if not pool.settings.spares:
        return Counter()
    blocked = set(hub.db.execute("SELECT DISTINCT repository, label FROM pool_jobs WHERE state = 'queued'"))
    for repository, label, queued_at in hub.db.execute(query, (pool.name, now - _MEMORY_S, now)):
        machine = pool.settings.machine((read_label(label) or ("",))[0])
        if (
            machine
            and not machine.gpus
            and repository in pool.settings.repositories
            and (repository, label) not in blocked
        ):
            arrivals[Spare(repository, label, machine)].append(queued_at)
    busiest = sorted(arrivals.items(), key=lambda each: -len(each[1]))
    turns = [(turn, spare) for spare, times in busiest if len(times) > 1 for turn in range(largest_burst(times))]
    return Counter(spare for _, spare in sorted(turns, key=lambda each: each[0])[: pool.settings.spares])
