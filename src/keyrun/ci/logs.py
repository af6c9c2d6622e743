"""A task's log on a server: as it stands, or followed until the task ends."""

from collections.abc import Iterator

from keyrun.ci.hub import Hub
from keyrun.ci.questions import about
from keyrun.ci.rows import RunRow
from keyrun.local.logs import Lines, LogPage, between, log_bytes, page_of
from keyrun.model.errors import KeyrunError
from keyrun.model.results import UNFINISHED

_STARTED_OVER = b"\nkeyrun: its machine failed, so it starts over\n"
_LIVE = """SELECT leases.id FROM wants JOIN leases ON leases.job = wants.job
           WHERE wants.run = ? AND wants.task = ? AND purpose = 'task' AND ending IS NULL"""
_STOPPING = """SELECT leases.id FROM leases JOIN jobs ON jobs.id = leases.job
               JOIN run_tasks t ON t.run = ? AND t.task = leases.task AND t.key = jobs.key
               WHERE leases.run = ? AND leases.task = ? AND ending IS NULL AND t.status = 'CANCELED'"""


def live(hub: Hub, run: RunRow, task: str) -> bytes | None:
    """None unless a worker has the task."""
    lease = hub.db.value(_LIVE, run.id, task) or hub.db.value(_STOPPING, run.number, run.id, task)
    return _written(hub, lease, 0) if lease else None


def so_far(hub: Hub, run: RunRow, task: str, lines: Lines) -> Iterator[bytes]:
    if (written := live(hub, run, task)) is not None:
        return between([written], lines)
    with about(hub, run) as session:
        return log_bytes(session, task, run.id, lines)[1]


def page(hub: Hub, run: RunRow, task: str, lines: Lines, size: int) -> LogPage:
    return page_of(run.id, task, so_far(hub, run, task, lines), lines, size)


def is_to_come(hub: Hub, run: RunRow, task: str) -> bool:
    is_unfinished = hub.db.value("SELECT status FROM runs WHERE id = ?", run.id) in UNFINISHED
    return is_unfinished and not hub.db.value("SELECT 1 FROM run_tasks WHERE run = ? AND task = ?", run.number, task)


def followed(hub: Hub, run: RunRow, task: str) -> Iterator[bytes]:
    """It never waits. An empty piece means that there is nothing new yet."""
    lease, sent = None, 0
    while is_to_come(hub, run, task):
        current = hub.db.value(_LIVE, run.id, task)
        if current and current != lease:
            yield _STARTED_OVER if sent else b""
            lease, sent = current, 0
        new = _written(hub, current, sent) if current else b""
        sent += len(new)
        yield new
    try:
        stored = so_far(hub, run, task, Lines())
    except KeyrunError as error:
        yield f"\nkeyrun: {error.message}\n".encode(errors="replace")
        return
    if sent and hub.db.value("SELECT ending FROM leases WHERE id = ?", lease) != "finished":
        sent = 0
        yield _STARTED_OVER
    for chunk in stored:
        if rest := chunk[sent:]:
            yield rest
        sent = max(0, sent - len(chunk))


def _written(hub: Hub, lease: str, since: int) -> bytes:
    return b"".join(
        hub.db.column("SELECT data FROM live_logs WHERE lease = ? AND start >= ? ORDER BY start", lease, since)
    )
