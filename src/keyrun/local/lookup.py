"""Looking keys up in the store, and saying why one is not there. Any doubt is a miss."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cache, cached_property

from keyrun.local.project import Project
from keyrun.model.environment import ANY_GPU
from keyrun.model.ids import Digest, Key
from keyrun.model.results import Reason, Result
from keyrun.model.task import Task
from keyrun.model.trust import WORKER_REVOKED
from keyrun.plan.manifest import Manifest
from keyrun.plan.scheduler import Frontier
from keyrun.store.blobs import BadBlob
from keyrun.store.history import Latest


class Lookup:
    def __init__(
        self, project: Project, rerun: Set[str] = frozenset(), keys_at_base: Callable[[], Mapping[str, Key]] = dict
    ) -> None:
        self._project = project
        self._session = project.session
        self._store = project.session.store
        self._rerun = rerun
        self._keys_at_base = cache(keys_at_base)
        self._lost: dict[Key, Reason] = {}
        self.needs_files = True
        """Whether a server's result counts only once its files are here."""

    @cached_property
    def latest(self) -> dict[str, Latest]:
        """As it stood before this run."""
        return self._store.history.latest(self._session.checkout)

    def may_reuse(self, task: Task) -> bool:
        return task.recipe.level != "open" and task.name not in self._rerun

    def results(self, keyed: Sequence[tuple[Task, Key]]) -> dict[str, Result]:
        """By task name: the hits among these."""
        keyed = [(task, key) for task, key in keyed if self.may_reuse(task)]
        stored = self._store.results.look_up([key for _, key in keyed])
        hits = {
            task.name: stored[key] for task, key in keyed if key in stored and self._is_whole(task, key, stored[key])
        }
        if len(hits) < len(keyed) and (lender := self._session.lender):
            hits |= lender.results([each for each in keyed if each[0].name not in hits], with_files=self.needs_files)
        return hits

    def follow_hits(self, tasks: Mapping[str, Task]) -> tuple[dict[str, Key], dict[str, Digest]]:
        """By task name: every key that is known without running anything, and the hits' outputs."""
        keys: dict[str, Key] = {}
        outputs: dict[str, Digest] = {}
        frontier = Frontier(tasks)
        while names := frontier.take():
            keys.update({name: self._project.key(tasks[name], outputs) for name in names})
            for name, result in self.results([(tasks[name], keys[name]) for name in names]).items():
                outputs[name] = result.outputs
                frontier.passed(name)
        return keys, outputs

    def reasons(self, task: Task, key: Key | None, outputs: Mapping[str, Digest]) -> tuple[Reason, ...]:
        """`key` is None while a dependency is missing from `outputs`."""
        from keyrun.plan.reasons import differences

        reasons = []
        if task.recipe.level == "open":
            reasons.append(Reason("uncached", "open", "open tasks always run"))
        elif task.name in self._rerun:
            reasons.append(Reason("uncached", "rerun", "--rerun was given"))
        elif key and (earlier := self._what_became_of(task, key)):
            reasons.append(earlier)

        deps = {dep: outputs.get(dep) for dep in task.deps}
        latest = self.latest.get(task.name)
        if old := self._last_manifest(task.name, key):
            new = self._project.manifest(task, filter(None, deps.values()))
            reasons += differences(old, new, deps, task.needs.toolchains, self._session.objects)
            return tuple(reasons)
        if not reasons:
            what = "its last manifest is no longer stored" if latest else "it has not run here before"
            reasons.append(Reason("evicted" if latest else "new", task.name, what))
        reasons += [Reason("upstream", dep, "it has to run first") for dep, known in deps.items() if not known]
        return tuple(reasons)

    def _last_manifest(self, name: str, key: Key | None) -> Manifest | None:
        """None if it had this very key."""
        for last_key in self._last_keys(name):
            if last_key == key:
                break
            if last_key and (found := self._manifest(last_key)):
                return found
        return None

    def _last_keys(self, name: str) -> Iterator[Key | None]:
        if latest := self.latest.get(name):
            yield latest.key
            return
        yield self._keys_at_base().get(name)
        if on_target := self._latest_on_target.get(name):  # the base does not know the key of an emitted task
            yield on_target.key

    @cached_property
    def _latest_on_target(self) -> dict[str, Latest]:
        target = self._session.target_checkout
        return self._store.history.latest(target) if target else {}

    def _is_whole(self, task: Task, key: Key, result: Result) -> bool:
        try:
            self._store.check_outputs(result.outputs)
        except BadBlob as error:
            problem = "damaged" if error.damaged else "missing"
            self._session.observer.warning(f'the stored outputs of "{task.name}" are {problem}; it will run again')
            self._lost[key] = Reason("evicted", task.name, f"its stored outputs were {problem}")
            self._store.results.forget(key, result.execution)
            return False
        return True

    def _what_became_of(self, task: Task, key: Key) -> Reason | None:
        if key in self._lost:
            return self._lost[key]
        if why := self._store.results.why_revoked(key):
            return Reason("trust", task.name, why if why == WORKER_REVOKED else f"an audit revoked its result: {why}")
        if self._store.results.passed_only_before_merging(key):
            return Reason("trust", task.name, "it has passed only on the shared tier")
        if task.recipe.gpus and self._project.manifest(task, ()).environment.gpu == ANY_GPU:
            return Reason("uncached", "gpu", "its GPU's model and driver are not known; `keyrun lock --gpu` pins them")
        if task.recipe.level == "declared" and (lapsed := self._lapsed(task, key)):
            return lapsed
        latest = self.latest.get(task.name)
        if latest and latest.key == key:
            failed = latest.failed
        elif execution := self._store.results.latest_verdict(key):
            failed = execution.verdict == "code"
        else:
            return None
        if failed:
            return Reason("failed_before", task.name, "only passes are reused")
        if self._store.results.look_up([key]):  # another run has made it since it missed
            return None
        return self._lapsed(task, key) or Reason("evicted", task.name, "its result is no longer stored")

    def _lapsed(self, task: Task, key: Key) -> Reason | None:
        execution = self._store.results.latest_verdict(key)
        if not execution or execution.verdict == "code" or execution.expires_at is None:
            return None
        if not execution.is_reusable and execution.vm_image and execution.duration_s > task.recipe.timeout_ms / 1000:
            return Reason("uncached", "emulated", "its last pass took longer than its timeout, under emulation")
        if not execution.is_reusable:
            return Reason("uncached", "fetch_failed", "a fetch failed during its last pass")
        if execution.expires_at <= time.time():
            return Reason("uncached", "expired", "its pass is over a day old, and fetched what no lockfile pins")
        return None

    def _manifest(self, key: Key) -> Manifest | None:
        try:
            return Manifest.decode(self._store.blobs.read(key))
        except BadBlob:
            return None
