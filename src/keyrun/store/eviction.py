"""Bounding the store: what was used longest ago goes first.

Whatever has been used since the oldest live session began is kept, whatever the bound. So a
running task, and the rest of its run, never lose what they stand on.
"""

import os
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.model.ids import Digest
from keyrun.store.blobs import BadBlob
from keyrun.store.caches import CacheCopy, cache_copies
from keyrun.store.downloads import blob_of
from keyrun.store.folders import walk
from keyrun.store.locks import FileLock
from keyrun.store.store import Store
from keyrun.store.trees import read_tree

_CLOCK_TICK_S = 0.02
"""File times come from a coarser clock than ours."""


@dataclass(frozen=True)
class Eviction:
    max_size: int
    size_before: int
    size_after: int
    executions_evicted: int


class _Item(NamedTuple):
    used_at: float
    kind: Literal["execution", "layer", "file", "cache"]
    name: str
    size: int = 0
    blobs: tuple[str, ...] = ()
    trees: tuple[Digest, ...] = ()


def evict(store: Store, max_size: int, *, keep_own: bool) -> Eviction:
    """With `keep_own`, this session counts as a live one."""
    with FileLock.take(os.path.join(store.settings.home, "eviction.lock")):
        sessions = [s for s in store.clear_dead_sessions() if keep_own or s != store.session]
        starts = (int(session.partition("-")[0]) / 1000 for session in sessions)
        protected_from = min(starts, default=time.time() + _CLOCK_TICK_S) - _CLOCK_TICK_S
        _clear_dead_claims(store)
        blobs = {os.path.basename(path): info for path, info in _files(store.blobs.folder)}
        sizes = {digest: info.st_blocks * 512 for digest, info in blobs.items()}
        items = sorted(_items(store), reverse=True)
        # The next miss is explained against these manifests.
        wanted = {key for (key,) in store.db.execute("SELECT key FROM latest_tasks")}
        doomed, size = _choose(store, items, sizes, wanted, max_size, protected_from)

        executions = [(item.name,) for item in doomed if item.kind == "execution"]
        for item in doomed:
            if item.kind == "layer" and not store.layers.evict(item.name):
                size += item.size
            elif item.kind == "file":
                _unlink(item.name)
        for copy in cache_copies(store):
            size += _evict_entries(copy, doomed)
        # Files go before rows: a full disk may have no room for the transaction until they have.
        for digest in blobs.keys() - wanted:
            with suppress(FileNotFoundError):
                if os.stat(store.blobs.path(digest)).st_ctime >= protected_from:
                    size += sizes[digest]
                else:
                    os.unlink(store.blobs.path(digest))
        with store.db.transaction():
            store.db.executemany("UPDATE executions SET evicted = 1 WHERE id = ?", executions)
            store.db.execute("DELETE FROM results WHERE execution IN (SELECT id FROM executions WHERE evicted)")
            store.db.execute(
                """DELETE FROM executions WHERE evicted
                   AND id NOT IN (SELECT execution FROM run_tasks WHERE execution IS NOT NULL)"""
            )
            store.tests.forget_old()
        store.set_size(size)
        return Eviction(max_size, sum(sizes.values()) + sum(item.size for item in items), size, len(executions))


def _evict_entries(copy: CacheCopy, doomed: list[_Item]) -> int:
    """Returns the size of those that must stay, because a task is using the cache."""
    entries = [item for item in doomed if item.kind == "cache" and item.name.startswith(copy.folder + "/")]
    return 0 if not entries or copy.evict(item.name for item in entries) else sum(item.size for item in entries)


def _choose(
    store: Store,
    newest_first: list[_Item],
    sizes: Mapping[str, int],
    wanted: set[str],
    max_size: int,
    protected_from: float,
) -> tuple[list[_Item], int]:
    """Returns what to evict and the size of the rest, whose blobs are added to `wanted`."""
    size = sum(sizes.get(digest, 0) for digest in wanted)
    for position, item in enumerate(newest_first):
        blobs = set(item.blobs)
        for tree in item.trees:
            if tree not in wanted:
                with suppress(BadBlob):
                    blobs.update([tree], (file.content for file in read_tree(store.blobs, tree)))
        blobs -= wanted
        cost = item.size + sum(sizes.get(digest, 0) for digest in blobs)
        if (size + cost > max_size or not item.used_at) and item.used_at < protected_from:
            return newest_first[position:], size
        wanted |= blobs
        size += cost
    return [], size


def _items(store: Store) -> Iterator[_Item]:
    query = """SELECT executions.id, max(used_at, coalesce(hit_at, 0)), key, environment, log, envelope,
                      fetches, findings, outputs, reports
               FROM executions LEFT JOIN (
                   SELECT execution, max(started_at) AS hit_at FROM runs JOIN run_tasks ON run = number
                   GROUP BY execution
               ) ON execution = executions.id
               WHERE NOT evicted"""
    for name, used_at, *blobs, outputs, reports in store.db.execute(query).fetchall():
        yield _Item(used_at, "execution", name, 0, tuple(filter(None, blobs)), tuple(filter(None, (outputs, reports))))
    for name, used_at, size in store.layers.entries():
        yield _Item(used_at, "layer", name, size)
    for folder in (store.memos, store.git_objects):
        for path, info in _files(folder):
            yield _Item(info.st_mtime, "file", path, info.st_blocks * 512)
    for path, info in _files(store.node_cache):
        yield _Item(info.st_ctime, "file", path, info.st_blocks * 512)
    for path, info in _files(store.downloads):
        yield _Item(info.st_mtime, "file", path, info.st_blocks * 512, tuple(filter(None, [blob_of(path)])))
    for copy in cache_copies(store):
        for path, added_at, size in copy.entries():
            yield _Item(added_at, "cache", path, size)


def _files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    return ((path, info) for path, info in walk(folder) if stat.S_ISREG(info.st_mode))


def _clear_dead_claims(store: Store) -> None:
    for name in os.listdir(store.claims):
        if claim := FileLock.try_take(os.path.join(store.claims, name)):
            claim.release()


def _unlink(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
