"""The store as one operation of a server sees it: shared records and blobs, and caches of its own machine."""

import os
from collections.abc import Mapping

from keyrun.db.protocol import Records
from keyrun.model.ids import Digest, Key
from keyrun.model.trust import Origin
from keyrun.store.blobs import Blobs
from keyrun.store.results import readable_by
from keyrun.store.settings import Settings
from keyrun.store.store import Store


class ServedStore(Store):
    def __init__(self, settings: Settings, origin: Origin, db: Records, blobs: Blobs) -> None:
        self._shared = db, blobs
        super().__init__(settings, origin)

    def is_alive(self, session: str) -> bool:
        """A server's runs outlive its processes."""
        return True

    def is_claimed(self, key: Key) -> bool:
        readable, values = readable_by(self.results.origin)
        query = f"SELECT 1 FROM jobs WHERE key = ? AND state != 'done' AND is_joinable = 1 AND {readable}"
        return bool(self.db.execute(query, (key, *values)).fetchall())

    def check_outputs(self, tree: Digest) -> None:
        """Results expire before their blobs, and whoever finds one gone takes its results away."""

    def _open_records(self) -> Records:
        return self._shared[0]

    def _open_blobs(self) -> Blobs:
        return self._shared[1]


def open_blobs(folder: str, staging: str, bucket: Mapping[str, str] | None) -> Blobs:
    """`bucket` has a `url`, and may have an `endpoint` and a `region`. Its keys come from the AWS_ variables.

    The folder's name is also the prefix there."""
    os.makedirs(folder, exist_ok=True)
    if bucket is None:
        return Blobs(folder, staging)
    from keyrun.store.bucket import BucketBlobs, open_bucket

    return BucketBlobs(folder, staging, open_bucket(**bucket), os.path.basename(folder))
