"""A repository's warm disk on this host. Jobs see it under an overlay, and each refresh makes a new version."""

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack
from tempfile import TemporaryFile

from keyrun.model.ids import digest_of
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.vm.confined import run_confined
from keyrun.store.folders import settle
from keyrun.store.locks import FileLock
from keyrun.store.sealed import SealedFolders

_UNUSED_S = 14 * 24 * 3600
# One mount, or nothing could be linked. tar replaces a file and does not write into it, so older versions stay whole.
_REFRESH = 'cd "/disks/$1" && { [ -z "$2" ] || cp -al "../$2/." .; } && exec tar -xf "/proc/self/fd/$3" _work'


class WarmDisk:
    """For one job. A version is named by when the disk was last empty, and when it was made."""

    def __init__(self, home: str, repository: str, limit: int, sandbox: Namespaces) -> None:
        os.makedirs(folder := f"{home}/{digest_of(repository.encode())[:32]}", exist_ok=True)
        self.versions = SealedFolders(folder, linked=True)
        self._limit, self._sandbox, self._lock = limit, sandbox, f"{folder}.lock"
        self._own: str | None = None
        if limit:
            os.utime(folder)

    def open(self, cleanup: ExitStack) -> str | None:
        """The newest version, which stays until `cleanup`."""
        with FileLock.take(self._lock):
            if (newest := self._newest()) and self._limit:
                cleanup.enter_context(self.versions.pin(newest))
                self._own = newest
                return self.versions.path(newest)
        return None

    def refresh(self, archive: Iterable[bytes]) -> str | None:
        """Returns the new version. One that has outgrown its limit is dropped, and the disk starts again."""
        with TemporaryFile(dir=self.versions.folder) as spool:
            spool.writelines(archive)
            spool.flush()
            os.fchmod(spool.fileno(), 0o444)
            with FileLock.take(self._lock):
                newest = self._newest()
                if self._own and (not newest or _era(newest) != _era(self._own)):
                    return None  # what the job has added rests on what is gone
                name = f"{_era(newest) if newest else time.time_ns()}-{time.time_ns()}"
                self.versions.ensure(name, lambda staging: self._build(staging, newest, spool.fileno()))
                sizes = {other: size for other, _, size in self.versions.entries()}
                for other in sizes:
                    if other != name or sizes[name] > self._limit:
                        self._retire(other)
                return self.versions.path(name) if sizes[name] <= self._limit else None

    def _build(self, staging: str, base: str | None, archive: int) -> None:
        settle(staging, sandbox_owner())
        options = ["--bind", self._sandbox.launcher.reachable(self.versions.folder), "/disks"]
        command = ["/bin/sh", "-c", _REFRESH, "tar", os.path.basename(staging), base or "", str(archive)]
        run_confined(self._sandbox, options, command, archive)

    def _newest(self) -> str | None:
        made = (name for name, used, _ in self.versions.entries() if used and name[:1].isdigit())
        newest = max((name for name in made if not os.path.exists(self.versions.path(name) + ".old")), default=None)
        return newest if newest and self.versions.is_intact(newest) else None

    def _retire(self, name: str) -> None:
        """One that is in use goes at a later refresh."""
        if name and not self.versions.evict(name):
            open(self.versions.path(name) + ".old", "w").close()


def remove_unused(home: str) -> None:
    """Nothing tells a host that a repository has left its pool."""
    for entry in os.scandir(home):
        if entry.is_dir() and entry.stat().st_mtime < time.time() - _UNUSED_S:
            with FileLock.take(f"{entry.path}.lock"):
                versions = SealedFolders(entry.path, linked=True)
                for name in [name for name, _, _ in versions.entries() if name]:
                    versions.evict(name)


def _era(version: str) -> str:
    return version.partition("-")[0]
