"""KEYRUN_HOME, as one process sees it.

Each process is a session with a scratch folder, and holds that session's lock for as long as it
lives. So anyone can tell a live run from a killed one, and clear up after the latter.
"""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from typing import Self

from keyrun.db.connection import connect
from keyrun.db.protocol import Records
from keyrun.model.ids import Digest, Key
from keyrun.model.trust import LOCAL, Origin
from keyrun.store.blobs import Blobs
from keyrun.store.folders import make_state_folder, remove_tree, write_atomically
from keyrun.store.history import History
from keyrun.store.locks import FileLock, is_held
from keyrun.store.results import Results
from keyrun.store.sealed import SealedFolders
from keyrun.store.settings import Settings
from keyrun.store.tests import TestHistory
from keyrun.store.trees import EMPTY_TREE, check_tree

RECORDS = "records.db"
_DIGEST_SIZE = 32


class Store:
    def __init__(self, settings: Settings, origin: Origin = LOCAL) -> None:
        self.settings = settings
        make_state_folder(settings.home)
        self.sessions, self.claims, self.memos, self.git_objects = map(
            self._folder, ("sessions", "claims", "memos", "git-objects")
        )
        self.downloads, self.caches = map(self._folder, ("downloads", "caches"))
        self.node_cache = os.path.join(settings.home, "node-cache")
        """The blobs of `cache exec`. A purge removes them, so they are not among those that results stand on."""
        self.layers = SealedFolders(self._folder("layers"))
        self._cleanup = ExitStack()
        self.db = self._open_records()
        self.session = f"{time.time_ns() // 1_000_000}-{os.urandom(3).hex()}"
        self.scratch = os.path.join(self.sessions, self.session)
        self._alive = FileLock.take(self.scratch + ".lock")
        os.mkdir(self.scratch)
        self.blobs = self._open_blobs()
        self.results = Results(self.db, self.blobs, origin)
        self.history = History(self.db, self.is_alive)
        self.tests = TestHistory(self.db)
        self._other_bytes_added = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        remove_tree(self.scratch)
        self._alive.release()

    def is_alive(self, session: str) -> bool:
        return is_held(os.path.join(self.sessions, session + ".lock"))

    def clear_dead_sessions(self) -> list[str]:
        """Returns the live ones."""
        alive = []
        for session in {entry.removesuffix(".lock") for entry in os.listdir(self.sessions)}:
            if lock := FileLock.try_take(os.path.join(self.sessions, session + ".lock")):
                with lock:
                    remove_tree(os.path.join(self.sessions, session))
            else:
                alive.append(session)
        return alive

    def claim(self, key: Key) -> FileLock | None:
        """The right to execute a key, unless another task or process has it."""
        return FileLock.try_take(os.path.join(self.claims, key))

    def is_claimed(self, key: Key) -> bool:
        return is_held(os.path.join(self.claims, key))

    def check_outputs(self, tree: Digest) -> None:
        """Raises BadBlob unless a task could be given them."""
        if tree != EMPTY_TREE:
            check_tree(self.blobs, tree)

    def recall(self, name: str) -> bytes | None:
        """A memo is a cached computation: anything doubtful is simply absent."""
        try:
            with open(os.path.join(self.memos, name), "rb") as stream:
                digest, data = stream.read(_DIGEST_SIZE), stream.read()
                os.utime(stream.fileno())
        except OSError:
            return None
        return data if hashlib.sha256(data).digest() == digest else None

    def remember(self, name: str, data: bytes) -> None:
        write_atomically(os.path.join(self.memos, name), hashlib.sha256(data).digest() + data)
        self._other_bytes_added += len(data)

    def keep_git_objects(self, new_objects: str, ids: Iterable[str]) -> None:
        """Keeps uncommitted inputs, which `explain` and `repro` need after the working tree has moved on."""
        with suppress(FileNotFoundError):
            folders = set(os.listdir(new_objects))
            for git_id in ids:
                source = f"{new_objects}/{git_id[:2]}/{git_id[2:]}"
                if git_id[:2] in folders and os.path.exists(source):
                    kept = f"{self.git_objects}/{git_id[:2]}/{git_id[2:]}"
                    os.makedirs(os.path.dirname(kept), exist_ok=True)
                    with suppress(FileNotFoundError):
                        os.unlink(kept)
                    with suppress(FileExistsError):
                        os.link(source, kept)
                    self._other_bytes_added += os.stat(source).st_size

    def count_added(self, size: int) -> None:
        self._other_bytes_added += size

    def estimate_size(self) -> int | None:
        """Adds what this session wrote to the running estimate. None if the store was never measured."""
        added = self.blobs.bytes_added + self.layers.bytes_added + self._other_bytes_added
        self.blobs.bytes_added = self.layers.bytes_added = self._other_bytes_added = 0
        if added:
            self.db.execute("UPDATE usage SET bytes = bytes + ?", (added,))
        row = self.db.execute("SELECT bytes FROM usage").fetchone()
        return int(row[0]) if row else None

    def keep_within_bound(self) -> None:
        size = self.estimate_size()
        if size is None or size > self.settings.store_size:
            from keyrun.store.eviction import evict

            # Going a little below the bound spares the next runs the same work.
            evict(self, self.settings.store_size * 9 // 10, keep_own=True)

    def set_size(self, size: int) -> None:
        with self.db.transaction():
            self.db.execute("DELETE FROM usage")
            self.db.execute("INSERT INTO usage VALUES (?)", (size,))

    def _open_records(self) -> Records:
        return self._cleanup.enter_context(closing(connect(os.path.join(self.settings.home, RECORDS))))

    def _open_blobs(self) -> Blobs:
        return Blobs(self._folder("blobs"), self.scratch)

    def _folder(self, name: str) -> str:
        path = os.path.join(self.settings.home, name)
        with suppress(FileExistsError):
            os.mkdir(path)
        return path
