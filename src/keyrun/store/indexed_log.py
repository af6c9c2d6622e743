"""Reading any lines of a log of any size, with flat memory."""

import io
import os
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import IO

from keyrun.model.ids import Digest
from keyrun.model.units import KIB, MIB
from keyrun.store.store import Store

_BLOCK = 64 * KIB
_WORTH_REMEMBERING = MIB


class IndexedLog:
    def __init__(self, stream: IO[bytes], ends: "array[int]") -> None:
        """`ends` has, for each block, how many lines have ended before it, and last how many end at all."""
        self._stream = stream
        self._ends = ends
        self.size = stream.seek(0, os.SEEK_END)
        stream.seek(max(0, self.size - 1))
        self.lines = ends[-1] + (stream.read(1) not in (b"", b"\n"))

    @staticmethod
    def of_bytes(data: bytes) -> "IndexedLog":
        return IndexedLog(io.BytesIO(data), _count([data]))

    @staticmethod
    def of_blob(store: Store, digest: Digest) -> "IndexedLog":
        """The first time, one pass checks its digest and counts its lines."""
        blobs, memo = store.blobs, f"lines-{digest}"
        if (known := store.recall(memo)) and os.path.exists(blobs.path(digest)):
            size, *rest = array("q", known)
            blobs.check(digest, size)
            ends = array("q", rest)
        else:
            ends = _count(blobs.chunks(digest))
            if (size := os.path.getsize(blobs.path(digest))) > _WORTH_REMEMBERING:
                store.remember(memo, array("q", [size, *ends]).tobytes())
        return IndexedLog(open(blobs.path(digest), "rb"), ends)

    def close(self) -> None:
        self._stream.close()

    def read(self, first: int, count: int, width: int) -> Iterator[tuple[bytes, bool]]:
        """Each line's first `width` bytes, and whether it has more."""
        is_cut = True
        for number in range(first, min(first + count, self.lines + 1)):
            if is_cut:
                self._seek(number)
            line = self._stream.readline(width + 1).removesuffix(b"\n")
            yield line[:width], (is_cut := len(line) > width)

    def pieces(self, first: int) -> Iterator[bytes]:
        """From a line on. A piece ends with a line, unless that is very long."""
        if first <= self.lines:
            self._seek(first)
            while piece := self._stream.read(MIB) + self._stream.readline(_BLOCK):
                yield piece

    def _seek(self, line: int) -> None:
        block = max(0, bisect_left(self._ends, line - 1) - 1)
        self._stream.seek(block * _BLOCK)
        data = self._stream.read(_BLOCK)
        rest = data.split(b"\n", line - 1 - self._ends[block])[-1]
        self._stream.seek(block * _BLOCK + len(data) - len(rest))


def _count(chunks: Iterable[bytes]) -> "array[int]":
    ends, total, filled = array("q", [0]), 0, 0
    for chunk in chunks:
        start = 0
        while start < len(chunk):
            stop = min(len(chunk), start + _BLOCK - filled)
            total, filled, start = total + chunk.count(b"\n", start, stop), filled + stop - start, stop
            if filled == _BLOCK:
                ends.append(total)
                filled = 0
    ends.append(total)
    return ends
