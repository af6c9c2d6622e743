"""Letting logs and outputs go. Runs, verdicts, manifests and signed statements stay."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from keyrun.cache.server import upkeep
from keyrun.ci import vm_images
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import IS_UNFINISHED, REPOS
from keyrun.ci.values import Expired
from keyrun.db.protocol import batches, marks
from keyrun.db.server import Database
from keyrun.model.plain import revive
from keyrun.model.times import DAY_S
from keyrun.remote.messages import Spec
from keyrun.store.blobs import BadBlob
from keyrun.store.folders import walk
from keyrun.store.store import Store
from keyrun.store.tests import TestHistory
from keyrun.store.trees import contents_of

_PAGE = 2000
_GRACE_S = 3600
"""A blob arrives before the record that names it."""


def expire(hub: Hub) -> Expired:
    db, now = hub.db, time.time()
    outputs_since, logs_since = (
        now - days * DAY_S for days in (hub.config.keep.outputs_days, hub.config.keep.logs_days)
    )
    evicted = _evict(db, outputs_since)
    with db.transaction():
        db.execute(
            """DELETE FROM jobs WHERE state = 'done' AND NOT EXISTS (SELECT 1 FROM wants WHERE job = jobs.id)
               AND NOT EXISTS (SELECT 1 FROM executions WHERE id = jobs.execution AND evicted = 0)"""
        )
        db.execute("DELETE FROM pushes WHERE at < ?", (now - 7 * DAY_S,))
        db.execute("DELETE FROM cluster_members WHERE change IN (SELECT id FROM changes WHERE is_current = 0)")
        # A notice's key stays, or it could be sent again.
        db.execute("UPDATE notices SET details = '', data = NULL WHERE created_at < ? AND details != ''", (logs_since,))
        TestHistory(db).forget_old()
    # Named as `Change.checkout` is. Only a ref's next run reads these, and they are too many for the writers' turn.
    refs = "SELECT repository || ' ' || ref FROM changes WHERE is_current = 1"
    db.execute(f"DELETE FROM latest_tasks WHERE checkout NOT IN ({refs})")
    blobs, size = _sweep(hub, _needed(hub, outputs_since, logs_since), now - _GRACE_S)
    upkeep.sweep(hub.cache, now)
    return Expired(evicted, blobs, size)


def _evict(db: Database, since: float) -> int:
    """Every task of every recent run is read, so that holds no writer up. Only what has run since is read again."""
    with db.snapshot():
        newest = db.value("SELECT coalesce(max(number), 0) FROM runs")
        unfinished = db.column(f"SELECT number FROM runs WHERE {IS_UNFINISHED}")
        query = """SELECT id FROM executions WHERE evicted = 0 AND used_at < ?1
                   EXCEPT SELECT execution FROM runs JOIN run_tasks ON run = number WHERE runs.started_at > ?1"""
        unused = db.column(query, since)
    count = 0
    for batch in batches(unused):
        with db.transaction():
            runs = unfinished + db.column("SELECT number FROM runs WHERE number > ?", newest)
            used = set(db.column("SELECT execution FROM jobs JOIN wants ON job = id"))
            for some in batches(runs):
                used.update(db.column(f"SELECT DISTINCT execution FROM run_tasks WHERE run IN ({marks(some)})", *some))
            evicted = [(execution,) for execution in batch if execution not in used]
            db.executemany("UPDATE executions SET evicted = 1 WHERE id = ?", evicted)
            db.executemany("DELETE FROM results WHERE execution = ?", evicted)
        count += len(evicted)
    return count


def tidy_this_machine(hub: Hub) -> None:
    """Each server has mirrors and caches of its own."""
    with Store(hub.home.settings) as store:
        for name in os.listdir(store.memos):
            _remove_if_older(os.path.join(store.memos, name), 7 * DAY_S)
        store.clear_dead_sessions()
    for path, _ in walk(hub.blobs.folder) if hub.config.bucket else ():
        _remove_if_older(path, DAY_S)
    for repo in REPOS.select(hub.db, "is_active = 1"):
        Mirror(hub, repo).tidy()


def _remove_if_older(path: str, age_s: float) -> None:
    with suppress(FileNotFoundError, IsADirectoryError):
        if os.stat(path).st_ctime < time.time() - age_s:
            os.unlink(path)


def _needed(hub: Hub, outputs_since: float, logs_since: float) -> set[str | None]:
    db, needed, trees = hub.db, set[str | None](), set()
    columns = "key, environment, envelope, fetches, log, findings, outputs, reports, evicted, recorded_at"
    for *lasting, log, findings, outputs, reports, is_evicted, recorded_at in _paged(db, "executions", columns):
        needed.update(lasting, (log, findings) if recorded_at > logs_since else ())
        trees |= {tree for tree in (outputs, reports) if tree and not is_evicted}
    for tree in trees:
        with suppress(BadBlob):
            needed.update([tree], contents_of(hub.blobs, [tree]))
    for (text,) in _paged(db, "jobs", "spec"):
        spec = revive(Spec, json.loads(text))
        needed.update((spec.environment, spec.search, *spec.generated))
    live = f"is_current = 1 AND kind != 'preflight' OR id IN (SELECT change FROM runs WHERE {IS_UNFINISHED})"
    query = f"""SELECT pack FROM changes
                WHERE created_at > ? OR {live} OR id IN (SELECT change FROM jobs WHERE state != 'done')"""
    large_files = db.column("SELECT digest FROM blobs WHERE scope = 'lfs' AND used_at > ?", outputs_since)
    return needed.union(db.column(query, outputs_since), large_files, vm_images.blobs_in_use(hub))


def _paged(db: Database, table: str, columns: str) -> Iterator[Any]:
    """All rows at once would take gigabytes."""
    after = ""
    while rows := db.execute(f"SELECT id, {columns} FROM {table} WHERE id > ? ORDER BY id LIMIT {_PAGE}", (after,)):
        yield from (row[1:] for row in rows)
        after = rows[-1][0]


def _sweep(hub: Hub, needed: set[str | None], unused_since: float) -> tuple[int, int]:
    db, count, size = hub.db, 0, 0
    old = "SELECT digest, max(size) FROM blobs {} GROUP BY digest HAVING max(used_at) < ?"
    for batch in batches(digest for digest in db.column(old.format(""), unused_since) if digest not in needed):
        with db.transaction():
            # One may have been asked for again meanwhile.
            doomed = db.execute(old.format(f"WHERE digest IN ({marks(batch)})"), (*batch, unused_since))
            db.executemany("DELETE FROM blobs WHERE digest = ?", [(digest,) for digest, _ in doomed])
        for digest, its_size in doomed:
            if not db.value("SELECT 1 FROM blobs WHERE digest = ?", digest):
                hub.blobs.delete(digest)
                count, size = count + 1, size + its_size
    return count, size
