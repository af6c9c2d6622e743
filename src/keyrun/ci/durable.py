"""Carrying wakes out on DBOS, which has the queues, the timers and the recovery after a crash."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from keyrun.ci.hub import Hub
from keyrun.ci.wakes import Kind, delay_of
from keyrun.db.protocol import batches
from keyrun.model.errors import KeyrunError

_VERSION = "1"
"""DBOS hands a workflow only to the version that queued it. Ours hold no state, so every release is the same one."""
_QUEUES = {"timers": None, "sources": 8, "changes": 3, "plans": 4, "reports": 4, "culprits": 8, "audits": 4, "slow": 2}
_QUEUES |= {"insights": 2, "merges": 4, "rechecks": 1, "notices": 4, "deliveries": 4}
"""How many of each run at once on one server. Planning is bound by the processor."""
LOOK_S, _POLL_S = 0.5, 30.0
"""DBOS polls each queue by itself, which would be most of an idle server's work. One look serves them all."""
_REFILL_PAUSES_S = (0.01, 0.05, 0.25, 1, 4)
_SEEN = 100
_LIGHT: dict[str, Any] = {"load_input": False, "load_output": False}
_UNFINISHED = ["ENQUEUED", "DELAYED", "PENDING"]
_LONGEST_PAUSE_S = 60
_REPAIR_EVERY_S = 10

_log = logging.getLogger(__name__)


class Chore(NamedTuple):
    queue: str
    perform: Callable[[Hub, str], float | None]
    """It may be repeated after a crash. It returns the seconds until it wants to be called again, if it does."""


