"""The two tiers on this machine. They hold bytes by digest, and never decide what a key means.

So a job that has the run of the node's disk can cause misses there, and nothing worse.
"""

import asyncio
import os
import time
from contextlib import suppress

from keyrun.cache.core import SMALL, Found
from keyrun.cache.disk import Disk
from keyrun.cache.entries import Entry, Tier
from keyrun.model.ids import Digest, canonical_json, digest_of
from keyrun.store.blobs import Blobs
from keyrun.store.locks import FileLock, is_held
from keyrun.store.store import Store


class Near:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.staging = store.scratch
        self.job = Disk(Blobs(f"{store.scratch}/job", self.staging), "job")
        self._node = Blobs(store.node_cache, self.staging)

    def has(self, digest: str) -> bool:
        return self.job.has(digest) or os.path.exists(self._node.path(digest))

    async def open(self, entry: Entry) -> Found | None:
        if found := self.job.at_hand(entry):
            return found
        tier: Tier = "job"
        if not self.job.has(entry.digest):
            if not _link(self._node.path(entry.digest), self.job.blobs.path(entry.digest)):
                return None
            tier = "node"
        if entry.size > SMALL:
            await asyncio.to_thread(self.job.check, entry.digest)
        if not (found := self.job.at_hand(entry, tier)):
            self.job.forget(entry.digest)
            self._node.delete(entry.digest)
        return found

    def share(self, digest: Digest, size: int) -> None:
        """Gives the node what the job has just got, and has checked."""
        if _link(self.job.blobs.path(digest), self._node.path(digest)):
            self._store.count_added(size)
            if size > SMALL:
                self.job.vouch(digest)

    def drop(self, digest: str) -> None:
        self._node.delete(digest)

    def recall(self, *name: str) -> str:
        return (self._store.recall(_memo(name)) or b"").decode(errors="replace")

    def remember(self, value: str, *name: str) -> None:
        with suppress(OSError):
            self._store.remember(_memo(name), value.encode())

    def claim(self, digest: str) -> FileLock | None:
        """The right to fetch it, unless another job of this node is doing so."""
        return FileLock.try_take(self._claim(digest))

    def show_progress(self, digest: str) -> None:
        os.utime(self._claim(digest))

    async def wait_for_other(self, digest: str, deadline_s: float) -> None:
        """For as long as the job that has claimed it is getting somewhere."""
        with suppress(FileNotFoundError):
            while is_held(claim := self._claim(digest)) and time.time() < os.stat(claim).st_mtime + deadline_s:
                await asyncio.sleep(0.02)

    def _claim(self, digest: str) -> str:
        return os.path.join(self._store.claims, f"cache-{digest}")


def _memo(name: tuple[str, ...]) -> str:
    return digest_of(canonical_json(["cache", *name]))


def _link(source: str, target: str) -> bool:
    """Each tier can then drop its name for the file without taking it from the other."""
    try:
        os.stat(source)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.link(source, target)
    except OSError:
        return False
    return True
