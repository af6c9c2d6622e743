"""`keyrun audit`: whether the store's results are whole, signed, and what a fresh run would give."""

import random
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.execute.executor import Work
from keyrun.local.interrupts import signals_cancel
from keyrun.local.session import Session
from keyrun.local.trials import Trials, says_something
from keyrun.model.environment import Environment
from keyrun.model.errors import Canceled, KeyrunError
from keyrun.model.ids import Key
from keyrun.model.results import Execution, Result
from keyrun.model.task import Kind
from keyrun.plan.manifest import Manifest
from keyrun.store.blobs import BadBlob
from keyrun.store.trees import differing_files, read_tree

_FILES_LISTED = 100

Problem = Literal["not_deterministic", "wrong_result", "damaged", "bad_signature"]


class Finding(NamedTuple):
    task: str | None
    """None for a result of another checkout."""
    key: Key
    problem: Problem
    detail: str
    files: list[str]


class Skipped(NamedTuple):
    task: str
    reason: str


@dataclass(frozen=True)
class Audit:
    checked: int
    rerun: int
    wrong: int
    damaged: int
    revoked: list[Finding]
    skipped: list[Skipped]

    @property
    def exit_status(self) -> int:
        return 1 if self.wrong else 3 if self.damaged or (self.skipped and not self.rerun) else 0


def audit(session: Session, sample: int) -> Audit:
    store = session.store
    results = store.results.all()
    used = store.history.passes_used(session.checkout)
    sound_blobs: set[str] = set()
    revoked, rerun = [], 0
    skipped: list[Skipped] = []
    sound: dict[Key, Execution] = {}

    def revoke(key: Key, problem: Problem, detail: str, files: list[str]) -> None:
        with store.db.transaction():
            store.results.revoke(key, results[key].execution, detail)
        revoked.append(Finding(used[key].task if key in used else None, key, problem, detail, files[:_FILES_LISTED]))

    for key, result in results.items():
        if (execution := _as_signed(session, key, result)) is None:
            revoke(key, "bad_signature", "its record is not the one that this machine signed", [])
        elif lost := _damaged_files(session, execution, sound_blobs):
            revoke(key, "damaged", "its stored files were damaged or missing", lost)
        else:
            sound[key] = execution
    damaged = len(revoked)

    # What would be a hit now comes first.
    current = {latest.key for latest in store.history.latest(session.checkout).values()}
    keys = [key for key in used if key in sound]
    random.shuffle(keys)
    keys.sort(key=lambda key: key not in current)
    if keys and sample:
        with signals_cancel(session), closing(session.open_trials()) as trials:
            for key in keys:
                if sample in (rerun, len(skipped)):  # one that is skipped makes way for another
                    break
                task, kind = used[key]
                session.observer.checking(task, "running it again")
                try:
                    if wrong := recheck(session, trials, task, kind, sound[key]):
                        revoke(key, *wrong)
                    rerun += 1
                except KeyrunError as error:
                    skipped.append(Skipped(task, error.message))
    return Audit(len(results), rerun, len(revoked) - damaged, damaged, revoked, skipped)


def _as_signed(session: Session, key: Key, result: Result) -> Execution | None:
    try:
        execution = session.store.results.execution(result.execution)
    except sqlite3.OperationalError as error:
        if hasattr(error, "sqlite_errorcode"):  # the database's trouble, and not this record's
            raise
        return None
    if execution is None or not execution.is_reusable or (execution.key, execution.outputs) != (key, result.outputs):
        return None
    try:
        return execution if session.store.results.is_signed(execution) else None
    except BadBlob:
        return execution  # and damaged


def _damaged_files(session: Session, execution: Execution, sound: set[str]) -> list[str]:
    blobs = session.store.blobs
    own = ("key", "environment", "log", "envelope", "fetches", "findings")
    digests = {f"({'manifest' if name == 'key' else name})": getattr(execution, name) for name in own}
    for name, tree in (("outputs", execution.outputs), ("reports", execution.reports)):
        try:
            digests |= {file.path: file.content for file in read_tree(blobs, tree)} if tree else {}
        except BadBlob:
            digests[f"({name})"] = tree
    for digest in set(filter(None, digests.values())) - sound:
        if blobs.is_sound(digest):
            sound.add(digest)
    return sorted(name for name, digest in digests.items() if digest and digest not in sound)


def recheck(
    session: Session, trials: Trials, task: str, kind: Kind, stored: Execution
) -> tuple[Problem, str, list[str]] | None:
    blobs = session.store.blobs
    manifest, environment = Manifest.decode(blobs.read(stored.key)), Environment.decode(blobs.read(stored.environment))
    work = Work(manifest, environment, kind, None, uses_caches=False)

    def again(after: Execution) -> Execution:
        if manifest.recipe.outputs:  # or two runs could agree only because they wrote the same second
            session.cancel.wait(min(1, max(0, after.started_at + after.duration_s + 1 - time.time())))
        execution = trials.repeat(task, work, stored)
        if execution.verdict == "canceled":
            raise Canceled
        if execution.verdict == "machine":
            raise KeyrunError("machine", execution.message or "the machine failed", "")
        if not says_something(work, execution):
            raise KeyrunError("limit", f"with no compiler cache, {execution.message}", "")
        return execution

    first = again(stored)
    if first.outputs == stored.outputs:
        return None
    if stored.expires_at is not None and first.fetches != stored.fetches:
        raise KeyrunError("changed", "it fetches what no lockfile pins, and was served other bytes", "")
    files = differing_files(blobs, stored.outputs, first.outputs) if stored.outputs and first.outputs else []
    said = "wrote other outputs" if first.outputs else f"failed ({first.message})"
    if again(first).outputs == first.outputs:
        return "wrong_result", f"two fresh runs agreed with each other, and {said}", files
    return "not_deterministic", f"a fresh run {said}, and the next one differed again", files
