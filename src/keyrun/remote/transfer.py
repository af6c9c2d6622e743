"""Moving blobs between a store and a server. Every one is checked against its digest on arrival."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from keyrun.db.protocol import batches
from keyrun.model.ids import Digest
from keyrun.model.results import Execution
from keyrun.model.units import MIB
from keyrun.remote.client import Client
from keyrun.remote.frames import framed, unframed
from keyrun.store.blobs import BadBlob
from keyrun.store.store import Store
from keyrun.store.trees import EMPTY_TREE, contents_of

_UPLOAD = 64 * MIB
"""Smaller blobs share a request of up to this size."""


class Shelf(NamedTuple):
    """The blobs that one lease, run or repository may read."""

    client: Client
    path: str
    query: Mapping[str, Any] = {}

    @contextmanager
    def spooled(self, store: Store, what: str, digests: list[str]) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile(dir=store.scratch) as spool:
            body = {"digests": digests}
            with self.client.open("POST", f"{self.path}/{what}", query=dict(self.query), json=body) as response:
                spool.writelines(response.iter_bytes())
            spool.seek(0)
            yield spool

    def fetch(self, store: Store, digests: Iterable[Digest], *, must: bool = True) -> None:
        """With `must`, it raises BadBlob if the server no longer has one."""
        for batch in batches(digest for digest in set(digests) - {EMPTY_TREE} if not store.blobs.keep(digest)):
            wanted = set(batch)
            with self.spooled(store, "blobs", batch) as spool:
                for digest, _, chunks in unframed(spool):
                    store.blobs.put_chunks(chunks, digest)
                    wanted.discard(digest)
            if wanted and must:
                raise BadBlob(min(wanted), damaged=False)

    def fetch_trees(self, store: Store, trees: Iterable[Digest]) -> None:
        listed = list(trees)
        self.fetch(store, listed)
        self.fetch(store, contents_of(store.blobs, listed))


def upload(client: Client, store: Store, lease: str, execution: Execution) -> None:
    blobs = store.blobs
    digests = {*execution.blobs, *execution.trees, *contents_of(blobs, execution.trees)} - {EMPTY_TREE}
    for batch in batches(digests):
        group: list[tuple[str, int]] = []
        missing = client.post(f"/leases/{lease}/missing", digests=batch)["digests"]
        for position, digest in enumerate(missing, 1):
            group.append((digest, os.path.getsize(blobs.path(digest))))
            if position == len(missing) or sum(size for _, size in group) >= _UPLOAD:
                content = framed((digest, size, blobs.chunks(digest)) for digest, size in group)
                client.call("PUT", f"/leases/{lease}/upload", content=content)
                group = []
