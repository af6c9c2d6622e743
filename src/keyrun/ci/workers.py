"""Enrolling workers, and what is known of them."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from keyrun.admission.lanes import LANES
from keyrun.admission.prices import Size
from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden, WorkerTier
from keyrun.ci import vm_images
from keyrun.ci.hub import Hub
from keyrun.ci.leases import lose
from keyrun.ci.rows import IS_UNFINISHED, LEASES, WORKERS, Worker
from keyrun.ci.values import Fleet, LaneUse, WorkerInfo, WorkerState
from keyrun.model.errors import UsageError
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.results import Isolation
from keyrun.model.times import timestamp
from keyrun.model.trust import Tier
from keyrun.remote.messages import Enrolled, ImageOrder, VmState
from keyrun.store.results import Results

_LISTED_S = 7 * 24 * 3600
_BEATS_PER_LEASE = 10


class Machine(NamedTuple):
    name: str
    platform: str
    host: str
    size: Size
    runs_open: bool | None
    """None leaves it to the tier: a fork gets no network unless the worker says so."""
    instance: str
    isolation: Isolation
    gpu: str
    passes_gpus: bool
    is_canary: bool


def tiers_of(tier: WorkerTier) -> list[Tier]:
    return ["shared", "protected", "untrusted"] if tier == "mixed" else [tier]


def enroll(hub: Hub, caller: Caller, machine: Machine, keys: dict[str, str]) -> Enrolled:
    """A worker is its token and its keys. One that starts again gives up what it held before."""
    assert caller.tier
    db, tiers = hub.db, tiers_of(caller.tier)
    if sorted(keys) != sorted(tiers) or len(set(keys.values())) < len(keys):
        raise Forbidden(f"this token takes one key for each of these tiers: {', '.join(tiers)}", "Send those.")
    runs_open = caller.tier != "untrusted" if machine.runs_open is None else machine.runs_open
    # The server's own worker once had no key for forks, and is still the same worker.
    lasting = {tier: key for tier, key in keys.items() if caller.tier != "mixed" or tier != "untrusted"}
    worker = Worker(
        f"w-{digest_of(canonical_json([caller.id, lasting]))[:14]}", caller.id, machine.name, caller.tier, keys,
        machine.platform, machine.host, *machine.size, runs_open, machine.instance, time.time(), caller.repositories,
        False, machine.isolation, machine.gpu, machine.passes_gpus, machine.is_canary,
    )  # fmt: skip
    with db.transaction():
        known = WORKERS.find(db, worker.id)
        for tier in tiers:
            key = bytes.fromhex(keys[tier])
            if not known or known.keys.get(tier) != keys[tier]:
                if db.value("SELECT 1 FROM signers WHERE key_id = ?", digest_of(key)):
                    raise Forbidden("another worker has this key", "Make a new key.")
                Results(db, hub.blobs).trust(digest_of(key), key, tier)
        if known:
            worker_of(hub, caller, worker.id)
            WORKERS.update(db, worker.id, **worker._asdict())
            if known.instance != worker.instance:
                for lease in LEASES.select(db, "worker = ? AND ending IS NULL", worker.id):
                    lose(hub, lease, f"the worker {worker.name} was restarted")
        else:
            WORKERS.insert(db, worker)
            note(db, caller, "worker.enroll", f"{worker.name} ({worker.id}): {worker.tier}")
        hub.queue_changed()
    return Enrolled(worker.id, hub.config.lease / _BEATS_PER_LEASE)


def worker_of(hub: Hub, caller: Caller, worker_id: str) -> Worker:
    if worker := WORKERS.first(hub.db, "id = ? AND token = ? AND is_revoked = 0", worker_id, caller.id):
        return worker
    raise UsageError("unknown_worker", f'this token has no worker "{worker_id}"', "Enroll first.")


def note_vm_state(hub: Hub, worker: Worker, state: VmState | None, failures: Sequence[str]) -> ImageOrder | None:
    if state is None:
        return None
    if state != worker.vm or failures:
        with hub.db.transaction():
            vm_images.count_failures(hub, worker, failures)
            WORKERS.update(hub.db, worker.id, vm=state)
            hub.queue_changed()
    return vm_images.order_for(hub, worker)


def drain(hub: Hub, worker: Worker, instance: str) -> None:
    with hub.db.transaction():
        hub.db.execute("UPDATE workers SET instance = '' WHERE id = ? AND instance = ?", (worker.id, instance))
        hub.queue_changed()


def fleet(hub: Hub) -> Fleet:
    db, now = hub.db, time.time()
    leases = LEASES.select(db, "ending IS NULL")
    running = Counter(lease.worker for lease in leases)
    workers = [
        WorkerInfo(
            w.id, w.name, w.token, w.tier, w.platform, w.cpus, w.memory, w.gpus,
            _state(hub, w, running[w.id]),
            running[w.id], timestamp(w.seen_at), w.isolation, w.gpu or None, w.is_canary, w.vm,
        )
        for w in WORKERS.select(db, "seen_at > ? ORDER BY name, id", now - _LISTED_S)
    ]  # fmt: skip
    query = f"""SELECT lane, count(DISTINCT job) FROM runs JOIN wants ON run = runs.id JOIN jobs ON jobs.id = job
                WHERE {IS_UNFINISHED} AND state = 'queued' GROUP BY lane"""
    waiting, limits = dict(db.execute(query)), hub.config.limits
    used = {lane: sum(lease.vcpus for lease in leases if lease.lane == lane) for lane in LANES}
    return Fleet(workers, [LaneUse(lane, *limits[lane], used[lane], waiting.get(lane, 0)) for lane in LANES])


def _state(hub: Hub, worker: Worker, running: int) -> WorkerState:
    if worker.is_revoked:
        return "revoked"
    if time.time() - worker.seen_at > hub.config.lease:
        return "offline"
    return "online" if worker.instance else "draining" if running else "offline"
