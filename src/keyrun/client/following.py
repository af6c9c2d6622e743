"""Waiting for a server's run, and telling an observer what it does."""

import threading
import time
from contextlib import suppress
from typing import TypeVar

from keyrun.ci.values import RunError, ServerRunDetail
from keyrun.model.errors import Canceled, DefinitionError, KeyrunError, Location, MachineError
from keyrun.model.observer import Observer
from keyrun.model.plain import revive
from keyrun.remote.client import Client, Unreachable

T = TypeVar("T")

_FIRST_POLL_S, _POLL_S = 0.05, 0.5
_PATIENCE_S = 120
"""For a server that is being restarted."""
_HELD_S = 3
"""Other tasks' estimates may hold a run for a moment."""


def follow(client: Client, run: ServerRunDetail, observer: Observer, cancel: threading.Event) -> ServerRunDetail:
    """Until it has ended or is held. A held run stays on the server, and goes on when its budget allows."""
    observer.began(run.run)
    said: set[tuple[str, str]] = set()
    pause_s, heard_at, free_at = _FIRST_POLL_S, time.monotonic(), time.monotonic()
    while run.status in ("QUEUED", "RUNNING") or (run.status == "HELD" and time.monotonic() - free_at < _HELD_S):
        if cancel.wait(pause_s):
            client.call("POST", "/cancel", query={"run": run.run})
            break
        pause_s = min(_POLL_S, pause_s * 1.3)
        try:
            run, heard_at = revive(ServerRunDetail, client.get(f"/runs/{run.run}", hits=False)), time.monotonic()
        except Unreachable:
            if time.monotonic() - heard_at > _PATIENCE_S:
                raise
        free_at = free_at if run.status == "HELD" else time.monotonic()
        _tell(client, run, observer, said)
    if run.error:
        raise raised(run.error)
    return revive(ServerRunDetail, client.get(f"/runs/{run.run}"))


def answer(kind: type[T], client: Client, started: object, observer: Observer, cancel: threading.Event) -> T:
    """Of a culprit search or an audit."""
    run = follow(client, revive(ServerRunDetail, started), observer, cancel)
    if run.held:
        hint = "It goes on when the budget allows. See `keyrun budget show`."
        error = KeyrunError("held", f"run {run.run} is held: {run.held.message}", hint)
        error.exit_status = 4
        raise error
    if run.answer is None:
        raise Canceled
    return revive(kind, run.answer)


def raised(error: RunError) -> KeyrunError:
    kind = MachineError if error.exit_status == 3 else DefinitionError
    made = kind(error.code, error.message, error.hint, Location(error.path, error.line) if error.path else None)
    made.source_line = error.source_line
    return made


def _tell(client: Client, run: ServerRunDetail, observer: Observer, said: set[tuple[str, str]]) -> None:
    def is_news(task: str, what: str) -> bool:
        is_new = (task, what) not in said
        said.add((task, what))
        return is_new

    observer.planned(run.counts["tasks"])
    for note in run.notes:
        observer.warning(note)
    for active in run.active:
        if active.status == "RUNNING" and is_news(active.task, "started"):
            observer.started(active.task, active.reasons)
        elif active.detail.endswith(("online", "paused")):
            observer.warning(f'"{active.task}" is {active.detail}')
    for task in run.tasks:
        if task.key and is_news(task.task, "ended"):
            excerpt = ""
            with suppress(KeyrunError):
                if task.status == "FAILED" and task.execution:
                    excerpt = client.get("/log/failed", run=run.run, task=task.task)["text"]
            observer.finished(task, excerpt.encode(errors="replace"))
