"""A run's misses, as jobs for workers.

A check holds no thread while it waits. It raises Waiting, and is driven again from the start when a job has ended: all
that it had found out is in the records by then. A culprit search or an audit cannot be replayed so, and waits in place.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial

from keyrun.admission.choice import never_fits
from keyrun.admission.prices import Size, cost
from keyrun.ci import holdings, jobs
from keyrun.ci.hub import Hub
from keyrun.ci.rows import JOBS, WANTS, Change, Job, Outcome, RunRow, Want, WantPurpose, new_id
from keyrun.execute.executor import Work
from keyrun.execute.sandboxes import NO_HOST_IN_VM
from keyrun.execute.search import Search
from keyrun.local.backlog import Ended, ranking
from keyrun.local.forgotten import MAX_TASKS
from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import Canceled, MachineError
from keyrun.model.ids import Digest, Key
from keyrun.model.results import UNFINISHED, Execution, Reason, TaskRun, executed, reuse, untested
from keyrun.model.task import Recipe, Task
from keyrun.model.trust import Origin
from keyrun.plan.scheduler import by_reasons, split_by_order
from keyrun.remote.messages import Spec

UNKNOWN_DURATION_S = 60
NOT_UNASKED = "an open task is not run again unasked, so rerun the run if that is safe"
_POLL_S = 0.05
_LONGEST_INQUIRY_S = 6 * 3600
_SETTING_UP_S = 2 * 3600
_URGENCY = 1e9
"""Makes one number of a priority: no path takes a twentieth of this many seconds."""


class Waiting(Exception):
    """Nothing more can be done until a job ends."""


class Orders:
    """One run's wants."""

    def __init__(self, hub: Hub, session: Session, change: Change, run: RunRow, host: Callable[[], str]) -> None:
        self.hub = hub
        self.session = session
        self.change = change
        self.run = run
        self.is_replayed = run.request.kind == "check"
        self.purpose: WantPurpose = "task" if self.is_replayed else "aside"
        """Of the misses that come next."""
        self.sources: dict[str, tuple[Origin, Job]] = {}
        """For an audit, by execution: where to repeat it, and a job whose inputs are the same."""
        self.stays: Callable[[], bool] = bool
        """Whether a check had better wait in place after all."""
        self.host = host
        self.put = cache(partial(holdings.keep, hub, change.repository))
        self.wants = {want[1:4]: want for want in WANTS.select(hub.db, "run = ?", run.id)}

    @cached_property
    def _durations(self) -> dict[str, float | None]:
        return self.session.store.tests.durations(self.change.repository)

    def estimate(self, task: str, recipe: Recipe) -> int:
        seconds = min(self._durations.get(task) or UNKNOWN_DURATION_S, recipe.timeout_ms / 1000)
        return cost(self.hub.config.rates, _size(recipe), max(1, seconds))

    def order(self, task: str, work: Work, purpose: WantPurpose, generated: Sequence[str] = ()) -> jobs.Order:
        manifest, text = work.manifest, work.manifest.encode()
        key, recipe = manifest.key, manifest.recipe
        texts = tuple(self.put(each.encode()) for each in generated)
        spec = Spec("execute", work.kind, self.put(work.environment.encode()), texts, len(work.tree or ""))
        job = Job(
            new_id("j"), *self.change.origin, key, task, self.change.id, False, recipe.level == "open",
            work.environment.platform, self.host() if work.environment.root.kind == "host" and work.tree else None,
            *_size(recipe), spec, 2 * (recipe.retries + 1) * recipe.timeout_ms / 1000 + _SETTING_UP_S, time.time(),
            kvm=recipe.kvm, gpu=manifest.environment.gpu,
            names_hosts=bool(recipe.hosts or work.environment.root.image),
        )  # fmt: skip
        want = Want(self.run.id, task, key, purpose, job.id, (), 0, self.estimate(task, recipe))
        return jobs.Order(job, text.decode(), want)

    def place(self, orders: Sequence[jobs.Order]) -> None:
        with self.hub.db.transaction():
            self.check_not_canceled()
            if any(map(self._is_done_elsewhere, (order.want for order in orders))):
                raise Waiting
            jobs.place(self.hub, self.session.store.results.origin, orders)
        self.wants |= {order.want[1:4]: order.want for order in orders}

    def _is_done_elsewhere(self, want: Want) -> bool:
        """Another server has been driving this run too, if it took this one for dead. That one goes on with it."""
        db = self.hub.db
        placed = db.value("SELECT 1 FROM wants WHERE run = ? AND task = ? AND key = ? AND purpose = ?", *want[:4])
        ended = "SELECT 1 FROM run_tasks WHERE run = ? AND task = ? AND key = ?"
        return bool(placed or (want.purpose == "task" and db.value(ended, self.run.number, want.task, want.key)))

    def execution_of(self, job: Job) -> Execution | None:
        return self.session.store.results.execution(job.execution) if job.execution else None

    def finished(self, purpose: WantPurpose) -> dict[tuple[str, Key], Job]:
        query = """SELECT wants.task, wants.key, job FROM wants JOIN jobs ON jobs.id = job
                   WHERE run = ? AND purpose = ? AND state = 'done'"""
        rows = self.hub.db.execute(query, (self.run.id, purpose))
        return {(task, key): JOBS.get(self.hub.db, job) for task, key, job in rows}

    def drop(self, task: str, key: Key, purpose: WantPurpose) -> None:
        with self.hub.db.transaction():
            jobs.drop_wants(self.hub, self.run.id, "task = ? AND key = ? AND purpose = ?", task, key, purpose)
        self.wants.pop((task, key, purpose), None)

    def wait(self) -> None:
        if (self.is_replayed and not self.stays()) or self.hub.stopping.wait(_POLL_S):
            raise Waiting
        self.check_not_canceled()
        if not self.is_replayed and time.time() - self.run.started_at > _LONGEST_INQUIRY_S:
            raise MachineError("limit", "it has not ended within 6 hours", "Ask again: results so far are kept.")

    def check_not_canceled(self) -> None:
        if self.hub.db.value("SELECT status FROM runs WHERE id = ?", self.run.id) not in UNFINISHED:
            raise Canceled


