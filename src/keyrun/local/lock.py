"""`keyrun lock`: pins the root, the toolchains and the platform."""

import os
from dataclasses import dataclass

from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.environment import Package
from keyrun.model.errors import DefinitionError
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
class Locked:
    path: str
    platform: str
    changed: bool
    pins: list[Pin]


def write_lock(session: Session, *, update: bool, platform: str | None) -> Locked:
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

    pins: dict[tuple[str, str], tuple[Package, ...]] = {}
    for task in project.definitions.tasks.values():
        for entry in ((task.needs.platform or platform, request) for request in requests_of(task.needs)):
            try:
                pins[entry] = pins.get(entry) or resolve(*entry)
            except DefinitionError as error:
                error.at = task.at
                raise project.with_source(error) from None

    new = lock.Lock(platform, pins)
    if new != old:
        write_atomically(os.path.join(session.repository.folder, lock.PATH), lock.render(new).encode())
    if session.repository.ignored([lock.PATH]) and old is None:
        session.observer.warning(f"git ignores {lock.PATH}, so it has no effect until you `git add -f` it")
    listed = [Pin(*entry, len(found), found != old_pins.get(entry)) for entry, found in sorted(pins.items())]
    return Locked(lock.PATH, platform, new != old, listed)
