"""Sending files back to the host."""

import os
import stat
from collections.abc import Callable, Iterable

from . import wire


class Sender:
    """For one folder. Each entry goes once, and after the folder that holds it."""

    def __init__(self, folder: str, send: Callable[[int, int, bytes], None]) -> None:
        self._base = os.fsencode(folder) + b"/"
        self._send = send
        self._folders: set[bytes] = {b""}
        self._leaves: set[bytes] = set()

    def send_trees(self, roots: Iterable[bytes]) -> None:
        pending = [root for root in roots if self._reach(root)]
        while pending:
            path = pending.pop()
            if not path or stat.S_ISDIR(self._entry(path).st_mode):
                pending += [path + b"/" + name if path else name for name in os.listdir(self._base + path)]

    def send_those_read(self, paths: Iterable[bytes], unread_time: int) -> None:
        for path in paths:
            try:
                was_read = os.lstat(self._base + path).st_atime != unread_time
            except OSError:
                was_read = False
            if was_read and self._reach(path):
                self._send(wire.ENTRY, 0, wire.ENTRY_HEAD.pack(wire.WAS_READ, 0) + path)

    def _reach(self, path: bytes) -> bool:
        """Whether it exists, with no link on the way."""
        names = path.split(b"/")
        try:
            for count in range(1, len(names)):
                if (folder := b"/".join(names[:count])) not in self._folders:
                    if not stat.S_ISDIR(os.lstat(self._base + folder).st_mode):
                        return False
                    self._entry(folder)
        except FileNotFoundError:
            return False
        return os.path.lexists(self._base + path)

    def _entry(self, path: bytes) -> os.stat_result:
        info = os.lstat(self._base + path)
        if path in self._folders or path in self._leaves:
            return info
        (self._folders if stat.S_ISDIR(info.st_mode) else self._leaves).add(path)
        if stat.S_ISREG(info.st_mode):
            kind = wire.PROGRAM if info.st_mode & stat.S_IXUSR else wire.FILE
            self._send(wire.ENTRY, 0, wire.ENTRY_HEAD.pack(kind, info.st_size) + path)
            # Its access time must go on showing whether the task has read it.
            with open(os.open(self._base + path, os.O_RDONLY | os.O_NOATIME), "rb", buffering=0) as stream:
                while data := stream.read(wire.PIECE):
                    self._send(wire.DATA, 0, data)
        elif stat.S_ISLNK(info.st_mode):
            target = os.readlink(self._base + path)
            self._send(wire.ENTRY, 0, wire.ENTRY_HEAD.pack(wire.LINK, len(target)) + path)
            self._send(wire.DATA, 0, target)
        else:
            kind = wire.FOLDER if stat.S_ISDIR(info.st_mode) else wire.SPECIAL
            self._send(wire.ENTRY, 0, wire.ENTRY_HEAD.pack(kind, 0) + path)
        return info
