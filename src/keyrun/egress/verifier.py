"""Packages' files: from the store if they are there, and else checked before they are stored or served."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NamedTuple

from keyrun.egress.checksums import compute, kind_of
from keyrun.egress.messages import FetchError, Missing, NotFound, Reply, Unavailable, WrongPin, reply
from keyrun.egress.once import Once
from keyrun.egress.pins import Checksums
from keyrun.store.downloads import Downloads

_BINARY = {"content-type": "application/octet-stream"}
_SHOWN = 3


class Download(NamedTuple):
    name: str
    """For people, and what the store keeps it under, together with its checksum."""
    pins: Checksums
    fetch: Callable[[], IO[bytes]]
    published: Callable[[], str | None]
    """The checksum that its registry gives."""
    source: str = ""
    """Tells apart tasks that would fetch one file from different places."""


class Verifier:
    """Safe to share between threads."""

    def __init__(self, downloads: Downloads) -> None:
        self._downloads = downloads
        self._fetching: Once[None] = Once(keep=False)

    def serve(self, download: Download) -> Reply:
        try:
            expected = download.pins
            if not expected and (checksum := download.published()):
                expected = {checksum: "its index"}
            if not expected:
                return reply(download.fetch(), _BINARY)
            if not (kept := self._downloads.open(download.name, expected)):
                key = (download.name, download.source, *expected.items())
                self._fetching.get(key, lambda: self._admit(download, expected))
                kept = self._downloads.open(download.name, expected)
        except NotFound as error:
            raise Missing(f"{download.name} was not found: {error}") from None
        if not kept:
            raise Unavailable(f"{download.name} vanished from the store")
        stream, digest = kept
        return Reply(stream, digest, os.fstat(stream.fileno()).st_size, _BINARY, pinned=bool(download.pins))

    def _admit(self, download: Download, expected: Checksums) -> None:
        if kept := self._downloads.open(download.name, expected):  # by a fetch that ended a moment ago
            kept[0].close()
            return
        with download.fetch() as stream:
            found = [compute(kind, download.name, stream) for kind in sorted(set(map(kind_of, expected)))]
            if matching := [checksum for checksum in found if checksum in expected]:
                digest = reply(stream, {}).sha256
                for checksum in matching:
                    self._downloads.keep(download.name, checksum, stream, digest)
                return
            said = " or ".join(f"{checksum} in {who}" for checksum, who in list(expected.items())[:_SHOWN])
            problem = f"{download.name} was refused: it has {found[0]}, against {said}"
            if download.pins and self._is_genuine(download, found, stream):
                raise WrongPin(f"{problem}. The file is as it was published, so the lockfile is wrong")
            raise Unavailable(f"{problem}. It may have been tampered with")

    def _is_genuine(self, download: Download, found: list[str], stream: IO[bytes]) -> bool:
        if any(self._downloads.has(download.name, checksum) for checksum in found):
            return True
        with suppress(FetchError):
            if published := download.published():
                return compute(kind_of(published), download.name, stream) == published
        return False
