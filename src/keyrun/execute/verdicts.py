"""How one attempt of a task ended, and whose fault that is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from keyrun.execute import outputs
from keyrun.execute.log import Log
from keyrun.model import contract
from keyrun.model.environment import Environment
from keyrun.model.ids import Digest
from keyrun.model.results import GUEST_FAILED, FailureKind, Verdict
from keyrun.model.task import Kind, Recipe
from keyrun.model.units import format_duration, format_size
from keyrun.sandbox.protocol import NOT_EXECUTABLE, NOT_FOUND, GuestFailed, Outcome
from keyrun.sandbox.returns import BadOutput
from keyrun.store.blobs import Blobs
from keyrun.store.store import Store
from keyrun.store.trees import differing_files

if TYPE_CHECKING:
    from keyrun.egress.ledger import Account

Failure = tuple[FailureKind, str]

FAILURE_KINDS: dict[Kind, FailureKind] = {"build": "BUILD", "test": "TEST", "lint": "LINT"}


@dataclass(frozen=True)
class Attempt:
    verdict: Verdict
    failure_kind: FailureKind | None = None
    message: str | None = None
    outcome: Outcome | None = None
    outputs: Digest | None = None
    reports: Digest | None = None
    account: "Account | None" = None
    lost_guest: GuestFailed | None = None

    @property
    def may_retry(self) -> bool:
        return self.verdict == "code" and self.outcome is not None


def exit_failure(outcome: Outcome, recipe: Recipe, kind: Kind, environment: Environment) -> Failure | None:
    failed = FAILURE_KINDS[kind]
    if outcome.ending == "timeout":
        return "TIMEOUT", f"it ran past its timeout of {format_duration(recipe.timeout_ms / 1000)}"
    if outcome.ending == "too_slow":
        return "MACHINE", f"{GUEST_FAILED}: under emulation, the task was still computing long after its timeout"
    if outcome.ending == "out_of_memory":
        return "OUT_OF_MEMORY", f"it needed more than its memory of {format_size(recipe.memory)}"
    if outcome.exit_code == 0:
        return None
    if outcome.hit_process_limit:
        return failed, f"it reached the limit of {contract.MAX_PROCESSES} processes and threads"
    if outcome.exit_code in recipe.machine_exit_codes:
        return "MACHINE", f"exit status {outcome.exit_code}: the machine failed, so the code was not tested"
    if outcome.exit_code == NOT_FOUND and environment.root.kind == "oci" and recipe.command[0] == "bash":
        return failed, "exit status 127: a command was not found; if the image has no bash, give a list of arguments"
    if outcome.exit_code == NOT_FOUND:
        return failed, "exit status 127: a command was not found; add it to the task's toolchains or inputs"
    if outcome.exit_code == NOT_EXECUTABLE:
        return failed, "exit status 126: a command could not be executed; check its executable bit in git"
    return failed, f"exit status {outcome.exit_code}"


def judge(store: Store, files: str, recipe: Recipe, kind: Kind, outcome: Outcome, failure: Failure | None) -> Attempt:
    """Takes the reports into the store, and the outputs if it passed."""
    blobs, max_size = store.blobs, store.settings.output_size
    reports = None
    try:
        if written := sorted(set(recipe.reports) - set(outputs.missing(files, recipe.reports))):
            reports = outputs.collect(blobs, files, written, max_size)
        if outcome.bad_output:
            raise BadOutput(outcome.bad_output)
        if not failure and (absent := outputs.missing(files, recipe.outputs)):
            failure = "MISSING_OUTPUT", _missing_message(absent, recipe)
        if not failure:
            tree = outputs.collect(blobs, files, recipe.outputs, max_size, may_move=True)
            return Attempt("passed", outcome=outcome, outputs=tree, reports=reports)
    except BadOutput as error:
        failure = failure or (FAILURE_KINDS[kind], str(error))
    return Attempt("machine" if failure[0] == "MACHINE" else "code", *failure, outcome, reports=reports)


def compared(blobs: Blobs, first: Attempt, second: Attempt, kind: Kind) -> Attempt:
    """Of a reproducible task, whose first run passed."""
    if second.verdict == "code":
        return replace(second, message=f"it is not reproducible: it passed, and then failed ({second.message})")
    if not (first.outputs and second.outputs) or first.outputs == second.outputs:
        return second
    files = differing_files(blobs, first.outputs, second.outputs)
    listed = ", ".join(f'"{path}"' for path in files[:10]) + (f" and {len(files) - 10} more" if files[10:] else "")
    message = f"it is not reproducible: a second run wrote {listed} differently"
    return replace(second, verdict="code", failure_kind=FAILURE_KINDS[kind], message=message, outputs=None)


def with_fetches(attempt: Attempt, account: "Account", log: Log) -> Attempt:
    for note in account.notes:
        log.note(note)
    if attempt.verdict == "passed" and account.reuse_s == 0:
        log.note("it passed although a fetch failed, so the pass will not be reused")
    if attempt.verdict == "code" and account.outage:
        message = f"a fetch failed, so the code was not tested: {account.outage}"
        attempt = replace(attempt, verdict="machine", failure_kind="MACHINE", message=message)
    return replace(attempt, account=account)


def _missing_message(absent: Sequence[str], recipe: Recipe) -> str:
    listed = ", ".join(f'"{path}"' for path in absent)
    hint = "; outputs are named from the repository's root, not from workdir" if recipe.workdir else ""
    return f"it did not write {listed}{hint}"
