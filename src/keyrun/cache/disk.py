"""One tier's disk. Nothing is served from it unchecked, but a large file is not hashed for every reader."""

import hashlib
import os
import time
from contextlib import suppress

from keyrun.cache.core import SMALL, Found
from keyrun.cache.entries import Entry, Tier
from keyrun.model.ids import Digest
from keyrun.store.blobs import Blobs

_BELIEVED_S = 3600
"""Any write moves a file's change time. Only the disk's own decay does not, and waits for the next check."""
_REMEMBERED = 50_000
_KEY_SIZE = 200


class Disk:
    def __init__(self, blobs: Blobs, tier: Tier, memory: int = 0) -> None:
        """`memory` is for the small blobs that were read last."""
        self.blobs = blobs
        self.tier = tier
        self._memory, self._in_memory = memory, 0
        self._recent: dict[str, bytes] = {}
        self._checked: dict[str, tuple[tuple[int, int], float]] = {}

    def has(self, digest: str) -> bool:
        return os.path.exists(self.blobs.path(digest))

    def at_hand(self, entry: Entry, tier: Tier | None = None) -> Found | None:
        """Takes no time worth a thread. None leaves it to `check`."""
        path = self.blobs.path(entry.digest)
        if (data := self._recent.get(entry.digest)) is not None:
            return Found(entry, tier or self.tier, path, data)
        try:
            if entry.size > SMALL:
                state, until = self._checked.get(entry.digest, (None, 0))
                is_sound = state == _state(path) and time.monotonic() < until
                return Found(entry, tier or self.tier, path) if is_sound else None
            fd = os.open(path, os.O_RDONLY)
            try:
                data = os.read(fd, entry.size + 1)
            finally:
                os.close(fd)
        except OSError:
            return None
        if hashlib.sha256(data).hexdigest() != entry.digest:
            return None
        if self._memory:
            if self._in_memory > self._memory:
                self._recent, self._in_memory = {}, 0
            self._recent[entry.digest], self._in_memory = data, self._in_memory + len(data) + _KEY_SIZE
        return Found(entry, tier or self.tier, path, data)

    def check(self, digest: Digest) -> bool:
        """Reads all of it, from the bucket if need be. What is damaged is removed."""
        if is_sound := self.blobs.is_sound(digest):
            self.vouch(digest)
        return is_sound

    def adopt(self, path: str, digest: Digest, size: int) -> None:
        self.blobs.adopt(path, digest, size)
        if size > SMALL:
            self.vouch(digest)

    def vouch(self, digest: Digest) -> None:
        if len(self._checked) >= _REMEMBERED:
            self._checked.clear()
        with suppress(FileNotFoundError):
            self._checked[digest] = _state(self.blobs.path(digest)), time.monotonic() + _BELIEVED_S

    def forget(self, digest: str) -> None:
        """Only the copy on this disk."""
        self._recent.pop(digest, None)
        Blobs.delete(self.blobs, digest)


def _state(path: str) -> tuple[int, int]:
    info = os.stat(path)
    return info.st_ino, info.st_ctime_ns
