"""`keyrun lock`: pins the root, the toolchains, rule libraries, the platform and shards' timings."""

import os
from dataclasses import dataclass

from keyrun.local.emitted import Emitted
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.local.timings import measured
from keyrun.model.environment import ANY_GPU, Package
from keyrun.model.errors import DefinitionError
from keyrun.model.ids import GitId
from keyrun.model.task import Task, unsharded
from keyrun.store.folders import write_atomically
from keyrun.toolchains import builtin, lock
from keyrun.toolchains.host import host_platform
from keyrun.toolchains.resolve import first_resolution, requests_of


@dataclass(frozen=True)
class Pin:
    platform: str
    request: str
    packages: int
    changed: bool


@dataclass(frozen=True)
class LibraryPin:
    git: str
    rev: str
    commit: GitId
    changed: bool


@dataclass(frozen=True)
class TimingPin:
    task: str
    seconds: float
    changed: bool


@dataclass(frozen=True)
class Locked:
    path: str
    platform: str
    changed: bool
    pins: list[Pin]
    libraries: list[LibraryPin]
    timings: list[TimingPin]
    gpu: str | None


def write_lock(
    session: Session, *, update: bool, timings: bool, platform: str | None, gpu: str | None = None
) -> Locked:
    """Without `update`, existing pins stay and new ones take what this machine has been using."""
    project = Project.open(session, None)
    try:
        old = project.lock
    except DefinitionError as error:
        if not update or error.code == "lock_too_new":
            raise
        old = None
    platform = platform or (old.platform if old else host_platform())
    old_pins = old.pins if old else {}

    def resolve(wanted_on: str, request: str) -> tuple[Package, ...]:
        if update:
            pinned = builtin.pinned(request, wanted_on) if request == lock.ROOT else None
            return pinned or session.solve(builtin.toolchains_for(request, wanted_on), wanted_on)
        kept = old_pins.get((wanted_on, request))
        return kept or first_resolution(session.store.results, session.solve, request, wanted_on)

    old_libraries = old.libraries if old else {}
    libraries: dict[tuple[str, str], GitId] = {}

    def pin_library(url: str, revision: str) -> GitId:
        from keyrun.define.libraries import Libraries

        kept = libraries.get((url, revision)) or (None if update else old_libraries.get((url, revision)))
        libraries[url, revision] = kept or Libraries(session.store.settings.cache).resolve(url, revision)
        return libraries[url, revision]

    project = Project(session, project.tree, None, pin_library)
    pins: dict[tuple[str, str], tuple[Package, ...]] = {}
    tasks = _with_last_emitted(project)
    for task in tasks:
        for entry in ((task.needs.platform or platform, request) for request in requests_of(task.needs)):
            try:
                pins[entry] = pins.get(entry) or resolve(*entry)
            except DefinitionError as error:
                error.at = task.at
                raise project.with_source(error) from None

    old_timings, pinned_timings = old.timings if old else {}, {}
    for name in sorted({unsharded(task.name) for task in tasks if "#" in task.name}):
        fresh = measured(session, name) if update or timings or name not in old_timings else None
        if found := fresh or old_timings.get(name):
            pinned_timings[name] = found

    if not any(task.recipe.gpus for task in tasks):
        gpu = ""
    elif not gpu:
        kept, here = old.gpu if old else "", session.gpu_kind(platform)
        gpu = here if here != ANY_GPU and (update or not kept) else kept

    new = lock.Lock(platform, pins, libraries, pinned_timings, gpu)
    if new != old:
        path = os.path.join(session.repository.folder, lock.PATH)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_atomically(path, lock.render(new).encode())
    if session.repository.ignored([lock.PATH]) and old is None:
        session.observer.warning(f"git ignores {lock.PATH}, so it has no effect until you `git add -f` it")
    listed = [Pin(*entry, len(found), found != old_pins.get(entry)) for entry, found in sorted(pins.items())]
    commits = [
        LibraryPin(*name, commit, commit != old_libraries.get(name)) for name, commit in sorted(libraries.items())
    ]
    timed = [TimingPin(name, each.seconds, each != old_timings.get(name)) for name, each in pinned_timings.items()]
    return Locked(lock.PATH, platform, new != old, listed, commits, timed, gpu or None)


def _with_last_emitted(project: Project) -> list[Task]:
    """What an emitter defines is known only from its last pass in this checkout."""
    store, emitted = project.session.store, Emitted(project)
    latest = store.history.latest(project.session.checkout)
    names = list(emitted.tasks)
    for name in names:
        if emitted.tasks[name].recipe.emits:
            execution = store.results.latest_verdict(latest[name].key) if name in latest else None
            if execution and execution.outputs:
                names += [new for new in emitted.read(emitted.tasks[name], execution.outputs) if new not in names]
            else:
                project.session.observer.warning(f'"{name}" has not run here, so what its tasks need is not pinned')
    return list(emitted.tasks.values())
