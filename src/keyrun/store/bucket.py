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

    def delete(self, digest: str) -> None:
        with suppress(FileNotFoundError), bucket_errors():
            self._bucket.delete(self._name(digest))
        super().delete(digest)

    def elsewhere(self, before: float) -> Iterator[str]:
        with bucket_errors():
            for page in self._bucket.list(self._prefix):
                yield from (os.path.basename(o["path"]) for o in page if o["last_modified"].timestamp() < before)

    def _send(self, digest: str) -> None:
        with bucket_errors():
            # Each piece on its way is in memory.
            self._bucket.put(self._name(digest), Path(self.path(digest)), max_concurrency=4)

    def _name(self, digest: str) -> str:
        return f"{self._prefix}/{digest[:2]}/{digest}"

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
