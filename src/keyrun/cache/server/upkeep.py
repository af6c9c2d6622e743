"""What the cache does unasked."""

import os
import stat
import time
from collections.abc import Iterator

from keyrun.cache.server.site import Site
from keyrun.model.times import DAY_S
from keyrun.store.folders import walk

RESTORES_DAYS, RECORDS_DAYS = 14, 90
_PARTS_S = 6 * 3600
_GRACE_S = 3600
"""A blob arrives before its record."""


def tidy(site: Site) -> None:
    """Once for all servers, every minute or so."""
    now, db = time.time(), site.db
    for writer in db.column("SELECT id FROM cache_writers WHERE ended_at IS NULL AND expires_at <= ?", now):
        site.end(writer, "expired")
    for space in db.column("SELECT name FROM cache_spaces WHERE kind = 'parts'"):
        site.discard(site.index.remove("space = ? AND used_at < ?", space, now - _PARTS_S))
    with db.transaction():
        db.execute("DELETE FROM cache_restores WHERE at < ?", (now - RESTORES_DAYS * DAY_S,))


def sweep(site: Site, now: float) -> None:
    """Once for all servers, daily: quotas that were lowered, old records, and blobs that a crash left without any."""
    db, long_ago = site.db, now - RECORDS_DAYS * DAY_S
    for space in db.column("SELECT name FROM cache_spaces"):
        with db.transaction():
            removed = site.index.evict(space)
        site.discard(removed)
    with db.transaction():
        db.execute("DELETE FROM cache_purged WHERE at < ?", (long_ago,))
        db.execute("DELETE FROM cache_counts WHERE day < ?", (int(now // DAY_S) - 365,))
        db.execute("DELETE FROM cache_reads WHERE last_at < ?", (long_ago,))
        db.execute(
            """DELETE FROM cache_writers WHERE ended_at < ?
               AND NOT EXISTS (SELECT 1 FROM cache_entries WHERE writer = cache_writers.id)
               AND id NOT IN (SELECT writer FROM cache_reads UNION SELECT reader FROM cache_reads
                              UNION SELECT parent FROM cache_writers WHERE parent IS NOT NULL)""",
            (long_ago,),
        )
    before = now - _GRACE_S
    site.delete_unused(digest for digest, info in _files(site) if info.st_ctime < before)
    site.delete_unused(site.disk.blobs.elsewhere(before))


class DiskInFront:
    """With a bucket, each server's disk holds only copies, and each must look after its own."""

    def __init__(self, site: Site, max_size: int) -> None:
        self._site, self._max_size = site, max_size
        self._purged_until = 0.0
        self._size: int | None = None

    def tidy(self) -> None:
        site, blobs = self._site, self._site.disk.blobs
        purged = site.db.execute("SELECT at, digest FROM cache_purged WHERE at > ? ORDER BY at", (self._purged_until,))
        for digest in site.index.unused(digest for _, digest in purged):
            site.disk.forget(digest)
        self._purged_until = purged[-1][0] if purged else self._purged_until
        if self._size is None or self._size + blobs.bytes_added > self._max_size:
            blobs.bytes_added = self._size = 0
            # Going a little below the bound spares the next look the same work.
            for _, digest, size in sorted(self._copies(), reverse=True):
                if self._size + size > self._max_size * 9 // 10:
                    site.disk.forget(digest)
                else:
                    self._size += size

    def _copies(self) -> Iterator[tuple[float, str, int]]:
        return (
            (max(info.st_atime, info.st_ctime), digest, info.st_blocks * 512) for digest, info in _files(self._site)
        )


def _files(site: Site) -> Iterator[tuple[str, os.stat_result]]:
    return ((os.path.basename(path), info) for path, info in walk(site.disk.blobs.folder) if stat.S_ISREG(info.st_mode))
