"""What becomes of tasks: statuses, verdicts, reasons and executions."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from keyrun.model.ids import Digest, Key
from keyrun.model.task import Task

Status = Literal["RUNNING", "PASSED", "FAILED", "SKIPPED", "CANCELED"]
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

LOCAL_TIER = "local"
UNPINNED_REUSE_S = 24 * 3600
"""How long a pass holds that fetched something which no checksum in its inputs pins."""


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

    @property
    def is_reusable(self) -> bool:
        return self.outputs is not None and self.expires_at != self.started_at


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
