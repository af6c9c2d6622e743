"""From a manifest to a signed execution. It writes blobs; the caller writes the records."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from keyrun.diagnose.findings import Findings, encode
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.undeclared import Trial
from keyrun.execute import outputs
from keyrun.execute.caches import TaskCaches
from keyrun.execute.findings import findings_of, sources_of
from keyrun.execute.host import open_host
from keyrun.execute.log import Log
from keyrun.execute.services import with_services
from keyrun.execute.terms import Terms
from keyrun.execute.verdicts import FAILURE_KINDS, Attempt, compared, exit_failure, judge, with_fetches
from keyrun.execute.workspace import CannotStart, WorkspaceBuilder
from keyrun.model import contract
from keyrun.model.environment import Environment
from keyrun.model.errors import MachineError
from keyrun.model.files import File
from keyrun.model.ids import GitId, Key, canonical_json
from keyrun.model.observer import Observer
from keyrun.model.results import Execution
from keyrun.model.task import Kind
from keyrun.plan.manifest import Manifest
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.protocol import Job, Outcome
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

_ON_THIS_MACHINE = Terms()


@dataclass(frozen=True)
class Work:
    manifest: Manifest
    environment: Environment
    kind: Kind
    tree: GitId | None
    """The tree that the inputs were selected from, if they may still have to be fetched."""
    uses_caches: bool = True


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

    def install(self, work: Work) -> None:
        """Ahead of `execute`, which does it too."""
        self._installer.install(work.environment)

    def execute(self, work: Work, terms: Terms = _ON_THIS_MACHINE) -> Execution:
        """Raises MachineError if the code could not be tested, and BadBlob if a dependency's outputs are gone."""
        blobs, recipe = self._store.blobs, work.manifest.recipe
        installed = self._installer.install(work.environment)
        inputs = self._inputs(work)
        name = f"x-{os.urandom(8).hex()}"
        started_at, clock = time.time(), time.monotonic()
        with closing(self._new_log(terms.masked)) as log:
            log.listener = terms.on_log
            attempts: list[Attempt] = []
            scanners: list[Scanner] = []
            while not attempts or (attempts[-1].may_retry and len(attempts) <= recipe.retries):
                if attempts:
                    log.note(f"trying again ({len(attempts) + 1} of {recipe.retries + 1})")
                scanners.append(Scanner(scanners[-1].last_line + 1 if scanners else 1, terms.on_failing_test))
                log.follower = scanners[-1].feed
                attempts.append(self._attempt(work, installed, inputs, log, terms))
                if recipe.level == "reproducible" and attempts[-1].outputs:
                    attempts[-1] = self._rebuilt(work, installed, inputs, log, terms, attempts[-1])
                if attempts[-1].message:
                    log.note(attempts[-1].message)
            log.end()
            log_digest, duration_s = log.store(blobs), time.monotonic() - clock
            sources = sources_of(inputs, self._sources.contents, recipe.workdir)
            tries = [
                findings_of(blobs, scanner, log.chunks, attempt.reports, sources, attempt.verdict == "passed", log.mask)
                for scanner, attempt in zip(scanners, attempts, strict=True)
            ]
        is_flaky = len(tries) > 1 or any(test.status == "flaky" for test in tries[0].tests)
        last = attempts[-1]
        outcomes = [attempt.outcome for attempt in attempts if attempt.outcome]
        execution = Execution(
            id=name,
            key=Key(blobs.put(work.manifest.encode())),
            verdict="flaky" if last.verdict == "passed" and is_flaky else last.verdict,
            failure_kind=last.failure_kind,
            message=last.message and log.mask(last.message.encode(errors="backslashreplace")).decode(),
            exit_code=last.outcome.exit_code if last.outcome else None,
            attempts=len(attempts),
            started_at=round(started_at, 3),
            duration_s=round(duration_s, 3),
            cpu_s=round(sum((outcome.cpu_s for outcome in outcomes), 0.0), 3),
            peak_memory=max((outcome.peak_memory for outcome in outcomes), default=0),
            limits_enforced=last.outcome.limits_enforced if last.outcome else {},
            environment=blobs.put(work.environment.encode()),
            log=log_digest,
            outputs=last.outputs,
            reports=last.reports,
            findings=None if tries == [Findings(passed=True)] else blobs.put(encode(tries)),
        )
        if account := last.account:
            listed = blobs.put(canonical_json([fetch._asdict() for fetch in account.fetches]))
            execution = execution._replace(fetches=listed)
            if last.verdict == "passed" and account.reuse_s is not None:
                execution = execution._replace(expires_at=execution.started_at + account.reuse_s)
        claims = statement(execution, terms.origin, is_mixed_host=terms.is_mixed_host)
        return execution._replace(envelope=blobs.put((terms.signer or self._signer).sign(claims)))

    def attach(self, work: Work, command: Sequence[str], extra_env: dict[str, str], stdout: int) -> int:
        """Runs another command in the task's sandbox. Nothing is stored."""
        installed = self._installer.install(work.environment)
        with ExitStack() as cleanup:
            job = self._prepare(work, installed, self._inputs(work), command, extra_env, _ON_THIS_MACHINE, cleanup).job
            return self._sandbox.attach(job, stdout)

    def try_with(self, work: Work, added: Sequence[File], terms: Terms = _ON_THIS_MACHINE) -> Trial:
        """Runs the task with more inputs. Nothing is stored, and no cache is added to."""
        recipe, installed, inputs = work.manifest.recipe, self._installer.install(work.environment), self._inputs(work)
        scanner = Scanner()
        with closing(self._new_log()) as log, ExitStack() as cleanup:
            log.follower = scanner.feed
            try:
                job = self._prepare(work, installed, inputs, recipe.command, {}, terms, cleanup, added).job
            except CannotStart:
                return Trial(Findings(passed=False), frozenset())
            outcome = self._run(job, log, terms)
            if failure := exit_failure(outcome, recipe, work.kind, work.environment):
                log.note(failure[1])
            log.end()
            files = job.workspace.files
            passed = not failure and not outputs.missing(files, recipe.outputs)
            sources = sources_of(inputs, self._sources.contents, recipe.workdir)
            findings = findings_of(self._store.blobs, scanner, log.chunks, None, sources, passed)
            return Trial(findings, frozenset(file.path for file in added if outputs.was_read(files, file.path)))

    def _let_the_clock_move(self, since: float) -> None:
        """Or two runs could agree only because they wrote the same second."""
        self._cancel.wait(max(0, since + 1 - time.time()))

    def _rebuilt(
        self, work: Work, installed: Installed, inputs: list[File], log: Log, terms: Terms, first: Attempt
    ) -> Attempt:
        log.note("running it once more, to see whether it is reproducible")
        if work.manifest.recipe.outputs:
            self._let_the_clock_move(time.time())
        return compared(self._store.blobs, first, self._attempt(work, installed, inputs, log, terms), work.kind)

    def _run(self, job: Job, log: Log, terms: Terms) -> Outcome:
        terms.on_command(True)
        try:
            return self._sandbox.run(job, log.write, terms.cancel or self._cancel)
        finally:
            terms.on_command(False)
            log.flush()

    def _new_log(self, masked: Sequence[str] = ()) -> Log:
        return Log(f"{self._store.scratch}/{os.urandom(8).hex()}.log", self._store.settings.log_size, masked)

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
        terms: Terms,
        cleanup: ExitStack,
        added: Sequence[File] = (),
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
            workspace=self._workspaces.build(folder, recipe, (inputs, self._sources.contents), deps, cleanup, added),
            root=installed.root,
            toolchain=installed.toolchain,
            host_mounts=installed.host_mounts,
            network=recipe.level == "open",
            timeout_s=recipe.timeout_ms / 1000,
            memory=recipe.memory,
        )
        if recipe.gpus:
            from keyrun.execute.gpus import take_gpus
            from keyrun.sandbox.gpus import host_gpus

            cancel = terms.cancel or self._cancel
            job = replace(job, gpus=take_gpus(recipe.gpus, host_gpus(), self._store.settings.cache, cancel, cleanup))
        parts, link = [*deps, (inputs, self._sources.contents)], None
        if recipe.level == "declared":
            job, link = self._open_network().connect(job, work.manifest, parts, cleanup)
        wanted = work.uses_caches and recipe.level != "reproducible"
        caches = TaskCaches(self._store, self._sandbox, work.manifest, folder, cleanup, terms.origin, wanted=wanted)
        env = {**job.env, **extra_env, **dict(recipe.env)}
        env |= caches.env(dict(recipe.env), parts)
        return _Prepared(
            replace(job, env=env, secrets=terms.secrets, mounts=[*job.mounts, *caches.mounts]), caches, link
        )

    def _open_network(self) -> "Network":
        with self._opening:
            if self._network is None:
                from keyrun.execute.network import Network

                self._network = Network(self._store, self._sandbox, self._cancel)
            return self._network

    def _attempt(self, work: Work, installed: Installed, inputs: list[File], log: Log, terms: Terms) -> Attempt:
        with ExitStack() as cleanup:
            try:
                job, caches, link = self._prepare(
                    work, installed, inputs, work.manifest.recipe.command, {}, terms, cleanup
                )
            except CannotStart as error:
                return Attempt("code", FAILURE_KINDS[work.kind], str(error))
            outcome = self._run(job, log, terms)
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
            if outcome.ending == "exited" and terms.origin.tier in ("local", "protected") and not terms.origin.scope:
                caches.keep_new_entries()
            attempt = judge(self._store, job.workspace.files, work.manifest.recipe, work.kind, outcome, failure)
            if link:
                attempt = with_fetches(
                    attempt, link.account(terms.cancel or self._cancel, timed_out=outcome.ending == "timeout"), log
                )
            return attempt
