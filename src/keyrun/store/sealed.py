"""Folders that are built once, mounted read-only, and built again if anything in them changes.

NAME is the folder. NAME.seal is written last and holds its seal and size; its time is the last use.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from keyrun.store.folders import remove_tree, seal_of, write_atomically
from keyrun.store.locks import FileLock


class SealedFolders:
    def __init__(self, folder: str, *, linked: bool = False) -> None:
        self.folder = folder
        self._linked = linked
        self.bytes_added = 0

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def pin(self, name: str) -> FileLock:
        """Keeps the folder from being evicted."""
        os.makedirs(self.folder, exist_ok=True)
        return FileLock.take(self.path(name) + ".pin", shared=True)

    def is_present(self, name: str) -> bool:
        return os.path.isdir(self.path(name)) and os.path.exists(self.path(name) + ".seal")

    def is_intact(self, name: str) -> bool:
        try:
            with open(self.path(name) + ".seal", "rb") as stream:
                recorded = stream.read().partition(b" ")[0]
        except FileNotFoundError:
            return False
        return os.path.isdir(self.path(name)) and recorded == seal_of(self.path(name), linked=self._linked)[0].encode()

    def ensure(self, name: str, build: Callable[[str], None]) -> str:
        """`build` fills the empty folder that it is given, which is renamed afterwards."""
        path = self.path(name)
        os.makedirs(self.folder, exist_ok=True)
        if not self.is_intact(name):
            with FileLock.take(path + ".lock"):
                if not self.is_intact(name):
                    self._build(path, build)
        os.utime(path + ".seal")
        return path

    def entries(self) -> Iterator[tuple[str, float, int]]:
        """Each folder's name, last use and size. Leftovers of a crash count as never used."""
        with suppress(FileNotFoundError):
            for name in {entry.partition(".")[0] for entry in os.listdir(self.folder)}:
                try:
                    with open(self.path(name) + ".seal", "rb") as stream:
                        yield name, os.fstat(stream.fileno()).st_mtime, int(stream.read().split()[1])
                except (FileNotFoundError, IndexError, ValueError):
                    yield name, 0, 0

    def evict(self, name: str) -> bool:
        path = self.path(name)
        pin = FileLock.try_take(path + ".pin")
        if pin is None:
            return False
        with pin, FileLock.take(path + ".lock"):
            self._remove(path)
        return True

    def _build(self, path: str, build: Callable[[str], None]) -> None:
        self._remove(path)
        staging = f"{path}.{os.urandom(4).hex()}.new"
        os.mkdir(staging)
        try:
            build(staging)
            os.rename(staging, path)
        finally:
            remove_tree(staging)
        seal, size = seal_of(path, linked=self._linked)
        write_atomically(path + ".seal", f"{seal} {size}".encode())
        self.bytes_added += size

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path + ".seal")
        name = os.path.basename(path)
        for entry in os.listdir(self.folder):
            if entry.partition(".")[0] == name and not entry.endswith((".pin", ".lock")):
                remove_tree(self.path(entry))
