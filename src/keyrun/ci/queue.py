"""What is waiting, and what for."""

from collections import defaultdict
from functools import cached_property

from keyrun.admission.budgets import Ledger
from keyrun.admission.lanes import LANES, Lane
from keyrun.admission.prices import Size, billed_vcpus
from keyrun.auth.roles import Caller
from keyrun.ci import jobs
from keyrun.ci.holds import budget_named
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import open_ledger
from keyrun.ci.matching import could_take, needs_of
from keyrun.ci.repositories import visible
from keyrun.ci.rows import CHANGES, IS_UNFINISHED, JOBS, LEASES, RUNS, WANTS, Job, Lease, RunRow, Want, Worker
from keyrun.ci.values import LaneQueue, Queue, WaitingTask
from keyrun.ci.vm_images import IMAGES
from keyrun.ci.workers import fleet
from keyrun.db.protocol import marks
from keyrun.model.results import ActiveTask, Status
from keyrun.model.times import timestamp

_LISTED = 100
"""For each lane."""


def active_tasks(hub: Hub, run: RunRow) -> list[ActiveTask]:
    own = "job IN (SELECT job FROM wants WHERE run = ?)"
    query = f"SELECT job, name FROM leases JOIN workers ON workers.id = worker WHERE ending IS NULL AND {own}"
    running, moment = dict(hub.db.execute(query, (run.id,))), _Moment(hub)
    by_id = {job.id: job for job in JOBS.select(hub.db, "id IN (SELECT job FROM wants WHERE run = ?)", run.id)}
    found = []
    for want in WANTS.select(hub.db, "run = ? ORDER BY rank, number", run.id):
        job = by_id[want.job]
        if job.id in running:
            found.append(ActiveTask(want.task, "RUNNING", f"{_aside(want)}on {running[job.id]}", want.reasons))
        elif job.state == "queued":
            found.append(ActiveTask(want.task, *moment.why_it_waits(run, want, job), want.reasons))
    return found


def show_queue(hub: Hub, caller: Caller) -> Queue:
    """In each lane, the oldest run's tasks first."""
    names, moment = [repo.name for repo in visible(hub, caller)], _Moment(hub)
    with hub.db.snapshot():
        return Queue([LaneQueue(*use, _waiting_in(hub, moment, use.lane, names)) for use in fleet(hub).lanes])


def _waiting_in(hub: Hub, moment: "_Moment", lane: Lane, repositories: list[str]) -> list[WaitingTask]:
    queued = "run = {} AND EXISTS (SELECT 1 FROM jobs WHERE jobs.id = job AND state = 'queued')"
    waits = f"status != 'RUNNING' OR EXISTS (SELECT 1 FROM wants WHERE {queued.format('runs.id')})"
    condition = f"{IS_UNFINISHED} AND lane = ? AND repository IN ({marks(repositories)}) AND ({waits})"
    found: dict[str, WaitingTask] = {}
    for run in RUNS.select(hub.db, f"{condition} ORDER BY number LIMIT {2 * _LISTED}", lane, *repositories):
        if not (room := _LISTED - len(found)):
            break
        change = CHANGES.get(hub.db, run.change)
        about = run.id, run.repository, change.ref, change.author
        wants = WANTS.select(hub.db, f"{queued.format('?')} ORDER BY rank, number LIMIT ?", run.id, room)
        for want in wants:
            job, known = JOBS.get(hub.db, want.job), found.get(want.job)
            own = WaitingTask(*about, want.task, *moment.why_it_waits(run, want, job), timestamp(job.created_at))
            # A run that is not held will pay for it.
            shown = own if known is None or (known.status, own.status) == ("HELD", "QUEUED") else known
            found[job.id] = shown._replace(other_runs=known.other_runs + 1 if known else 0)
        if not wants:
            what = "another CI system" if run.request.kind == "external" else "the server to plan it"
            why = run.held.message if run.held else f"waiting for {what}"
            found[run.id] = WaitingTask(*about, None, run.status, why, timestamp(run.started_at))
    return list(found.values())


class _Moment:
    """What a claim would find now."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._limits = hub.config.limits

    def why_it_waits(self, run: RunRow, want: Want, job: Job) -> tuple[Status, str]:
        if run.held:
            return "HELD", run.held.message
        return "QUEUED", f"{_aside(want)}waiting for {self._obstacle(run, want, job)}"

    def _obstacle(self, run: RunRow, want: Want, job: Job) -> str:
        cap = self._limits[run.lane].cap
        if cap == 0:
            return f"the {run.lane} lane, which is paused"
        config = self._hub.config
        takers = [w for w in self._workers if could_take(w, job, config, at_any_size=w.tier == "mixed")]
        if not takers:
            needs = needs_of(job, config)
            if "microVMs" in needs and not IMAGES.first(self._hub.db, "platform = ?", job.platform):
                return f"a microVM image for {job.platform}; an admin may `keyrun vm build` and `keyrun vm push` one"
            return f"a worker of the {job.tier} tier with {', '.join(needs)}; none is online"
        if short := self._ledger.shortfall(run.accounts, want.estimate):
            return f"{budget_named(short)}, which has too little left for it"
        if cap is not None and self._in_use[run.lane] + billed_vcpus(job.size) > cap:
            return f"room in the {run.lane} lane, which uses {self._in_use[run.lane]} of its {cap} vCPUs"
        if any(job.size.fits_in(self._room[worker.id]) for worker in takers):
            return "its turn"
        return (
            f"its turn: {takers[0].name} is busy" if len(takers) == 1 else f"its turn: {len(takers)} workers are busy"
        )

    @cached_property
    def _workers(self) -> list[Worker]:
        return jobs.online_workers(self._hub)

    @cached_property
    def _ledger(self) -> Ledger:
        return open_ledger(self._hub.db)

    @cached_property
    def _leases(self) -> list[Lease]:
        return LEASES.select(self._hub.db, "ending IS NULL")

    @cached_property
    def _in_use(self) -> dict[Lane, int]:
        return {lane: sum(lease.vcpus for lease in self._leases if lease.lane == lane) for lane in LANES}

    @cached_property
    def _room(self) -> dict[str, Size]:
        taken = defaultdict[str, list[Size]](list)
        for lease in self._leases:
            taken[lease.worker].append(lease.size)
        return {
            worker.id: Size(*(whole - sum(size[n] for size in taken[worker.id]) for n, whole in enumerate(worker.size)))
            for worker in self._workers
        }


def _aside(want: Want) -> str:
    return "" if want.purpose == "task" else "to check a result, "
