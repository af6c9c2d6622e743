"""From a manifest to a signed execution. It writes blobs; the caller writes the records."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from keyrun.diagnose.findings import Findings, encode
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.undeclared import Trial
from keyrun.execute import outputs
from keyrun.execute.findings import findings_of, sources_of
from keyrun.execute.log import Log
from keyrun.execute.preparing import Preparer
from keyrun.execute.sandboxes import Sandboxes
from keyrun.execute.terms import Terms
from keyrun.execute.tries import Tries
from keyrun.execute.verdicts import FAILURE_KINDS, Attempt, compared, exit_failure, judge, with_fetches
from keyrun.execute.workspace import CannotStart
from keyrun.model.environment import ANY_GPU, Environment
from keyrun.model.errors import MachineError
from keyrun.model.files import File
from keyrun.model.ids import GitId, Key, canonical_json
from keyrun.model.observer import Observer
from keyrun.model.results import Execution
from keyrun.model.task import Kind
from keyrun.plan.manifest import Manifest
from keyrun.sandbox.protocol import GuestFailed, Job, Outcome, Sandbox
from keyrun.signing.statement import statement
from keyrun.source.files import SourceFiles
from keyrun.store.disk import disk_full
from keyrun.store.signer import local_signer
from keyrun.store.store import Store
from keyrun.toolchains.install import Installed

if TYPE_CHECKING:
    from keyrun.sandbox.vm.pool import Pool

_ON_THIS_MACHINE = Terms()


@dataclass(frozen=True)
class Work:
    manifest: Manifest
    environment: Environment
    kind: Kind
    tree: GitId | None
    """The tree that the inputs were selected from, if they may still have to be fetched."""
    uses_caches: bool = True


class Executor:
    """`execute` may be called from several threads."""

    def __init__(
        self,
        store: Store,
        sources: SourceFiles,
        new_objects: str,
        observer: Observer,
        cancel: threading.Event,
        pool: "Callable[[], Pool] | None" = None,
        *,
        has_logins: bool = True,
    ) -> None:
        self._store = store
        self._sources = sources
        self._new_objects = new_objects
        self._cancel = cancel
        self._signer = local_signer(store, observer)
        self._sandboxes = Sandboxes(store, observer, cancel, pool)
        self._installer = self._sandboxes.installer
        self._preparer = Preparer(store, sources, self._sandboxes, cancel, has_logins=has_logins)

    def close(self) -> None:
        self._preparer.close()
        self._sandboxes.close()

    def install(self, work: Work) -> None:
        """Ahead of `execute`, which does it too."""
        self._installer.install(work.environment)

    def execute(self, work: Work, terms: Terms = _ON_THIS_MACHINE) -> Execution:
        """Raises MachineError if the code could not be tested, and BadBlob if a dependency's outputs are gone."""
        blobs, recipe = self._store.blobs, work.manifest.recipe
        terms = replace(terms, isolation=self._sandboxes.isolation_for(work.manifest, terms.isolation))
        installed = self._installer.install(work.environment)
        inputs = self._inputs(work)
        name = f"x-{os.urandom(8).hex()}"
        started_at, clock = time.time(), time.monotonic()
        with closing(self._new_log(terms.masked)) as log:
            log.listener = terms.on_log
            made = Tries(
                recipe, log, partial(self._attempt, work, installed, inputs, log, terms), terms.on_failing_test
            )
            made.make(partial(self._confirmed, work, log))
            attempts, scanners = made.attempts, made.scanners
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
            isolation=terms.isolation or "namespaces",
            vm_image=last.outcome.vm_image if last.outcome else last.lost_guest.image if last.lost_guest else None,
        )
        if account := last.account:
            listed = blobs.put(canonical_json([fetch._asdict() for fetch in account.fetches]))
            execution = execution._replace(fetches=listed)
            if last.verdict == "passed" and account.reuse_s is not None:
                execution = execution._replace(expires_at=execution.started_at + account.reuse_s)
        is_doubtful = work.manifest.environment.gpu == ANY_GPU or (last.outcome and last.outcome.was_overdue)
        if last.verdict == "passed" and is_doubtful:
            execution = execution._replace(expires_at=execution.started_at)
        claims = statement(execution, terms.origin, is_mixed_host=terms.is_mixed_host)
        return execution._replace(envelope=blobs.put((terms.signer or self._signer).sign(claims)))

    def attach(self, work: Work, command: Sequence[str], extra_env: dict[str, str], stdout: int, terms: Terms) -> int:
        """Runs another command in the task's sandbox. Nothing is stored."""
        installed = self._installer.install(work.environment)
        with ExitStack() as cleanup:
            prepared = self._preparer.prepare(
                work.manifest,
                installed,
                self._inputs(work),
                command,
                extra_env,
                terms,
                cleanup,
                uses_caches=work.uses_caches,
            )
            return prepared.sandbox.attach(prepared.job, stdout)

    def try_with(self, work: Work, added: Sequence[File], terms: Terms = _ON_THIS_MACHINE) -> Trial:
        """Runs the task with more inputs. Nothing is stored, and no cache is added to."""
        recipe, installed, inputs = work.manifest.recipe, self._installer.install(work.environment), self._inputs(work)
        scanner = Scanner()
        with closing(self._new_log()) as log, ExitStack() as cleanup:
            log.follower = scanner.feed
            try:
                sandbox, job, _, _ = self._preparer.prepare(
                    work.manifest,
                    installed,
                    inputs,
                    recipe.command,
                    {},
                    terms,
                    cleanup,
                    added,
                    uses_caches=work.uses_caches,
                )
            except CannotStart:
                return Trial(Findings(passed=False), frozenset())
            outcome = self._run(sandbox, job, log, terms)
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

    def _confirmed(self, work: Work, log: Log, first: Attempt, again: Callable[[], Attempt]) -> Attempt:
        if work.manifest.recipe.level != "reproducible" or not first.outputs:
            return first
        log.note("running it once more, to see whether it is reproducible")
        if work.manifest.recipe.outputs:
            self._let_the_clock_move(time.time())
        return compared(self._store.blobs, first, again(), work.kind)

    def _run(self, sandbox: Sandbox, job: Job, log: Log, terms: Terms) -> Outcome:
        terms.on_command(True)
        try:
            return sandbox.run(job, log.write, terms.cancel or self._cancel)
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

    def _attempt(
        self, work: Work, installed: Installed, inputs: list[File], log: Log, terms: Terms, suspect: str | None
    ) -> Attempt:
        with ExitStack() as cleanup:
            try:
                sandbox, job, caches, link = self._preparer.prepare(
                    work.manifest,
                    installed,
                    inputs,
                    work.manifest.recipe.command,
                    {},
                    terms,
                    cleanup,
                    uses_caches=work.uses_caches,
                )
                outcome = self._run(sandbox, replace(job, suspect_image=suspect), log, terms)
            except CannotStart as error:
                return Attempt("code", FAILURE_KINDS[work.kind], str(error))
            except GuestFailed as lost:
                return Attempt("machine", "MACHINE", lost.message, lost_guest=lost)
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
                attempt = with_fetches(
                    attempt, link.account(terms.cancel or self._cancel, timed_out=outcome.ending == "timeout"), log
                )
            return attempt
