"""`keyrun explain`: why a task ran or did not, and what its key was made of."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keyrun.local.history import execution_of, find_task
from keyrun.local.session import Session
from keyrun.model.ids import Key
from keyrun.model.results import FailureKind, Isolation, Reason, Source, Status, Verdict
from keyrun.model.times import timestamp
from keyrun.store.blobs import BadBlob


@dataclass(frozen=True)
class ExecutionSummary:
    """For a hit, this is the earlier execution that it reused."""

    id: str
    started_at: str
    duration_s: float
    cpu_s: float
    peak_memory: int
    exit_code: int | None
    attempts: int
    limits_enforced: dict[str, str]
    envelope: Any
    """The signed result, as DSSE. None once it has been evicted."""
    fetches: Any
    """For a declared task, each with `url`, `status`, `sha256`, `size`, `pinned` and `error`. Else None."""
    expires_at: str | None
    """For a pass that is not reused for ever."""
    isolation: Isolation = "namespaces"
    vm_image: str | None = None


@dataclass(frozen=True)
class Explanation:
    run: str
    task: str
    status: Status
    source: Source | None
    key: Key | None
    flaky: bool
    verdict: Verdict
    failure_kind: FailureKind | None
    message: str | None
    reasons: tuple[Reason, ...]
    manifest: Any
    execution: ExecutionSummary | None


def explain(session: Session, name: str, run_id: str | None) -> Explanation:
    run, task = find_task(session, name, run_id)
    read = session.store.blobs.read
    summary = None
    if execution := execution_of(session, task):
        summary = ExecutionSummary(
            id=execution.id,
            started_at=timestamp(execution.started_at),
            duration_s=execution.duration_s,
            cpu_s=execution.cpu_s,
            peak_memory=execution.peak_memory,
            exit_code=execution.exit_code,
            attempts=execution.attempts,
            limits_enforced=execution.limits_enforced,
            envelope=_document(read, execution.envelope),
            fetches=_document(read, execution.fetches),
            expires_at=timestamp(execution.expires_at) if execution.expires_at else None,
            isolation=execution.isolation,
            vm_image=execution.vm_image,
        )
    return Explanation(
        run=run.id,
        task=task.task,
        status=task.status,
        source=task.source,
        key=task.key,
        flaky=task.flaky,
        verdict=task.verdict,
        failure_kind=task.failure_kind,
        message=task.message,
        reasons=task.reasons,
        manifest=_document(read, task.key),
        execution=summary,
    )


def _document(read: Callable[[str], bytes], digest: str | None) -> Any:
    try:
        return json.loads(read(digest)) if digest else None
    except BadBlob:
        return None
