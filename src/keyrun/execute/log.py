"""A task's log: bytes, streamed to disk, with flat memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO

from keyrun.execute.masking import Masker
from keyrun.model.ids import Digest
from keyrun.model.units import KIB, MIB, format_size
from keyrun.store.blobs import Blobs

_IN_MEMORY = 64 * KIB
_END_KEPT = MIB


class Log:
    """Past the limit it keeps the start and the end, where failures are, and the task goes on."""

    def __init__(self, path: str, limit: int, masked: Sequence[str] = ()) -> None:
        self._masker = Masker(masked) if masked else None
        self._path = path
        self._end_size = min(_END_KEPT, limit // 2)
        self._room = limit - self._end_size
        self._start = bytearray()
        self._file: IO[bytes] | None = None
        self._end = bytearray()
        self._dropped = 0
        self._at_line_start = True
        self.follower: Callable[[bytes], None] = lambda _: None
        """Is given all that is kept, so its line numbers are those of the stored log."""
        self.listener: Callable[[bytes], None] = lambda _: None
        """Likewise."""

    def write(self, data: bytes) -> None:
        self._keep(self._masker.feed(data) if self._masker else data)

    def flush(self) -> None:
        """Lets go of what might have been the start of a secret."""
        if self._masker:
            self._keep(self._masker.flush())

    def mask(self, data: bytes) -> bytes:
        return self._masker.mask(data) if self._masker else data

    def _keep(self, data: bytes) -> None:
        if not data:
            return
        self._at_line_start = data.endswith(b"\n")
        kept, beyond = data[: self._room], data[self._room :]
        self._room -= len(kept)
        self._append(kept)
        self._end += beyond
        if (excess := len(self._end) - self._end_size) > 0:
            self._dropped += excess
            del self._end[:excess]

    def note(self, text: str) -> None:
        line = f"keyrun: {text}\n".encode(errors="backslashreplace")
        self.write(line if self._at_line_start else b"\n" + line)

    def end(self) -> None:
        self.flush()
        if self._dropped:
            gap = f"\nkeyrun: {format_size(self._dropped)} left out here; KEYRUN_MAX_LOG_SIZE raises the limit\n"
            self._append(gap.encode())
        self._append(bytes(self._end))
        if self._file:
            self._file.flush()

    def store(self, blobs: Blobs) -> Digest:
        """After `end`."""
        return blobs.put_file(self._path)[0] if self._file else blobs.put(bytes(self._start))

    def chunks(self) -> Iterator[bytes]:
        """After `end`."""
        if self._file is None:
            yield bytes(self._start)
            return
        with open(self._path, "rb") as stream:
            yield from iter(lambda: stream.read(_IN_MEMORY), b"")

    def close(self) -> None:
        if self._file:
            os.unlink(self._path)
            with suppress(OSError):  # a full disk, which has been reported
                self._file.close()

    def _append(self, data: bytes) -> None:
        self.follower(data)
        self.listener(data)
        if self._file:
            self._file.write(data)
            return
        self._start += data
        if len(self._start) > _IN_MEMORY:
            self._file = open(self._path, "wb")  # noqa: SIM115
            self._file.write(self._start)
