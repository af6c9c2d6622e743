"""This machine's copies of compilers' caches. Tasks see one under an overlay, and never write to it.

Entries arrive whole, by a rename, so tasks may be running. They leave only while no task has the copy pinned:
Go looks a file up, and hands its path to the compiler later.
"""

import filecmp
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from keyrun.model.files import parents
from keyrun.store.folders import Owner, walk
from keyrun.store.locks import FileLock
from keyrun.store.store import Store

ENTRY_TIME = 2**31 - 1
"""In the future. Go touches an entry that is over an hour old, which would copy it up, and trims old ones."""

_PIN = ".pin"


class CacheCopy:
    def __init__(self, store: Store, name: str, owner: Owner = None) -> None:
        self.folder = os.path.join(store.caches, name)
        self._store = store
        self._owner = owner

    def pin(self) -> FileLock:
        pin = FileLock.take(self.folder + _PIN, shared=True)
        self._make(self.folder)
        return pin

    def copy_to(self, folder: str) -> None:
        """For hosts with no overlays."""
        for path, info in walk(self.folder):
            target = folder + path[len(self.folder) :]
            if stat.S_ISDIR(info.st_mode):
                self._make(target)
            else:
                shutil.copyfile(path, target)
                self._settle(target)

    def has(self, entry: str) -> bool:
        return os.path.exists(f"{self.folder}/{entry}")

    def adopt(self, folder: str, entry: str) -> None:
        """Moves a plain file that a finished task wrote."""
        source, target = f"{folder}/{entry}", f"{self.folder}/{entry}"
        self._settle(source)
        if self.has(entry) and filecmp.cmp(source, target, shallow=False):
            return
        for parent in reversed(list(parents(entry))):
            self._make(f"{self.folder}/{parent}")
        os.rename(source, target)
        self._store.count_added(os.stat(target).st_blocks * 512)

    def entries(self) -> Iterator[tuple[str, float, int]]:
        """Each one's path, arrival and size. Reads through an overlay leave no trace, so its last use is not known."""
        for path, info in walk(self.folder):
            if not stat.S_ISDIR(info.st_mode):
                yield path, info.st_ctime, info.st_blocks * 512

    def evict(self, paths: Iterable[str]) -> bool:
        pin = FileLock.try_take(self.folder + _PIN)
        if pin is None:
            return False
        with pin:
            for path in paths:
                with suppress(FileNotFoundError):
                    os.unlink(path)
            for folder, _, _ in os.walk(self.folder, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        return True

    def _make(self, folder: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(folder)
        if self._owner is not None and os.stat(folder).st_uid != self._owner:
            os.chown(folder, self._owner, self._owner)

    def _settle(self, path: str) -> None:
        if self._owner is not None:
            os.chown(path, self._owner, self._owner)
        os.chmod(path, 0o644)
        os.utime(path, (ENTRY_TIME, ENTRY_TIME))


def cache_copies(store: Store) -> list[CacheCopy]:
    return [CacheCopy(store, name) for name in os.listdir(store.caches) if not name.endswith(_PIN)]
