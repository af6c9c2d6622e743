"""What every operation starts from: the store, the repository and someone to tell."""

import os
import sqlite3
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from keyrun.db.connection import set_aside_if_damaged
from keyrun.define.load import Loader
from keyrun.define.tree import Surroundings
from keyrun.model.environment import ANY_GPU, Package
from keyrun.model.ids import GitId
from keyrun.model.observer import Observer
from keyrun.model.task import Task
from keyrun.plan import manifest as manifests
from keyrun.source.files import SourceFiles
from keyrun.source.objects import Objects
from keyrun.source.repository import Repository
from keyrun.store.disk import as_machine_error
from keyrun.store.settings import read_settings
from keyrun.store.store import RECORDS, Store
from keyrun.toolchains.resolve import Resolver

if TYPE_CHECKING:
    from keyrun.local.backlog import Backlog
    from keyrun.local.borrowed import Lender
    from keyrun.local.lookup import Lookup
    from keyrun.local.project import Project
    from keyrun.local.trials import Trials

T = TypeVar("T")


class Session:
    def __init__(self, store: Store, folder: str, observer: Observer) -> None:
        self.store = store
        self.folder = folder
        self.observer = observer
        self.cancel = threading.Event()
        self.interrupted = threading.Event()
        """Canceled from outside, and not by the operation itself."""
        self.can_repeat = True
        """False once an open task has started, which may have changed the world."""
        self.new_objects = os.path.join(store.scratch, "objects")
        """Where a snapshot of the working tree puts what the repository lacks."""

    @cached_property
    def repository(self) -> Repository:
        return Repository(self.folder)

    @cached_property
    def objects(self) -> Objects:
        os.makedirs(self.new_objects, exist_ok=True)
        return Objects(self.repository, [self.new_objects, self.store.git_objects])

    @cached_property
    def sources(self) -> SourceFiles:
        return SourceFiles(self.repository, self.objects)

    @cached_property
    def checkout(self) -> str:
        """What history is kept under. Each clone and each worktree has its own."""
        return os.fsencode(self.repository.git_dir).decode(errors="backslashreplace")

    @cached_property
    def target_checkout(self) -> str | None:
        """The history of the branch that this one is to be merged into."""
        return None

    @cached_property
    def clone(self) -> str:
        """What tests' records are kept under. Its worktrees share them."""
        return os.fsencode(self.repository.common_dir).decode(errors="backslashreplace")

    @cached_property
    def loader(self) -> Loader:
        return Loader(self.store, self.checkout, self.observer)

    @cached_property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.objects, self.sources, self.store.settings.cache, self.loader.memory)

    @cached_property
    def lender(self) -> "Lender | None":
        """The server whose results this machine reads."""
        if not (os.environ.get("KEYRUN_SERVER") and os.environ.get("KEYRUN_TOKEN")):
            return None
        from keyrun.local.borrowed import Lender

        return Lender(self)

    def encode_own(self, manifest: manifests.Manifest) -> bytes:
        return manifests.encode_own(manifest)

    def resolver(self) -> Resolver:
        return Resolver(self.store.results, self.solve)

    def gpu_kind(self, platform: str) -> str:
        """For a task with GPUs, if no lock pins their model and driver."""
        from keyrun.execute.gpus import gpus_here
        from keyrun.sandbox.vm.settings import read_vm_settings

        return gpus_here(read_vm_settings().gpu).get(0, ANY_GPU)

    def describe(self, commit: GitId) -> str:
        """Git's own choice of how many digits to show would differ between clones."""
        return (
            self.repository.git("describe", "--tags", "--always", "--abbrev=12", commit)
            .decode(errors="replace")
            .strip()
        )

    def open_backlog(
        self, project: "Project", tasks: Mapping[str, Task], lookup: "Lookup", observer: Observer, jobs: int | None
    ) -> "Backlog":
        from keyrun.local.misses import Misses  # the sandbox costs an all-hit run nothing

        return Misses(project, tasks, lookup, observer, jobs)

    def open_trials(self) -> "Trials":
        from keyrun.local.trials import LocalTrials

        return LocalTrials(self)

    def interrupt(self) -> None:
        self.interrupted.set()
        self.cancel.set()

    def resume(self) -> None:
        """After the operation has canceled its own executions."""
        self.cancel.clear()
        if self.interrupted.is_set():
            self.cancel.set()

    def solve(self, toolchains: list[str], platform: str) -> tuple[Package, ...]:
        from keyrun.toolchains.conda import Conda

        return Conda(self.store.settings.cache, self.observer, self.cancel).solve(toolchains, platform)

    def close(self) -> None:
        if "objects" in vars(self):
            self.objects.close()
        if lender := vars(self).get("lender"):
            lender.close()


def in_session(folder: str, observer: Observer, operation: Callable[[Session], T]) -> T:
    session = None

    def with_session(store: Store) -> T:
        nonlocal session
        with closing(session := Session(store, folder, observer)):
            return operation(session)

    return in_store(observer, with_session, lambda: session is None or session.can_repeat)


def in_store(observer: Observer, operation: Callable[[Store], T], can_repeat: Callable[[], bool] = lambda: True) -> T:
    """Damaged records cost their results, but not the operation: it starts again on new ones."""
    settings = read_settings()

    def attempt() -> T:
        with Store(settings) as store:
            return operation(store)

    try:
        try:
            return attempt()
        except sqlite3.DatabaseError as error:
            if kept := set_aside_if_damaged(os.path.join(settings.home, RECORDS), error):
                observer.warning(f"the records were damaged ({error}); starting new ones, and keeping {kept}")
            # Even if they are sound now: another process may have just replaced them.
            if not can_repeat():
                raise
            return attempt()
    except (OSError, sqlite3.DatabaseError) as error:
        raise as_machine_error(error, settings.home) from error
