"""Locks between processes. The kernel frees them when their holder dies."""

import fcntl
import os
from contextlib import suppress
from typing import Self


class FileLock:
    def __init__(self, path: str, fd: int) -> None:
        self._path = path
        self._fd = fd

    @classmethod
    def take(cls, path: str, *, shared: bool = False) -> Self:
        return cls._take(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    @classmethod
    def try_take(cls, path: str) -> Self | None:
        try:
            return cls._take(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None

    @classmethod
    def _take(cls, path: str, operation: int) -> Self:
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(fd, operation)
            except BaseException:
                os.close(fd)
                raise
            if os.fstat(fd).st_nlink:
                return cls(path, fd)
            os.close(fd)  # its last holder removed it while we waited

    def release(self) -> None:
        """The last holder removes the file."""
        with suppress(BlockingIOError):
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(self._fd).st_nlink:
                os.unlink(self._path)
        os.close(self._fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def is_held(path: str) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False
