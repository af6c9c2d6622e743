"""The engine's session on a server: a mirror in place of a checkout, and workers in place of this machine."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache, cached_property, partial

from keyrun.ci.backlog import Orders, ServedBacklog, ServedTrials
from keyrun.ci.hub import Hub
from keyrun.ci.large_files import large_file
from keyrun.ci.mirror import Mirror, opened
from keyrun.ci.rows import REPOS, RUNS, WORKERS, Change, Repo, RunRow
from keyrun.ci.shared_work import shared_work
from keyrun.define.apart import Apart
from keyrun.define.load import Loader
from keyrun.define.tree import Surroundings
from keyrun.local.backlog import Backlog
from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.local.trials import Trials
from keyrun.model.environment import ANY_GPU
from keyrun.model.errors import DefinitionError
from keyrun.model.files import is_within
from keyrun.model.ids import Digest, GitId
from keyrun.model.observer import Observer
from keyrun.model.task import Task
from keyrun.model.trust import Origin
from keyrun.plan.manifest import Manifest
from keyrun.source.files import SourceFiles
from keyrun.source.objects import Objects
from keyrun.source.repository import Repository
from keyrun.store.store import Store
from keyrun.toolchains import host
from keyrun.toolchains.resolve import Resolver

_LATELY_S = 24 * 3600


class Notes(Observer):
    def __init__(self) -> None:
        self.warnings: list[str] = []

    def warning(self, message: str) -> None:
        self.warnings.append(message)


class ServedSession(Session):
    def __init__(self, hub: Hub, store: Store, folder: str, change: Change, run: RunRow | None) -> None:
        self.notes = Notes()
        super().__init__(store, folder, self.notes)
        self._hub = hub
        self._change = change
        self._run = run
        self._host_tools = dict(run.host_tools or {}) if run else {}
        self._apart = Apart(folder, hub.config.read_forks) if change.tier == "untrusted" else None
        self.trusted = {change.base}
        """The repository's own commits. If a fork's limits broke their definitions, nothing would be required of it."""
        self.checkout = change.checkout
        self.clone = history_name(change.origin)
        self.lender = None
        self.shared = shared_work(folder)
        self.loader = Loader(store, self.clone, self.observer, self.shared.evaluated)

    @cached_property
    def repository(self) -> Repository:
        return opened(self.folder)

    @cached_property
    def objects(self) -> Objects:
        os.makedirs(self.new_objects, exist_ok=True)
        return Objects(self.repository, [self.new_objects, self.store.git_objects], self.shared.trees)

    @cached_property
    def sources(self) -> SourceFiles:
        repo = REPOS.get(self._hub.db, self._change.repository)
        return SourceFiles(self.repository, self.objects, partial(large_file, self._hub, repo))

    @cached_property
    def surroundings(self) -> Surroundings:
        own = self.objects, self.sources, self.store.settings.cache, self.loader.memory
        return Surroundings(*own, tuple(self._hub.config.rule_libraries), self._apart_for)

    @cached_property
    def target_checkout(self) -> str:
        target = self._change.target or REPOS.get(self._hub.db, self._change.repository).default_branch
        return self._change._replace(ref=f"refs/heads/{target}").checkout

    @cached_property
    def orders(self) -> Orders:
        assert self._run, "only a run executes tasks"
        return Orders(self._hub, self, self._change, self._run, lambda: self._host_tools[""])

    def encode_own(self, manifest: Manifest) -> bytes:
        return self.shared.encode_own(manifest)

    def resolver(self) -> Resolver:
        return Resolver(self.store.results, self.solve, self._host_fingerprint)

    def gpu_kind(self, platform: str) -> str:
        """Of this tier's workers, the first by name. It holds for the whole run."""
        if (name := f"gpu({platform})") not in self._host_tools:
            query = "platform = ? AND gpus > 0 AND gpu != '' AND is_revoked = 0 AND seen_at > ?"
            seen = WORKERS.select(self._hub.db, query, platform, time.time() - _LATELY_S)
            able = [worker for worker in seen if self._change.tier in worker.keys]
            online = [worker for worker in able if worker.seen_at > time.time() - self._hub.config.lease]
            self._keep_host_tools({name: Digest(min((worker.gpu for worker in online or able), default=ANY_GPU))})
        return self._host_tools[name]

    def describe(self, commit: GitId) -> str:
        """A tag that is pushed later must not change the keys of a run that has begun."""
        if (name := f"describe({commit})") not in self._host_tools:
            if self._run:
                Mirror(self._hub, REPOS.get(self._hub.db, self._change.repository)).fetch_tags()
            self._keep_host_tools({name: Digest(super().describe(commit))})
        return self._host_tools[name]

    def open_backlog(
        self, project: Project, tasks: Mapping[str, Task], lookup: Lookup, observer: Observer, jobs: int | None
    ) -> Backlog:
        return ServedBacklog(self.orders, project, tasks, lookup)

    def open_trials(self) -> Trials:
        return ServedTrials(self.orders)

    def close(self) -> None:
        super().close()
        if self._apart:
            self._apart.close()

    def _apart_for(self, root: GitId) -> Apart | None:
        return self._apart if self._apart and root not in map(self._tree_of, filter(None, self.trusted)) else None

    @cached_property
    def _tree_of(self) -> Callable[[GitId], GitId]:
        return cache(self.objects.tree_of)

    def _host_fingerprint(self, paths: tuple[str, ...]) -> Digest:
        """A run's keys must be the same whichever server looks at it next."""
        for path in paths:
            if not any(is_within(path, allowed.rstrip("/")) for allowed in self._hub.config.host_paths):
                hint = "Ask its operator to add the folder to `host_paths` in keyrun.toml."
                raise DefinitionError("bad_value", f"this server does not let host() mount {path}", hint)
        if (name := f"host({':'.join(paths)})") not in self._host_tools:
            self._keep_host_tools({"": Digest(os.uname().nodename), name: host.fingerprint(paths)})
        return self._host_tools[name]

    def _keep_host_tools(self, found: dict[str, Digest]) -> None:
        self._host_tools = found | self._host_tools
        if self._run:
            RUNS.update(self._hub.db, self._run.id, host_tools=self._host_tools)


def history_name(origin: Origin) -> str:
    """What tests' records are kept under. A fork's must not sway the repository's."""
    return f"{origin.repository} {origin.scope}" if origin.tier == "untrusted" else origin.repository


def origin_of(change: Change, run: RunRow | None) -> Origin:
    """What was built on a secret stays in its run."""
    return change.origin._replace(scope=run.id) if run and change.tier == "protected" else change.origin


@contextmanager
def open_session(hub: Hub, repo: Repo, change: Change, run: RunRow | None = None) -> Iterator[ServedSession]:
    """Whoever reads git objects calls `Mirror.ensure` first."""
    folder = Mirror(hub, repo).folder
    with hub.store(origin_of(change, run)) as store, closing(ServedSession(hub, store, folder, change, run)) as session:
        yield session