class ServedBacklog:
    def __init__(self, orders: Orders, project: Project, tasks: Mapping[str, Task], lookup: Lookup) -> None:
        self._orders = orders
        self._purpose = orders.purpose
        self._project = project
        self._session = session = project.session
        self._tasks = tasks
        self._lookup = lookup
        self._priorities = cache(
            lambda count: ranking(tasks, session.store.tests.of_tasks(session.clone), lookup.latest)()
        )
        self._misses: dict[str, tuple[Task, Key]] = {}
        self._unplaced: dict[str, Mapping[str, Digest]] = {}
        self._above: dict[str, frozenset[tuple[str, str]]] = {}

    def add(self, task: Task, key: Key, outputs: Mapping[str, Digest]) -> None:
        self._misses[task.name] = task, key
        if (task.name, key, self._purpose) not in self._orders.wants:
            self._unplaced[task.name] = outputs

    @property
    def is_busy(self) -> bool:
        return bool(self._misses) and not self._session.cancel.is_set()

    def advance(self) -> Iterator[Ended]:
        ended = [*self._place(), *self._collect()]
        if not ended:
            self._orders.wait()
        for each in ended:
            del self._misses[each.task.task]
            yield each

    def unstarted(self) -> Iterator[TaskRun]:
        for task, key in self._misses.values():
            want = self._orders.wants.get((task.name, key, self._purpose))
            yield untested(task, key, want.reasons if want else (), "canceled")

    def close(self) -> None: ...

    def _place(self) -> Iterator[Ended]:
        """Yields those that need no job after all."""
        ready = split_by_order(
            (self._tasks[name] for name in self._unplaced), self._misses.keys() - self._unplaced.keys()
        )[0]
        orders = []
        for name in ready:
            (task, key), outputs = self._misses[name], self._unplaced.pop(name)
            reasons = self._lookup.reasons(task, key, outputs)
            if refused := self._refusal(task, key, reasons):
                yield Ended(refused)
            else:
                orders.append(self._order(task, outputs, reasons))
        if not orders:
            return
        with self._orders.hub.db.transaction():
            # A job for one of these keys may have ended since they were looked up.
            hits = self._lookup.results([self._misses[order.want.task] for order in orders])
            self._orders.place([order for order in orders if order.want.task not in hits])
        for _, _, want in orders:
            if want.task in hits:
                yield Ended(reuse(self._tasks[want.task], want.key, hits[want.task], "joined", want.reasons))

    def _refusal(self, task: Task, key: Key, reasons: tuple[Reason, ...]) -> TaskRun | None:
        change, limits = self._orders.change, self._orders.hub.config.limits[self._orders.run.lane]
        if task.recipe.level == "open" and self._orders.run.request.kind == "breakage":
            return untested(task, key, reasons, "machine", "an open task is not run unasked")
        if task.recipe.secrets and change.kind == "release":
            return untested(task, key, reasons, "never_ran", "it has secrets, which could end up in what is delivered")
        if task.recipe.secrets and (not change.gets_secrets or self._purpose != "task"):
            why = "it has secrets, which are never released before a merge; keep it to a post_merge check"
            return untested(task, key, reasons, "never_ran", why)
        ended = "SELECT 1 FROM run_tasks WHERE run = ? AND task = ? AND key != ?"
        if task.recipe.level == "open" and self._orders.hub.db.value(ended, self._orders.run.number, task.name, key):
            return untested(task, key, reasons, "machine", f"what it ran on has been withdrawn; {NOT_UNASKED}")
        if task.needs.host_paths is not None and change.tier in self._orders.hub.config.vm.required:
            return untested(task, key, reasons, "machine", f"{NO_HOST_IN_VM}; the {change.tier} tier requires one")
        if never_fits(_size(task.recipe), limits):
            why = f"it is larger than the cap of the {self._orders.run.lane} lane, which is {limits.cap} vCPUs"
            return untested(task, key, reasons, "machine", why)
        return None

    def _order(self, task: Task, outputs: Mapping[str, Digest], reasons: tuple[Reason, ...]) -> jobs.Order:
        project = self._project
        manifest = project.manifest(task, [outputs[dep] for dep in task.deps])
        work = Work(manifest, project.environment(task), task.kind, project.tree)
        job, text, want = self._orders.order(task.name, work, self._purpose, [t for _, t in task.inputs.generated])
        above = self._secrets_above(task)
        job = job._replace(
            is_joinable=self._lookup.may_reuse(task), spec=job.spec._replace(secrets_above=tuple(sorted(above)))
        )
        if above or task.recipe.secrets:
            job = job._replace(scope=self._orders.run.id)
        if (rebuilds := self._orders.run.request.rebuilds) is not None:
            job = job._replace(spec=job.spec._replace(purpose="repeat"), avoids=rebuilds.get(task.name, ""))
        urgency, path = by_reasons(self._priorities(len(self._tasks))[task.name], reasons)
        return jobs.Order(job, text, want._replace(reasons=reasons, rank=urgency * _URGENCY + path))

    def _secrets_above(self, task: Task) -> frozenset[tuple[str, str]]:
        if len(self._above) < len(self._tasks):
            emitted: frozenset[tuple[str, str]] = frozenset()
            for name, each in self._tasks.items():
                # An emitter may have written a secret into the tasks that it defines.
                found = frozenset() if name in self._project.definitions.tasks else emitted
                for dep in each.deps:
                    found = found.union(self._above[dep], ((dep, secret) for secret in self._tasks[dep].recipe.secrets))
                self._above[name] = found
                if each.recipe.emits:
                    emitted = emitted.union(found, ((name, secret) for secret in each.recipe.secrets))
        return self._above[task.name]

    def _collect(self) -> Iterator[Ended]:
        for (name, key), job in self._orders.finished(self._purpose).items():
            if name not in self._misses or self._misses[name][1] != key:
                continue
            if (name, key, self._purpose) not in self._orders.wants:  # placed by another server, meanwhile
                continue
            task, outcome = self._tasks[name], job.outcome or Outcome()
            reasons = self._orders.wants[name, key, self._purpose].reasons
            if outcome.lost_inputs or not self._orders.is_replayed:
                self._orders.drop(name, key, self._purpose)
            if outcome.lost_inputs and self._orders.is_replayed:
                # The results that it stood on have been withdrawn, so the next look makes them again.
                jobs.wake_run(self._orders.hub, self._orders.run)
                raise Waiting
            if execution := self._orders.execution_of(job):
                is_own = (outcome.run, outcome.task) == (self._orders.run.id, name)
                yield Ended(executed(task, execution, "ran" if is_own else "joined", outcome.flaky, reasons))
            else:
                yield Ended(untested(task, key, reasons, "machine", outcome.failure), lost_inputs=outcome.lost_inputs)


