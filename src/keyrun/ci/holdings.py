"""Which blobs belong to which origin, and moving them in and out."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import IO

from keyrun.ci.hub import Hub
from keyrun.db.protocol import batches, marks
from keyrun.model.errors import UsageError
from keyrun.model.ids import Digest
from keyrun.model.trust import Origin
from keyrun.model.units import MIB
from keyrun.remote.frames import framed, unframed
from keyrun.store.blobs import BadBlob
from keyrun.store.results import readable_by
from keyrun.store.trees import EMPTY_TREE, contents_of

_AT_ONCE = 8
"""Each request to a bucket takes a round trip."""


def missing(hub: Hub, origin: Origin, digests: Sequence[str]) -> list[str]:
    """Those that this origin has not sent. The others are kept from expiring."""
    found: set[str] = set()
    with hub.db.transaction():
        for batch in batches(digests):
            query = f"""UPDATE blobs SET used_at = ? WHERE digest IN ({marks(batch)})
                        AND repository = ? AND tier = ? AND scope = ? RETURNING digest"""
            found.update(hub.db.column(query, time.time(), *batch, *origin))
    return [digest for digest in digests if digest not in found]


def receive(hub: Hub, origin: Origin, stream: IO[bytes]) -> None:
    """The bytes are checked even if the store has that digest already."""
    sizes: dict[Digest, int] = {}
    try:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            pending = []
            for digest, size, chunks in unframed(stream):
                sizes[digest] = size
                if size > MIB or hub.config.bucket is None:
                    hub.blobs.put_chunks(chunks, digest)
                else:
                    pending.append(pool.submit(hub.blobs.put_chunks, list(chunks), digest))
                while len(pending) > 4 * _AT_ONCE:
                    pending.pop(0).result()
            for each in pending:
                each.result()
    except BadBlob:
        raise UsageError("bad_blobs", "a blob's bytes are not what its digest names", "Send it again.") from None
    register(hub, origin, sizes)


def register(hub: Hub, origin: Origin, sizes: dict[Digest, int]) -> None:
    query = """INSERT INTO blobs VALUES (?, ?, ?, ?, ?, ?)
               ON CONFLICT (digest, repository, tier, scope) DO UPDATE SET used_at = excluded.used_at"""
    hub.db.executemany(query, [(digest, *origin, size, time.time()) for digest, size in sizes.items()])


def keep(hub: Hub, repository: str, data: bytes) -> Digest:
    """For what the server itself writes. No origin reads it by its digest."""
    digest = hub.blobs.put(data)
    register(hub, Origin(repository, "local"), {digest: len(data)})
    return digest


def readable(hub: Hub, reader: Origin, digests: Sequence[str]) -> list[str]:
    condition, values = readable_by(reader)
    query = f"SELECT DISTINCT digest FROM blobs WHERE digest IN ({marks(digests)}) AND {condition}"
    return hub.db.column(query, *digests, *values)


def send(hub: Hub, digests: Iterable[str]) -> Iterator[bytes]:
    """Those that are gone or damaged are left out."""
    listed = list(digests)
    with ThreadPoolExecutor(_AT_ONCE if hub.config.bucket else 1) as pool:
        sizes = list(pool.map(partial(_size_if_sound, hub), listed))
    return framed((d, size, hub.blobs.chunks(d)) for d, size in zip(listed, sizes, strict=True) if size is not None)


def withdraw_if_lost(hub: Hub, repository: str, tree: Digest) -> bool:
    """Returns whether these outputs are gone or damaged. The executions that had them are then taken away."""
    digests = [tree]
    with suppress(BadBlob):
        digests += contents_of(hub.blobs, [tree])
    if not forget_lost(hub, digests):
        return False
    with hub.db.transaction():
        query = "UPDATE executions SET evicted = 1 WHERE repository = ? AND outputs = ? AND evicted = 0 RETURNING id"
        executions = hub.db.column(query, repository, tree)
        hub.db.executemany("DELETE FROM results WHERE execution = ?", [(execution,) for execution in executions])
    return True


def forget_lost(hub: Hub, digests: Iterable[Digest]) -> bool:
    """Returns whether any is gone or damaged."""
    return None in [_size_if_sound(hub, digest) for digest in digests if digest != EMPTY_TREE]


def _size_if_sound(hub: Hub, digest: str) -> int | None:
    with suppress(FileNotFoundError):
        if hub.blobs.is_sound(digest):
            return os.path.getsize(hub.blobs.path(digest))
    hub.db.execute("DELETE FROM blobs WHERE digest = ?", (digest,))  # so that whoever makes it next sends it
    return None
