"""From a manifest to a signed execution. It writes blobs; the caller writes the records."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from keyrun.execute import outputs
from keyrun.execute.host import open_host
from keyrun.execute.log import Log
from keyrun.execute.services import with_services
from keyrun.execute.workspace import CannotStart, WorkspaceBuilder
from keyrun.model import contract
from keyrun.model.environment import Environment
from keyrun.model.errors import MachineError
from keyrun.model.files import File
from keyrun.model.ids import Digest, GitId, Key
from keyrun.model.observer import Observer
from keyrun.model.results import LOCAL_TIER, Execution, FailureKind, Verdict
from keyrun.model.task import Kind, Recipe
from keyrun.model.units import format_duration, format_size
from keyrun.plan.manifest import Manifest
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.protocol import NOT_EXECUTABLE, NOT_FOUND, Job, Outcome
from keyrun.signing.statement import statement
from keyrun.source.files import SourceFiles
from keyrun.store.disk import disk_full
from keyrun.store.signer import local_signer
from keyrun.store.store import Store
from keyrun.store.trees import read_tree
from keyrun.toolchains.install import Installed

_FAILURE_KINDS: dict[Kind, FailureKind] = {"build": "BUILD", "test": "TEST", "lint": "LINT"}


@dataclass(frozen=True)
class Work:
    manifest: Manifest
    environment: Environment
    kind: Kind
    tree: GitId | None
    """The tree that the inputs were selected from, if they may still have to be fetched."""


@dataclass(frozen=True)
class _Attempt:
    verdict: Verdict
    failure_kind: FailureKind | None = None
    message: str | None = None
    outcome: Outcome | None = None
    outputs: Digest | None = None
    reports: Digest | None = None

    @property
    def may_retry(self) -> bool:
        return self.verdict == "code" and self.outcome is not None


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

    def close(self) -> None:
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
            attempts: list[_Attempt] = []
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
        return execution._replace(envelope=blobs.put(self._signer.sign(statement(execution, LOCAL_TIER))))

    def attach(self, work: Work, command: Sequence[str], extra_env: dict[str, str], stdout: int) -> int:
        """Runs another command in the task's sandbox. Nothing is stored."""
        installed = self._installer.install(work.environment)
        with ExitStack() as cleanup:
            job = self._job(work, installed, self._inputs(work), command, extra_env, cleanup)
            return self._sandbox.attach(job, stdout)

    def _inputs(self, work: Work) -> list[File]:
        inputs = self._sources.expand(work.manifest.inputs)
        if work.tree:
            self._sources.prefetch(inputs, work.tree)
        self._store.keep_git_objects(self._new_objects, (file.content for file in inputs))
        return inputs

    def _job(
        self,
        work: Work,
        installed: Installed,
        inputs: list[File],
        command: Sequence[str],
        extra_env: dict[str, str],
        cleanup: ExitStack,
    ) -> Job:
        blobs, recipe = self._store.blobs, work.manifest.recipe
        deps = [(read_tree(blobs, tree), blobs.contents) for tree in work.manifest.deps]
        folder = f"{self._store.scratch}/task-{os.urandom(6).hex()}"
        argv = with_services(recipe.services, command)
        if argv[0] == "bash" and "PATH" in dict(recipe.env):
            argv = ("/bin/bash", *argv[1:])
        return Job(
            argv=argv,
            env=installed.env | contract.ENV | {"KEYRUN_CPUS": str(recipe.cpus)} | extra_env | dict(recipe.env),
            workdir=recipe.workdir,
            workspace=self._workspaces.build(folder, recipe, (inputs, self._sources.contents), deps, cleanup),
            root=installed.root,
            toolchain=installed.toolchain,
            host_mounts=installed.host_mounts,
            network=recipe.level == "open",
            timeout_s=recipe.timeout_ms / 1000,
            memory=recipe.memory,
        )

    def _attempt(self, work: Work, installed: Installed, inputs: list[File], log: Log) -> _Attempt:
        recipe, failed = work.manifest.recipe, _FAILURE_KINDS[work.kind]
        blobs, max_size = self._store.blobs, self._store.settings.output_size
        with ExitStack() as cleanup:
            try:
                job = self._job(work, installed, inputs, recipe.command, {}, cleanup)
            except CannotStart as error:
                return _Attempt("code", failed, str(error))
            outcome = self._sandbox.run(job, log.write, self._cancel)
            if outcome.ending == "canceled":
                return _Attempt("canceled", None, "canceled", outcome)
            if outcome.ending == "disk_full":
                raise disk_full(self._store.settings.home)
            failure = _failure(outcome, work)
            if not (self._installer.is_intact if failure else self._installer.is_present)(installed):
                self._installer.forget(work.environment)
                message = "its root or toolchain was changed or deleted while it ran"
                raise MachineError("toolchain_changed", message, "Run it again.")

            files = job.workspace.files
            reports = None
            try:
                if written := sorted(set(recipe.reports) - set(outputs.missing(files, recipe.reports))):
                    reports = outputs.collect(blobs, files, written, max_size)
                if not failure and (absent := outputs.missing(files, recipe.outputs)):
                    failure = "MISSING_OUTPUT", _missing_message(absent, recipe)
                if not failure:
                    tree = outputs.collect(blobs, files, recipe.outputs, max_size)
                    return _Attempt("passed", outcome=outcome, outputs=tree, reports=reports)
            except outputs.BadOutput as error:
                failure = failure or (failed, str(error))
            return _Attempt("code", *failure, outcome, reports=reports)


def _failure(outcome: Outcome, work: Work) -> tuple[FailureKind, str] | None:
    recipe, failed = work.manifest.recipe, _FAILURE_KINDS[work.kind]
    if outcome.ending == "timeout":
        return "TIMEOUT", f"it ran past its timeout of {format_duration(recipe.timeout_ms / 1000)}"
    if outcome.ending == "out_of_memory":
        return "OUT_OF_MEMORY", f"it needed more than its memory of {format_size(recipe.memory)}"
    if outcome.exit_code == 0:
        return None
    if outcome.hit_process_limit:
        return failed, f"it reached the limit of {contract.MAX_PROCESSES} processes and threads"
    if outcome.exit_code == NOT_FOUND and work.environment.root.kind == "oci" and recipe.command[0] == "bash":
        return failed, "exit status 127: a command was not found; if the image has no bash, give a list of arguments"
    if outcome.exit_code == NOT_FOUND:
        return (failed, "exit status 127: a command was not found; a task has only its root, toolchains and inputs")
    if outcome.exit_code == NOT_EXECUTABLE:
        return failed, "exit status 126: a command could not be executed; check its executable bit in git"
    return failed, f"exit status {outcome.exit_code}"


def _missing_message(absent: Sequence[str], recipe: Recipe) -> str:
    listed = ", ".join(f'"{path}"' for path in absent)
    hint = "; outputs are named from the repository's root, not from workdir" if recipe.workdir else ""
    return f"it did not write {listed}{hint}"