class ServedTrials:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders

    def search(self, task: Task, work: Work, search: Search) -> list[str]:
        if self._orders.change.kind == "protected" and any(job.scope for job in self._jobs_for(work)):
            return []  # its dependencies' outputs may hold a secret
        job, text, want = self._orders.order(task.name, work, "search", [t for _, t in task.inputs.generated])
        if want[1:4] not in self._orders.wants:
            # The finder's own count starts again with each replay.
            if sum(purpose == "search" for _, _, purpose in self._orders.wants) >= MAX_TASKS:
                raise MachineError("limit", f"a run looks into at most {MAX_TASKS} failures", "")
            described = self._orders.put(search.encode())
            job = job._replace(spec=job.spec._replace(purpose="search", search=described))
            self._orders.place([jobs.Order(job, text, want)])
        outcome = self._ended(want).outcome or Outcome()
        if outcome.failure:
            raise MachineError("machine", outcome.failure, "")
        return list(outcome.found)

    def repeat(self, task: str, work: Work, stored: Execution) -> Execution:
        origin, like = self._orders.sources[stored.id]
        job, text, want = self._orders.order(task, work, "repeat")
        spec = like.spec._replace(purpose="repeat")
        job = job._replace(tier=origin.tier, change=like.change, host=like.host, spec=spec)
        self._orders.place([jobs.Order(job, text, want)])
        job = self._ended(want)
        self._orders.drop(*want[1:4])
        if execution := self._orders.execution_of(job):
            return execution
        raise MachineError("machine", (job.outcome or Outcome()).failure or "the machine failed", "")

    def close(self) -> None: ...

    def _jobs_for(self, work: Work) -> list[Job]:
        used = "execution IN (SELECT execution FROM run_tasks WHERE run = ? AND key = ?)"
        return JOBS.select(self._orders.hub.db, used, self._orders.run.number, work.manifest.key)

    def _ended(self, want: Want) -> Job:
        while not (job := self._orders.finished(want.purpose).get((want.task, want.key))):
            self._orders.wait()
        return job


def _size(recipe: Recipe) -> Size:
    return Size(recipe.cpus, recipe.memory, recipe.gpus)
