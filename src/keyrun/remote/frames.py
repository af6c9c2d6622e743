"""Many blobs in one body. Each is a line of `DIGEST SIZE` and then its bytes."""

import re
from collections.abc import Iterable, Iterator
from typing import IO

from keyrun.model.errors import UsageError
from keyrun.model.ids import Digest

_HEADER = re.compile(rb"([0-9a-f]{64}) ([0-9]{1,15})\n")
_CHUNK = 1 << 18


def framed(blobs: Iterable[tuple[str, int, Iterable[bytes]]]) -> Iterator[bytes]:
    """In pieces that are worth sending."""
    pending = bytearray()
    for digest, size, chunks in blobs:
        pending += f"{digest} {size}\n".encode()
        for chunk in chunks:
            pending += chunk
            if len(pending) >= _CHUNK:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending)


def unframed(stream: IO[bytes]) -> Iterator[tuple[Digest, int, Iterator[bytes]]]:
    """Each blob's chunks must be read to their end before the next is taken."""
    while line := stream.readline(100):
        if not (header := _HEADER.fullmatch(line)):
            raise UsageError("bad_blobs", "the body is not a series of blobs", "Start each with a line: DIGEST SIZE.")
        yield Digest(header[1].decode()), int(header[2]), _chunks(stream, int(header[2]))


def _chunks(stream: IO[bytes], left: int) -> Iterator[bytes]:
    while left:
        if not (chunk := stream.read(min(left, _CHUNK))):
            raise UsageError("bad_blobs", "the body ends inside a blob", "Send it again.")
        left -= len(chunk)
        yield chunk