class Durable:
    def __init__(self, hub: Hub, chores: Mapping[Kind, Chore], server: str) -> None:
        self._hub = hub
        self._db = hub.db
        self._chores = chores
        self._server = server
        self._repaired_at = 0.0
        self._running: dict[str, set[str]] = {name: set() for name in _QUEUES}
        common: dict[str, Any] = {"system_database_url": hub.db.url, "serializer": DBOSPortableJSONSerializer()}
        own = {"name": "keyrun", "application_version": _VERSION, "executor_id": server, "log_level": "WARNING"}
        DBOS(config={**common, **own, "sys_db_pool_size": 8})  # type: ignore[typeddict-item]

        @DBOS.step(name="perform")
        def perform(kind: Kind, subject: str) -> None:
            self._perform(DBOS.workflow_id or "", kind, subject)

        @DBOS.workflow(name="wake")
        def wake(kind: Kind, subject: str) -> None:
            with self._slot(self._chores[kind].queue, DBOS.workflow_id or ""):
                perform(kind, subject)

        self._client = DBOSClient(**common, application_name="keyrun", lazy=True)

    def start(self) -> None:
        self._hub.wakes.engine = self
        DBOS.launch()
        for name, concurrency in _QUEUES.items():
            DBOS.register_queue(name, worker_concurrency=concurrency, polling_interval_sec=_POLL_S)

    def stop(self) -> None:
        self._hub.stopping.set()
        DBOS.destroy(workflow_completion_timeout_sec=2)

    def enqueue(self, workflow: str, kind: Kind, subject: str, priority: int, delay_s: float) -> None:
        queue = self._chores[kind].queue
        options: EnqueueOptions = {"workflow_name": "wake", "queue_name": queue, "workflow_id": workflow}
        options |= {"priority": priority, "app_version": _VERSION}
        if delay_s:
            options["delay_seconds"] = delay_s
        else:
            self._db.after_commit(partial(DBOS.wake_queue, queue))
        self._client.enqueue_in_transaction(self._db.connection, options, kind, subject)

    def look(self) -> None:
        """For timers that are due, and what another server has no room for. This server's new work does not wait."""
        free = [name for name in _QUEUES if not self._is_full(name)]
        waiting = DBOS.list_workflows(status="ENQUEUED", queue_name=free, limit=_SEEN, **_LIGHT)
        for name in {each.queue_name or "" for each in waiting} if len(waiting) < _SEEN else free:
            DBOS.wake_queue(name)

    def pulse(self) -> None:
        """DBOS cannot tell by itself that a server has died. So each says that it lives, and relieves the silent."""
        now = time.time()
        query = "INSERT INTO servers VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at"
        self._db.execute(query, (self._server, now))
        self._db.execute("UPDATE servers SET seen_at = ? WHERE seen_at > ?", (now, now + self._hub.config.lease))
        for silent in self._db.column("SELECT id FROM servers WHERE seen_at < ?", now - self._hub.config.lease):
            _log.warning("taking over from a silent server", extra={"server": silent})
            DBOS.recover_workflows([silent])
            self._db.execute("DELETE FROM servers WHERE id = ? AND seen_at < ?", (silent, now - self._hub.config.lease))
        if abs(now - self._repaired_at) > _REPAIR_EVERY_S:
            self._repaired_at = now
            self._repair()

    def _repair(self) -> None:
        """A wake has no workflow after a restore, or if the database failed under the one that it had."""
        rows = self._db.execute("SELECT kind, subject, priority, workflow FROM wakes")
        live = {each.workflow_id: each for each in DBOS.list_workflows(status=_UNFINISHED, **_LIGHT)}
        for workflow, each in live.items():
            due_in_s = (each.delay_until_epoch_ms or 0) / 1000 - time.time()
            if due_in_s > delay_of(workflow) + 1:  # a clock has been set back
                DBOS.set_workflow_delay(workflow, delay_seconds=delay_of(workflow))
        for kind, subject, priority, workflow in rows:
            if workflow not in live and kind in self._chores:
                with self._db.transaction():
                    if (row := self._row(kind, subject)) and row[0] == workflow:
                        self._hub.wakes.enqueue(kind, subject, priority, 0)
        ended = DBOS.list_workflows(status=["SUCCESS", "ERROR", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"], limit=5000, **_LIGHT)
        for batch in batches(each.workflow_id for each in ended):
            DBOS.delete_workflows(batch)

    def _perform(self, workflow: str, kind: Kind, subject: str) -> None:
        if not (before := self._row(kind, subject)) or before[0] != workflow:
            return
        _, calls, failures, priority = before
        try:
            delay_s, failures = self._chores[kind].perform(self._hub, subject), 0
        except Exception as error:
            is_expected = isinstance(error, KeyrunError)
            _log.warning(f"{kind} failed: {error}", extra={"subject": subject}, exc_info=not is_expected)
            asked_s = getattr(error, "retry_after_s", None)
            failures += not asked_s
            delay_s = asked_s or min(_LONGEST_PAUSE_S, 2 ** min(failures, 10) / 2)
        with self._db.transaction():
            if not (after := self._row(kind, subject)) or after[0] != workflow:
                # Another server has taken this one for dead, and what was done here may have undone its newer work.
                self._hub.wakes.wake(kind, subject)
                return
            if delay_s is None and after[1] == calls:
                self._db.execute("DELETE FROM wakes WHERE kind = ? AND subject = ?", (kind, subject))
            else:
                query = "UPDATE wakes SET failures = ? WHERE kind = ? AND subject = ?"
                self._db.execute(query, (failures, kind, subject))
                self._hub.wakes.enqueue(kind, subject, priority, delay_s or 0)

    @contextmanager
    def _slot(self, queue: str, workflow: str) -> Iterator[None]:
        """DBOS frees a slot a moment after its workflow's code has ended, and would fill it only at its next poll."""
        self._running[queue].add(workflow)
        try:
            yield
        finally:
            was_full = self._is_full(queue)
            self._running[queue].discard(workflow)
            if was_full:
                threading.Thread(target=self._refill, args=(queue,), daemon=True).start()

    def _refill(self, queue: str) -> None:
        for pause_s in _REFILL_PAUSES_S:
            if self._hub.stopping.wait(pause_s) or self._is_full(queue):
                return
            DBOS.wake_queue(queue)

    def _is_full(self, queue: str) -> bool:
        return (limit := _QUEUES[queue]) is not None and len(self._running[queue]) >= limit

    def _row(self, kind: Kind, subject: str) -> Any:
        query = "SELECT workflow, calls, failures, priority FROM wakes WHERE kind = ? AND subject = ?"
        return self._db.execute(query, (kind, subject)).fetchone()
