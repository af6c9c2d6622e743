"""Bytes on their way in. They have no name in any store until the last has come."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from typing import IO, Self

from keyrun.model.errors import UsageError
from keyrun.model.ids import Digest
from keyrun.model.units import MIB, format_size
from keyrun.store.folders import write_all

Chunks = AsyncIterable[bytes]


class Incoming:
    def __init__(self, staging: str, limit: int) -> None:
        self.path = f"{staging}/incoming-{os.urandom(8).hex()}"
        self.size = 0
        self._limit = limit
        self._hasher = hashlib.sha256()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Whoever wants the file has moved it by now."""
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    @property
    def digest(self) -> Digest:
        return Digest(self._hasher.hexdigest())

    async def take(self, chunks: Chunks) -> None:
        waiting, written = list[bytes](), 0
        async for chunk in chunks:
            self.size += len(chunk)
            if self.size > self._limit:
                raise too_large(self._limit)
            waiting.append(chunk)
            if self.size - written >= MIB:  # a busy disk may hold a write up, and must not hold up other requests
                await asyncio.to_thread(self._append, waiting)
                waiting, written = [], self.size
        self._append(waiting)

    def _append(self, chunks: list[bytes]) -> None:
        # Opened each time: a request that is canceled would otherwise close the file under this thread.
        fd, data = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), b"".join(chunks)
        try:
            self._hasher.update(data)
            write_all(fd, data)
        finally:
            os.close(fd)


async def at_once(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def from_stream(stream: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(stream.read, MIB):
        yield chunk


async def from_file(path: str, start: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
    with open(path, "rb", buffering=0) as stream:
        end = os.fstat(stream.fileno()).st_size if length is None else start + length
        while start < end:
            chunk = await _read(stream.fileno(), min(MIB, end - start), start)
            if not chunk:
                raise OSError(f"{path} has become shorter")
            start += len(chunk)
            yield chunk


async def _read(fd: int, size: int, offset: int) -> bytes:
    """What the kernel has in memory is read at once. Only a wait for the disk is worth a thread."""
    await asyncio.sleep(0)
    if _WITHOUT_WAITING:
        with suppress(OSError):
            if os.preadv(fd, [_PROBE], offset + size - 1, _WITHOUT_WAITING):
                return os.pread(fd, size, offset)
    return await asyncio.to_thread(os.pread, fd, size, offset)


_WITHOUT_WAITING: int = getattr(os, "RWF_NOWAIT", 0)
_PROBE = bytearray(1)


def too_large(limit: int) -> UsageError:
    hint = "The quotas under [cache] in keyrun.toml set the limit."
    return UsageError("too_large", f"an entry may have at most {format_size(limit)} here", hint)
