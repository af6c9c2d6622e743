"""From what a task asks for to the environment, by digest, that enters its key."""

from collections.abc import Callable
from functools import cache

from keyrun.model.environment import Environment, Package, Root, packages_digest
from keyrun.model.errors import DefinitionError
from keyrun.model.ids import Digest
from keyrun.model.task import Needs, Task
from keyrun.store.results import Results
from keyrun.toolchains import builtin, host
from keyrun.toolchains.lock import PATH, ROOT, Lock, request_for

Solver = Callable[[list[str], str], tuple[Package, ...]]
"""From toolchains and a platform."""
HostPrinter = Callable[[tuple[str, ...]], Digest]
"""From the paths of host()."""


def requests_of(needs: Needs) -> list[str]:
    """The entries that a lock must have for these needs."""
    own_root = needs.image is not None or needs.host_paths is not None
    return ([] if own_root else [ROOT]) + ([request_for(needs.toolchains)] if needs.toolchains else [])


def first_resolution(results: Results, solve: Solver, request: str, platform: str) -> tuple[Package, ...]:
    """With no lock, the store keeps the first answer, so that a new release upstream moves no key."""
    packages = builtin.pinned(request, platform) or results.resolution(platform, request)
    if packages is None:
        results.keep_resolution(platform, request, solve(builtin.toolchains_for(request, platform), platform))
        packages = results.resolution(platform, request)
    assert packages is not None
    return packages


class Resolver:
    def __init__(self, results: Results, solve: Solver, fingerprint: HostPrinter = host.fingerprint) -> None:
        self._results = results
        self._solve = solve
        self._host_fingerprint = cache(fingerprint)

    def environment(self, task: Task, lock: Lock | None) -> Environment:
        needs = task.needs
        platform = needs.platform or (lock.platform if lock else host.host_platform())
        pins = {request: self._packages(task, lock, request, platform) for request in requests_of(needs)}
        if needs.image is not None:
            root = Root("oci", Digest(needs.image.rpartition(":")[2]), image=needs.image)
        elif needs.host_paths is not None:
            root = Root("host", self._host_fingerprint(needs.host_paths), host_paths=needs.host_paths)
        else:
            root = Root("base", packages_digest(pins[ROOT]), pins[ROOT])
        return Environment(platform, root, needs.toolchains, pins.get(request_for(needs.toolchains), ()))

    def _packages(self, task: Task, lock: Lock | None, request: str, platform: str) -> tuple[Package, ...]:
        if lock is None:
            try:
                return first_resolution(self._results, self._solve, request, platform)
            except DefinitionError as error:
                error.at = task.at
                raise
        if (platform, request) not in lock.pins:
            what = "the base root" if request == ROOT else request
            message = f'task "{task.name}" needs {what} for {platform}, which {PATH} does not pin'
            raise DefinitionError("lock_outdated", message, f"Run `keyrun lock` and commit {PATH}.", task.at)
        return lock.pins[platform, request]


class UnsolvedResolver(Resolver):
    """For comparing commits with each other: a toolchain that no lock pins stands for itself. Never for keys."""

    def _packages(self, task: Task, lock: Lock | None, request: str, platform: str) -> tuple[Package, ...]:
        pinned = lock.pins.get((platform, request)) if lock else None
        specs = (spec.partition("@") for spec in request.split())
        stand_ins = (Package("", f"noarch/{name}-{version}-0.conda", Digest("")) for name, _, version in specs)
        return pinned or tuple(stand_ins)
