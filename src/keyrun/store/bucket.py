"""Blobs in an S3-compatible bucket, with this machine's disk in front."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from keyrun.model.errors import MachineError
from keyrun.model.ids import Digest
from keyrun.store.blobs import BadBlob, Blobs

_SMALLEST_PART, _MOST_PARTS = 5 << 20, 10_000
"""S3's limits on one upload."""


class BucketBlobs(Blobs):
    def __init__(self, folder: str, staging: str, bucket: S3Store, prefix: str) -> None:
        super().__init__(folder, staging)
        self._bucket = bucket
        self._prefix = prefix

    def put_chunks(self, chunks: Iterable[bytes], digest: Digest) -> None:
        super().put_chunks(chunks, digest)
        self._send(digest)

    def adopt(self, path: str, digest: Digest, size: int) -> None:
        super().adopt(path, digest, size)
        self._send(digest)

    def chunks(self, digest: str) -> Iterator[bytes]:
        if not os.path.exists(self.path(digest)):
            try:
                with bucket_errors():
                    pieces = self._bucket.get(self._name(digest)).stream(1 << 20)
                    super().put_chunks(map(bytes, pieces), Digest(digest))
            except FileNotFoundError:
                raise BadBlob(digest, damaged=False) from None
        yield from super().chunks(digest)

    def read(self, digest: str) -> bytes:
        with suppress(BadBlob):  # a damaged copy here is removed, and says nothing of the bucket's
            if os.path.exists(self.path(digest)):
                return super().read(digest)
        return super().read(digest)

    def is_sound(self, digest: str) -> bool:
        return (os.path.exists(self.path(digest)) and super().is_sound(digest)) or super().is_sound(digest)

    def delete(self, digest: str) -> None:
        with suppress(FileNotFoundError), bucket_errors():
            self._bucket.delete(self._name(digest))
        super().delete(digest)

    def elsewhere(self, before: float) -> Iterator[str]:
        with bucket_errors():
            for page in self._bucket.list(self._prefix):
                yield from (os.path.basename(o["path"]) for o in page if o["last_modified"].timestamp() < before)

    def _send(self, digest: str) -> None:
        path = Path(self.path(digest))
        with bucket_errors():
            # Each part on its way is in memory.
            self._bucket.put(self._name(digest), path, chunk_size=part_size(path.stat().st_size), max_concurrency=4)

    def _name(self, digest: str) -> str:
        return f"{self._prefix}/{digest[:2]}/{digest}"

    def _reuse(self, digest: Digest, size: int) -> bool:
        return False  # the copy here says nothing of the bucket


def part_size(size: int) -> int:
    return max(_SMALLEST_PART, -(-size // _MOST_PARTS))


def open_bucket(url: str, endpoint: str | None = None, region: str | None = None) -> S3Store:
    given: Any = {name: value for name, value in (("endpoint", endpoint), ("region", region)) if value}
    given["disable_bulk_delete"] = True  # blobs go one by one, and not every such service has that call
    # Silence must end a request well within the three minutes in which it is tried again.
    options: Any = {"allow_http": str(endpoint).startswith("http:"), "timeout": "30m", "read_timeout": "1m"}
    with bucket_errors():
        bucket = S3Store.from_url(url, config=given, client_options=options, retry_config={"max_retries": 4})
        bucket.list_with_delimiter("none")  # a wrong address or key should stop the start, and not the first task
    return bucket


@contextmanager
def bucket_errors() -> Iterator[None]:
    """Only a missing object stays a FileNotFoundError. obstore calls every 404 that, a missing bucket's too."""
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        if isinstance(error, FileNotFoundError) and (not code or code[1] == "NoSuchKey"):
            raise
        message = f"the bucket failed{f' with {code[1]}' if code else ''}: {str(error).splitlines()[0]}"
        raise MachineError("bucket_unavailable", message, "Check [bucket] in keyrun.toml, and its keys.") from None
