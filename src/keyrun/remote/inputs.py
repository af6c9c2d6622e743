"""Getting all that a manifest needs from a server. Git objects are hashed again when they are read."""

import os
import subprocess
import threading
from collections.abc import Iterable

from keyrun.execute.executor import Work
from keyrun.model.environment import Environment
from keyrun.model.errors import MachineError
from keyrun.plan.manifest import Manifest, identify
from keyrun.remote.messages import Spec
from keyrun.remote.transfer import Shelf
from keyrun.source.files import SourceFiles
from keyrun.source.objects import Objects
from keyrun.source.repository import GitFailed, open_bare
from keyrun.store.folders import remove_tree
from keyrun.store.locks import FileLock
from keyrun.store.loose import write_git_blob
from keyrun.store.store import Store

_OBJECTS_PER_PACK = 10_000


class Inputs:
    """The store's own git objects, as a repository with no history. Safe to share between threads."""

    def __init__(self, store: Store, id_length: int) -> None:
        self._store = store
        folder = os.path.join(store.settings.home, f"empty-{id_length}.git")
        with FileLock.take(folder + ".lock"):
            self._repository = open_bare(folder, id_length)
        self._objects = Objects(self._repository, [store.git_objects])
        self.sources = SourceFiles(self._repository, self._objects, self._large_file)
        self._this_thread = threading.local()

    def close(self) -> None:
        self._objects.close()

    def fetch(self, shelf: Shelf, manifest_text: str, spec: Spec) -> Work:
        """The work is executed on the same thread, where Git LFS content is fetched when it is first read."""
        self._this_thread.shelf = shelf
        store, manifest = self._store, Manifest.decode(manifest_text.encode())
        shelf.fetch(store, [spec.environment, *spec.generated, *filter(None, [spec.search])])
        environment = Environment.decode(store.blobs.read(spec.environment))
        if manifest.encode().decode() != manifest_text or identify(environment) != manifest.environment:
            message = "this keyrun does not read the task as the server wrote it"
            raise MachineError("version_mismatch", message, "Install the server's version of keyrun here.")
        for digest in spec.generated:
            write_git_blob(store.git_objects, store.blobs.read(digest).decode(), spec.id_length)
        if manifest.inputs or spec.search:
            listed = shelf.client.get(f"{shelf.path}/objects", **shelf.query)["digests"]
            self._unpack(shelf, [git_id for git_id in listed if not self._keep(git_id)])
        shelf.fetch_trees(store, manifest.deps)
        return Work(manifest, environment, spec.kind, None, uses_caches=spec.purpose != "repeat")

    def forget_all(self) -> None:
        """After one was found damaged."""
        for name in os.listdir(self._store.git_objects):
            remove_tree(os.path.join(self._store.git_objects, name))

    def _large_file(self, digest: str, pointer: bytes) -> Iterable[bytes]:
        self._this_thread.shelf.fetch(self._store, [digest])
        return self._store.blobs.chunks(digest)

    def _path(self, git_id: str) -> str:
        name = bytes.fromhex(git_id).hex()
        return f"{self._store.git_objects}/{name[:2]}/{name[2:]}"

    def _keep(self, git_id: str) -> bool:
        """Eviction goes by its time."""
        try:
            os.utime(self._path(git_id))
        except FileNotFoundError:
            return False
        return True

    def _unpack(self, shelf: Shelf, ids: list[str]) -> None:
        env = self._repository.env | {"GIT_OBJECT_DIRECTORY": self._store.git_objects}
        command = ["git", "-c", "core.looseCompression=1", "-c", "core.fsync=none", "unpack-objects", "-q"]
        for start in range(0, len(ids), _OBJECTS_PER_PACK):
            with shelf.spooled(self._store, "pack", ids[start : start + _OBJECTS_PER_PACK]) as pack:
                done = subprocess.run(command, cwd=self._repository.folder, env=env, stdin=pack, capture_output=True)
                if done.returncode:
                    raise GitFailed("unpack-objects", done.stderr)
                self._store.count_added(os.fstat(pack.fileno()).st_size)
