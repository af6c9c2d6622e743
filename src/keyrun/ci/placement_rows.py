"""The record of a request to move jobs, and how it is shown."""

import json
import time
from typing import NamedTuple

from keyrun.ci.hub import Hub
from keyrun.db.server import Database
from keyrun.db.table import Table
from keyrun.insights.placement.values import (
    WATCHED_JOBS,
    Alert,
    Event,
    Objection,
    PlacementRequest,
    Preview,
    Status,
    VariableChange,
    WatchedJob,
    WholeRequest,
)
from keyrun.model.plain import plain, revive
from keyrun.model.times import DAY_S, timestamp
from keyrun.model.wording import counted

APPROVAL_S = 3600
ALERT_S = 7 * DAY_S
IS_OPEN = "state IN ('requested', 'approved')"


class PlacementRow(NamedTuple):
    id: str
    repository: str
    source: str
    state: Status
    """Never `expired`, which follows from the time."""
    change: VariableChange
    summary: str
    reason: str | None
    reverts: str | None
    requester: str
    """The ID of a token or a person."""
    requested_by: str
    requested_at: float
    approved_by: str | None = None
    approved_at: float | None = None
    ran_by: str | None = None
    ran_at: float | None = None
    """While it is `running`, when that was last known to be so. It tells one claim from another."""
    refusal: Objection | None = None
    watched: tuple[WatchedJob, ...] = ()
    alerts: tuple[Alert, ...] = ()
    alerted_at: float | None = None
    """None once its alerts have been dealt with."""

    @property
    def has_lapsed(self) -> bool:
        """Of its approval."""
        return time.time() >= (self.approved_at or 0) + APPROVAL_S

    @property
    def status(self) -> Status:
        return "expired" if self.state == "approved" and self.has_lapsed else self.state

    @property
    def is_alerting(self) -> bool:
        return self.alerted_at is not None and self.alerted_at > time.time() - ALERT_S


PLACEMENTS = Table("placements", PlacementRow)


def insert(db: Database, row: PlacementRow, preview: Preview) -> None:
    PLACEMENTS.insert(db, row)
    db.execute("UPDATE placements SET preview = ? WHERE id = ?", (json.dumps(plain(preview)), row.id))


def preview_of(db: Database, row: PlacementRow) -> Preview:
    """It is large, so it is no part of the row."""
    return revive(Preview, json.loads(db.value("SELECT preview FROM placements WHERE id = ?", row.id)))


def alerting(db: Database) -> list[PlacementRow]:
    return PLACEMENTS.select(db, "alerted_at > ? ORDER BY number DESC", time.time() - ALERT_S)


def cancel_all(db: Database, repository: str) -> None:
    db.execute(f"UPDATE placements SET state = 'canceled' WHERE repository = ? AND {IS_OPEN}", (repository,))
    db.execute("UPDATE placements SET state = 'done' WHERE repository = ? AND state = 'watching'", (repository,))
    db.execute("UPDATE placements SET alerted_at = NULL WHERE repository = ?", (repository,))


def page_of(hub: Hub, row: PlacementRow) -> str:
    return f"{hub.url or hub.setting(f'own-url {row.repository}') or hub.home.url}/ci/placements/{row.id}"


def shown(hub: Hub, row: PlacementRow) -> PlacementRequest:
    def event(by: str | None, at: float | None) -> Event | None:
        return Event(by, timestamp(at)) if by and at else None

    return PlacementRequest(
        id=row.id,
        repo=row.repository,
        status=row.status,
        change=row.change,
        summary=row.summary,
        reason=row.reason,
        reverts=row.reverts,
        url=page_of(hub, row),
        next_step=_next_step(row),
        requested=Event(row.requested_by, timestamp(row.requested_at)),
        approved=event(row.approved_by, row.approved_at),
        approval_expires_at=timestamp(row.approved_at + APPROVAL_S) if row.approved_at else None,
        ran=event(row.ran_by, row.ran_at),
        refusal=row.refusal,
        is_alerting=row.is_alerting,
        alerts=list(row.alerts),
        watched=list(row.watched),
    )


def whole(hub: Hub, number: str) -> WholeRequest:
    row = PLACEMENTS.get(hub.db, number)
    return WholeRequest(**vars(shown(hub, row)), preview=preview_of(hub.db, row))


def _next_step(row: PlacementRow) -> str:
    if row.is_alerting:
        return f"Mend what the alerts name, or go back with `keyrun runner placement revert {row.id}`."
    landed = sum(job.outcome == "landed" for job in row.watched)
    steps: dict[Status, str] = {
        "requested": "An admin has to approve it, signed in to the console. No token can.",
        "approved": f"Run it before the approval expires: `keyrun runner placement run {row.id}`.",
        "expired": "Its approval has expired. An admin can approve it again in the console.",
        "running": "The variable is being written. If that was cut short, a later sync finds out how it ended.",
        "watching": f"The variable is changed. {landed} of the next {WATCHED_JOBS} jobs have landed as they should.",
        "done": f"The variable was changed, and {counted(landed, 'job')} landed as foreseen while it was watched.",
        "refused": "It cannot be run any more. Preview the change, and request it again.",
        "canceled": "It was canceled, and changed nothing.",
    }
    return steps[row.status]
