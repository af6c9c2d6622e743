"""Verified downloads. Each is a blob, and a small file that leads to it from a name and a checksum.

The small file's time is the last use. No record is involved, so any thread may call.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

from keyrun.model.ids import Digest, canonical_json, digest_of
from keyrun.store.blobs import BadBlob
from keyrun.store.folders import write_atomically
from keyrun.store.store import Store

_BLOCK = 4096


def blob_of(entry: str) -> Digest | None:
    with suppress(OSError, ValueError), open(entry, "rb") as stream:
        return Digest(bytes.fromhex(stream.read(64).decode()).hex()) or None
    return None


class Downloads:
    def __init__(self, store: Store) -> None:
        self._store = store

    def has(self, name: str, checksum: str) -> bool:
        return os.path.exists(self._entry(name, checksum))

    def open(self, name: str, checksums: Iterable[str]) -> tuple[IO[bytes], Digest] | None:
        """Its bytes have just been checked against its digest."""
        for checksum in checksums:
            entry = self._entry(name, checksum)
            if digest := blob_of(entry):
                with suppress(BadBlob, FileNotFoundError):
                    os.utime(entry)
                    for _ in self._store.blobs.chunks(digest):
                        pass
                    return open(self._store.blobs.path(digest), "rb"), digest
        return None

    def keep(self, name: str, checksum: str, stream: IO[bytes], digest: Digest) -> None:
        stream.seek(0)
        self._store.blobs.put_chunks(iter(lambda: stream.read(1 << 18), b""), digest)
        write_atomically(self._entry(name, checksum), digest.encode())
        self._store.count_added(_BLOCK)

    def _entry(self, name: str, checksum: str) -> str:
        return f"{self._store.downloads}/{digest_of(canonical_json([name, checksum]))}"
