"""Blobs in an S3-compatible bucket, with this machine's disk in front."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from keyrun.model.errors import MachineError
from keyrun.model.ids import Digest
from keyrun.store.blobs import BadBlob, Blobs


class BucketBlobs(Blobs):
    def __init__(self, folder: str, staging: str, bucket: S3Store) -> None:
        super().__init__(folder, staging)
        self._bucket = bucket

    def put_chunks(self, chunks: Iterable[bytes], digest: Digest) -> None:
        super().put_chunks(chunks, digest)
        with bucket_errors():
            self._bucket.put(_name(digest), Path(self.path(digest)))

    def chunks(self, digest: str) -> Iterator[bytes]:
        if not os.path.exists(self.path(digest)):
            try:
                with bucket_errors():
                    super().put_chunks(map(bytes, self._bucket.get(_name(digest)).stream(1 << 20)), Digest(digest))
            except FileNotFoundError:
                raise BadBlob(digest, damaged=False) from None
        yield from super().chunks(digest)

    def delete(self, digest: str) -> None:
        with suppress(FileNotFoundError), bucket_errors():
            self._bucket.delete(_name(digest))
        super().delete(digest)

    def _reuse(self, digest: Digest, size: int) -> bool:
        return False  # the copy here says nothing of the bucket


def open_bucket(url: str, endpoint: str | None = None, region: str | None = None) -> S3Store:
    given: Any = {name: value for name, value in (("endpoint", endpoint), ("region", region)) if value}
    with bucket_errors():
        options: Any = {"allow_http": str(endpoint).startswith("http:"), "timeout": "30m"}
        bucket = S3Store.from_url(url, config=given, client_options=options, retry_config={"max_retries": 4})
        bucket.list_with_delimiter("none")  # a wrong address or key should stop the start, and not the first task
    return bucket


@contextmanager
def bucket_errors() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        message = f"the bucket failed: {str(error).splitlines()[0]}"
        raise MachineError("bucket_unavailable", message, "Check [bucket] in keyrun.toml, and its keys.") from None


def _name(digest: str) -> str:
    return f"blobs/{digest[:2]}/{digest}"
