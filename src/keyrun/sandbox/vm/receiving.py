"""Writing down the files that a guest sends. Nothing in them is believed, and no link is ever followed."""

import errno
import os
import struct
from collections.abc import Collection
from contextlib import suppress

from keyrun.model.files import path_bytes
from keyrun.sandbox.returns import Allowance, special_file
from keyrun.sandbox.vm.guest import wire
from keyrun.store.folders import FIXED_TIMES, remove_tree, write_all

_MAX_TARGET = 4095


class Receiver:
    """Empties the folder first. Only folders that it has made itself can be on a path."""

    def __init__(self, folder: str) -> None:
        remove_tree(folder)
        os.mkdir(folder)
        self._base = os.fsencode(folder) + b"/"
        self._folders: set[bytes] = {b""}
        self._file: int | None = None
        self._link: bytes | None = None
        self._left = 0
        self.expect((), (), 0)

    def expect(self, roots: Collection[str], watched: Collection[str], max_size: int) -> None:
        self._roots, self._watched = set(map(path_bytes, roots)), set(map(path_bytes, watched))
        self._ways_in = {way for path in self._roots | self._watched for way in _parents(path)}
        self._allowance = Allowance(max_size)

    def entry(self, data: bytes) -> None:
        self.end()
        try:
            (kind, size), path = wire.ENTRY_HEAD.unpack_from(data), data[wire.ENTRY_HEAD.size :]
        except struct.error:
            raise wire.Violation("an entry is cut short") from None
        if b"\0" in path or not {b"", b".", b".."}.isdisjoint(path.split(b"/")):
            raise wire.Violation(f"it sent the path {path[:200]!r}")
        if path.rpartition(b"/")[0] not in self._folders or not self._is_asked_for(kind, path):
            raise wire.Violation(f"it sent {path[:200]!r}, which was not asked for")
        self._allowance.admit_path(path)
        try:
            self._make(kind, size, path)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENAMETOOLONG):
                raise wire.Violation(f"it sent {path[:200]!r}: {error.strerror}") from None
            raise

    def data(self, data: bytes) -> None:
        if not 0 < len(data) <= self._left or (self._link and (len(data) < self._left or b"\0" in data)):
            raise wire.Violation("a file is not of the size that it announced")
        self._left -= len(data)
        if self._link:
            os.unlink(self._link)
            os.symlink(data, self._link)
            os.utime(self._link, FIXED_TIMES, follow_symlinks=False)
        elif self._file is not None:
            write_all(self._file, data)

    def end(self) -> None:
        self.close()
        if self._left:
            raise wire.Violation("a file is not of the size that it announced")

    def close(self) -> None:
        file, self._file, self._link = self._file, None, None
        if file is not None:
            os.utime(file, FIXED_TIMES)
            os.close(file)

    def _is_asked_for(self, kind: bytes, path: bytes) -> bool:
        if kind == wire.WAS_READ:
            return path in self._watched
        return (kind == wire.FOLDER and path in self._ways_in) or not self._roots.isdisjoint([path, *_parents(path)])

    def _make(self, kind: bytes, size: int, path: bytes) -> None:
        place = self._base + path
        if kind == wire.FOLDER:
            os.mkdir(place)
            self._folders.add(path)
        elif kind == wire.WAS_READ:
            self._watched.remove(path)
            with suppress(FileExistsError):
                os.close(_create(place, 0o644))
            os.utime(place, follow_symlinks=False)
        elif kind in (wire.FILE, wire.PROGRAM) or (kind == wire.LINK and 0 < size <= _MAX_TARGET):
            self._allowance.admit_bytes(size)
            self._file, self._left = _create(place, 0o755 if kind == wire.PROGRAM else 0o644), size
            self._link = place if kind == wire.LINK else None
        elif kind == wire.SPECIAL:
            raise special_file(path)
        else:
            raise wire.Violation("an entry is of no known kind")


def _create(place: bytes, mode: int) -> int:
    return os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def _parents(path: bytes) -> list[bytes]:
    """With the folder itself, which is empty."""
    names = path.split(b"/")
    return [b"/".join(names[:count]) for count in range(len(names))]
