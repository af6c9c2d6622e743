"""What a file in `systems` declares, and from a system's name to its client."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import import_module
from typing import NamedTuple

from keyrun.forge.clients import locate
from keyrun.forge.github_app import App
from keyrun.forge.names import ForgeKind, System
from keyrun.forge.queues import systems
from keyrun.forge.queues.protocol import Queue


class Given(NamedTuple):
    """The repository's address, and the options of `pool connect`."""

    clone_url: str
    url: str | None
    project: str | None
    queue: str | None


class Place(NamedTuple):
    api_url: str
    project: str
    queue: str = ""


class Launch(NamedTuple):
    """What a host knows when it starts a runner. The paths are the sandbox's."""

    name: str
    label: str
    timeout_s: float
    settings: Mapping[str, str]
    """From `Queue.register`."""
    gate: str
    own: str
    work: str
    hook: str
    """A script that returns only if the job that has been taken may start."""
    once_admitted: str
    """Lines of shell that do the same, for a runner that is bound to its job."""


class Program(NamedTuple):
    script: str
    env: Mapping[str, str] = {}
    secrets: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    """In the sandbox's own folder."""


class CiSystem(NamedTuple):
    title: str
    locate: Callable[[Given], Place | None]
    open: Callable[[Place, App | str], Queue]
    program: Callable[[Launch], Program]
    """It must use `hook` or `once_admitted`, unless pools/host/relays.py fetches its job for it."""
    lists_releases: bool = False
    """Hosts download its runner, which need not be installed."""
    assigns_unseen: bool = False
    """It may give an idle runner a job that the host does not see first, so only it can say that one may go."""


def system_named(name: System) -> CiSystem:
    system: CiSystem = import_module(f"{systems.__name__}.{name}").SYSTEM
    return system


@lru_cache(1024)
def open_queue(system: System, api_url: str, project: str, queue: str, access: App | str) -> Queue:
    """Clients are kept, for they remember rate limits, installation tokens and answers."""
    return system_named(system).open(Place(api_url, project, queue), access)


def on_forge(kind: ForgeKind, given: Given) -> Place | None:
    """For a system that is part of a forge."""
    url = f"{given.url}/{given.project}" if given.url and given.project else given.clone_url
    found = locate(url, kind, may_probe=False)
    return Place(found.api_url, found.slug) if found else None
