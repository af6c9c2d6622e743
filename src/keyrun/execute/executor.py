"""From a manifest to a signed execution. It writes blobs; the caller writes the records."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from keyrun.execute.caches import TaskCaches
from keyrun.execute.host import open_host
from keyrun.execute.log import Log
from keyrun.execute.services import with_services
from keyrun.execute.verdicts import FAILURE_KINDS, Attempt, exit_failure, judge, with_fetches
from keyrun.execute.workspace import CannotStart, WorkspaceBuilder
from keyrun.model import contract
from keyrun.model.environment import Environment
from keyrun.model.errors import MachineError
from keyrun.model.files import File
from keyrun.model.ids import GitId, Key, canonical_json
from keyrun.model.observer import Observer
from keyrun.model.results import LOCAL_TIER, Execution
from keyrun.model.task import Kind
from keyrun.plan.manifest import Manifest
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.protocol import Job
from keyrun.signing.statement import statement
from keyrun.source.files import SourceFiles
from keyrun.store.disk import disk_full
from keyrun.store.signer import local_signer
from keyrun.store.store import Store
from keyrun.store.trees import read_tree
from keyrun.toolchains.install import Installed

if TYPE_CHECKING:
    from keyrun.egress.proxy import Link
    from keyrun.execute.network import Network


@dataclass(frozen=True)
class Work:
    manifest: Manifest
    environment: Environment
    kind: Kind
    tree: GitId | None
    """The tree that the inputs were selected from, if they may still have to be fetched."""


class _Prepared(NamedTuple):
    job: Job
    caches: TaskCaches
    link: "Link | None"


class Executor:
    """`execute` may be called from several threads."""

    def __init__(
        self, store: Store, sources: SourceFiles, new_objects: str, observer: Observer, cancel: threading.Event
    ) -> None:
        self._store = store
        self._sources = sources
        self._new_objects = new_objects
        self._cancel = cancel
        self._signer = local_signer(store, observer)
        self._installer, self._sandbox = open_host(store, observer, cancel)
        self._workspaces = WorkspaceBuilder(store.layers, self._sandbox, sandbox_owner())
        self._network: Network | None = None
        self._opening = threading.Lock()

    def close(self) -> None:
        if self._network:
            self._network.close()
        self._workspaces.close()
        self._sandbox.close()

    def execute(self, work: Work) -> Execution:
        """Raises MachineError if the code could not be tested, and BadBlob if a dependency's outputs are gone."""
        blobs, recipe = self._store.blobs, work.manifest.recipe
        installed = self._installer.install(work.environment)
        inputs = self._inputs(work)
        name = f"x-{os.urandom(8).hex()}"
        log = Log(f"{self._store.scratch}/{name}.log", self._store.settings.log_size)
        started_at, clock = time.time(), time.monotonic()
        try:
            attempts: list[Attempt] = []
            while not attempts or (attempts[-1].may_retry and len(attempts) <= recipe.retries):
                if attempts:
                    log.note(f"trying again ({len(attempts) + 1} of {recipe.retries + 1})")
                attempts.append(self._attempt(work, installed, inputs, log))
                if attempts[-1].message:
                    log.note(attempts[-1].message)
            log_digest = log.store(blobs)
        finally:
            log.close()
        last = attempts[-1]
        outcomes = [attempt.outcome for attempt in attempts if attempt.outcome]
        execution = Execution(
            id=name,
            key=Key(blobs.put(work.manifest.encode())),
            verdict="flaky" if last.verdict == "passed" and len(attempts) > 1 else last.verdict,
            failure_kind=last.failure_kind,
            message=last.message and last.message.encode(errors="backslashreplace").decode(),
            exit_code=last.outcome.exit_code if last.outcome else None,
            attempts=len(attempts),
            started_at=round(started_at, 3),
            duration_s=round(time.monotonic() - clock, 3),
            cpu_s=round(sum((outcome.cpu_s for outcome in outcomes), 0.0), 3),
            peak_memory=max((outcome.peak_memory for outcome in outcomes), default=0),
            limits_enforced=last.outcome.limits_enforced if last.outcome else {},
            environment=blobs.put(work.environment.encode()),
            log=log_digest,
            outputs=last.outputs,
            reports=last.reports,
        )
        if account := last.account:
            listed = blobs.put(canonical_json([fetch._asdict() for fetch in account.fetches]))
            execution = execution._replace(fetches=listed)
            if last.verdict == "passed" and account.reuse_s is not None:
                execution = execution._replace(expires_at=execution.started_at + account.reuse_s)
        return execution._replace(envelope=blobs.put(self._signer.sign(statement(execution, LOCAL_TIER))))

    def attach(self, work: Work, command: Sequence[str], extra_env: dict[str, str], stdout: int) -> int:
        """Runs another command in the task's sandbox. Nothing is stored."""
        installed = self._installer.install(work.environment)
        with ExitStack() as cleanup:
            job = self._prepare(work, installed, self._inputs(work), command, extra_env, cleanup).job
            return self._sandbox.attach(job, stdout)

    def _inputs(self, work: Work) -> list[File]:
        inputs = self._sources.expand(work.manifest.inputs)
        if work.tree:
            self._sources.prefetch(inputs, work.tree)
        self._store.keep_git_objects(self._new_objects, (file.content for file in inputs))
        return inputs

    def _prepare(
        self,
        work: Work,
        installed: Installed,
        inputs: list[File],
        command: Sequence[str],
        extra_env: dict[str, str],
        cleanup: ExitStack,
    ) -> _Prepared:
        blobs, recipe = self._store.blobs, work.manifest.recipe
        deps = [(read_tree(blobs, tree), blobs.contents) for tree in work.manifest.deps]
        folder = f"{self._store.scratch}/task-{os.urandom(6).hex()}"
        argv = with_services(recipe.services, command)
        if argv[0] == "bash" and "PATH" in dict(recipe.env):
            argv = ("/bin/bash", *argv[1:])
        job = Job(
            argv=argv,
            env=installed.env | contract.ENV | {"KEYRUN_CPUS": str(recipe.cpus)},
            workdir=recipe.workdir,
            workspace=self._workspaces.build(folder, recipe, (inputs, self._sources.contents), deps, cleanup),
            root=installed.root,
            toolchain=installed.toolchain,
            host_mounts=installed.host_mounts,
            network=recipe.level == "open",
            timeout_s=recipe.timeout_ms / 1000,
            memory=recipe.memory,
        )
        parts, link = [*deps, (inputs, self._sources.contents)], None
        if recipe.level == "declared":
            job, link = self._open_network().connect(job, work.manifest, parts, cleanup)
        caches = TaskCaches(self._store, self._sandbox, work.manifest, folder, cleanup)
        env = {**job.env, **extra_env, **dict(recipe.env)}
        env |= caches.env(dict(recipe.env), parts)
        return _Prepared(replace(job, env=env, mounts=[*job.mounts, *caches.mounts]), caches, link)

    def _open_network(self) -> "Network":
        with self._opening:
            if self._network is None:
                from keyrun.execute.network import Network

                self._network = Network(self._store, self._sandbox, self._cancel)
            return self._network

    def _attempt(self, work: Work, installed: Installed, inputs: list[File], log: Log) -> Attempt:
        with ExitStack() as cleanup:
            try:
                job, caches, link = self._prepare(work, installed, inputs, work.manifest.recipe.command, {}, cleanup)
            except CannotStart as error:
                return Attempt("code", FAILURE_KINDS[work.kind], str(error))
            outcome = self._sandbox.run(job, log.write, self._cancel)
            if outcome.ending == "canceled":
                return Attempt("canceled", None, "canceled", outcome)
            if outcome.ending == "disk_full":
                raise disk_full(self._store.settings.home)
            failure = exit_failure(outcome, work.manifest.recipe, work.kind, work.environment)
            if not (self._installer.is_intact if failure else self._installer.is_present)(installed):
                self._installer.forget(work.environment)
                message = "its root or toolchain was changed or deleted while it ran"
                raise MachineError("toolchain_changed", message, "Run it again.")
            # What compiled is sound even if a test then failed, and the next try should not compile it again.
            if outcome.ending == "exited":
                caches.keep_new_entries()
            attempt = judge(self._store, job.workspace.files, work.manifest.recipe, work.kind, outcome, failure)
            if link:
                attempt = with_fetches(attempt, link.account(self._cancel, timed_out=outcome.ending == "timeout"), log)
            return attempt
