"""Asking for something to be looked at again. ci/durable.py does the looking.

A row exists exactly while one workflow is queued or running for its subject, so calls that come close together cost one
look, no two looks overlap, and a call that comes during a look causes another.
"""

import os
from typing import Literal, Protocol

from keyrun.admission.lanes import LANES, Lane
from keyrun.db.server import Database

Kind = Literal[
    "poll",
    "branches",
    "pull",
    "change",
    "run",
    "culprit",
    "audit",
    "report",
    "request",
    "tick",
    "daily_audit",
    "expire",
    "actions",
    "cache",
    "later",
    "verify",
    "breakage",
    "revert",
    "recheck",
    "judged",
    "notice",
    "deliveries",
    "delivery",
    "pool_poll",
    "pool_run",
    "pool_tidy",
    "pool_watch",
    "pool_alert",
]


class Engine(Protocol):
    def enqueue(self, workflow: str, kind: Kind, subject: str, priority: int, delay_s: float) -> None:
        """As part of the open transaction."""


def delay_of(workflow: str) -> float:
    """DBOS keeps only the time at which it is due, by the clock of the server that queued it."""
    return float(workflow.partition("+")[2] or "inf")


class Wakes:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.engine: Engine | None = None
        """None outside a server, which then finds the row."""

    def wake(self, kind: Kind, subject: str = "", lane: Lane = "main", *, delay_s: float = 0) -> None:
        """What repeats itself keeps its rhythm."""
        priority = LANES.index(lane) + 1
        with self._db.transaction():
            query = """INSERT INTO wakes AS old VALUES (?, ?, 1, 0, ?, NULL)
                       ON CONFLICT (kind, subject) DO UPDATE SET calls = old.calls + 1 RETURNING calls"""
            if self._db.value(query, kind, subject, priority) == 1:
                self.enqueue(kind, subject, priority, delay_s)

    def later(self, kind: Kind, subject: str, delay_s: float) -> None:
        """Unlike a chore's own delay, this holds no earlier call up."""
        self.wake("later", f"{delay_s} {kind} {subject}", delay_s=delay_s)

    def enqueue(self, kind: Kind, subject: str, priority: int, delay_s: float) -> None:
        if self.engine:
            workflow = f"{os.urandom(12).hex()}+{delay_s}"
            self._db.execute("UPDATE wakes SET workflow = ? WHERE kind = ? AND subject = ?", (workflow, kind, subject))
            self.engine.enqueue(workflow, kind, subject, priority, delay_s)
