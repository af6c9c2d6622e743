"""What becomes of tasks: statuses, verdicts, reasons and executions."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from keyrun.model.ids import Digest, Key
from keyrun.model.task import Task
from keyrun.model.units import MIB

Status = Literal["QUEUED", "RUNNING", "HELD", "PASSED", "FAILED", "SKIPPED", "CANCELED"]
UNFINISHED: tuple[Status, ...] = ("QUEUED", "RUNNING", "HELD")
RUN_STATUSES: tuple[Status, ...] = (*UNFINISHED, "PASSED", "FAILED", "CANCELED")
Isolation = Literal["namespaces", "microvm"]
GUEST_FAILED = "its microVM failed"
Source = Literal["hit", "joined", "ran"]
Verdict = Literal["passed", "code", "flaky", "pre_existing", "machine", "never_ran", "canceled"]
FailureKind = Literal[
    "TEST", "BUILD", "LINT", "TIMEOUT", "OUT_OF_MEMORY", "MISSING_OUTPUT", "UNDECLARED_INPUT", "MACHINE"
]
ReasonKind = Literal[
    "new",
    "input",
    "upstream",
    "command",
    "env",
    "toolchain",
    "setting",
    "failed_before",
    "evicted",
    "trust",
    "uncached",
]

UNPINNED_REUSE_S = 24 * 3600
"""How long a pass holds that fetched something which no checksum in its inputs pins."""
LIVE_LOG_SIZE = 16 * MIB
"""How much of a log can be seen before its task has ended."""


class Reason(NamedTuple):
    """Why a task is not a hit."""

    kind: ReasonKind
    name: str
    detail: str = ""


class Fetch(NamedTuple):
    """One thing that a declared task asked the proxy for."""

    url: str
    """As the task asked for it, without credentials."""
    status: int
    sha256: Digest | None
    size: int
    pinned: bool
    error: str | None = None


class Execution(NamedTuple):
    """One key carried out once, with its retries."""

    id: str
    key: Key
    verdict: Verdict
    failure_kind: FailureKind | None
    message: str | None
    """Why it did not pass, in the host's words."""
    exit_code: int | None
    attempts: int
    started_at: float
    duration_s: float
    cpu_s: float
    peak_memory: int
    limits_enforced: dict[str, str]
    """For time, memory and processes: the means that enforced the limit."""
    environment: Digest
    log: Digest
    outputs: Digest | None
    reports: Digest | None
    envelope: Digest | None = None
    fetches: Digest | None = None
    """For a declared task: the list of its last attempt's fetches, as JSON."""
    expires_at: float | None = None
    """When a pass stops being reused. None is never, and its start means that it is not reused at all."""
    findings: Digest | None = None
    """What each try's log and reports showed, as JSON. None for a pass that showed nothing."""
    isolation: Isolation = "namespaces"
    vm_image: str | None = None

    @property
    def has_lost_its_guest(self) -> bool:
        """It has then been tried once more already, unless it is open."""
        return self.verdict == "machine" and (self.message or "").startswith(GUEST_FAILED)

    @property
    def is_reusable(self) -> bool:
        return self.outputs is not None and self.expires_at != self.started_at

    @property
    def blobs(self) -> list[Digest]:
        """All but its trees."""
        named = (Digest(self.key), self.environment, self.log, self.envelope, self.fetches, self.findings)
        return list(filter(None, named))

    @property
    def trees(self) -> list[Digest]:
        return list(filter(None, (self.outputs, self.reports)))


class Result(NamedTuple):
    """A pass that may be reused."""

    execution: str
    outputs: Digest
    flaky: bool


class TaskRun(NamedTuple):
    """One task's part in one run."""

    task: str
    kind: str
    status: Status
    source: Source | None
    key: Key | None
    flaky: bool
    reasons: tuple[Reason, ...]
    verdict: Verdict
    failure_kind: FailureKind | None = None
    message: str | None = None
    execution: str | None = None
    outputs: Digest | None = None
    duration_s: float | None = None


class ActiveTask(NamedTuple):
    task: str
    status: Status
    detail: str
    """The worker that has it, or what it waits for."""
    reasons: tuple[Reason, ...]


class Blame(NamedTuple):
    """What a run found out about one of its failures."""

    pre_existing: Sequence[str] = ()
    quarantined: Sequence[str] = ()
    """Both are IDs of tests."""
    undeclared_inputs: Sequence[str] = ()
    line_to_add: str = ""
    hint: str = ""


def reuse(task: Task, key: Key, result: Result, source: Source, reasons: tuple[Reason, ...] = ()) -> TaskRun:
    execution, outputs, flaky = result
    verdict: Verdict = "flaky" if flaky else "passed"
    return TaskRun(task.name, task.kind, "PASSED", source, key, flaky, reasons, verdict, None, None, execution, outputs)


_STATUSES: dict[str, Status] = {"passed": "PASSED", "flaky": "PASSED", "canceled": "CANCELED"}


def executed(task: Task, execution: Execution, source: Source, flaky: bool, reasons: tuple[Reason, ...]) -> TaskRun:
    return TaskRun(
        task=task.name,
        kind=task.kind,
        status=_STATUSES.get(execution.verdict, "FAILED"),
        source=source,
        key=execution.key,
        flaky=flaky,
        reasons=reasons,
        verdict="flaky" if flaky and execution.verdict in ("passed", "code") else execution.verdict,
        failure_kind=execution.failure_kind,
        message=execution.message,
        execution=execution.id,
        outputs=execution.outputs,
        duration_s=execution.duration_s,
    )


def untested(task: Task, key: Key, reasons: tuple[Reason, ...], verdict: Verdict, why: str | None = None) -> TaskRun:
    """The verdict is `canceled`, `never_ran` or `machine`."""
    if verdict == "machine":
        return TaskRun(task.name, task.kind, "FAILED", None, key, False, reasons, verdict, "MACHINE", why)
    status: Status = "CANCELED" if verdict == "canceled" else "SKIPPED"
    return TaskRun(task.name, task.kind, status, None, key, False, reasons, verdict, None, why)


def exit_status(status: Status, tasks: Sequence[TaskRun]) -> int:
    if status == "FAILED":
        verdicts = {task.verdict for task in tasks if task.status == "FAILED"}
        # With no failure, a task was refused its secrets.
        return 1 if verdicts - {"machine"} else 3 if verdicts else 2
    return {"PASSED": 0, "HELD": 4}.get(status, 130)


def count(tasks: Sequence[TaskRun]) -> dict[str, int]:
    sources, statuses = Counter(task.source for task in tasks), Counter(task.status for task in tasks)
    return {
        "tasks": len(tasks),
        "hit": sources["hit"],
        "joined": sources["joined"],
        "ran": sources["ran"],
        "failed": statuses["FAILED"],
        "skipped": statuses["SKIPPED"],
        "canceled": statuses["CANCELED"],
    }
