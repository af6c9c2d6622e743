"""Tasks and checks, as the definitions declare them.

Values that exist once per task are named tuples: a plan builds tens of thousands of them.
"""

from typing import Literal, NamedTuple

from keyrun.model.errors import Location

Level = Literal["sealed", "declared", "open", "reproducible"]
REACH: dict[Level, int] = {"reproducible": 0, "sealed": 0, "declared": 1, "open": 2}
Cache = Literal["go-build", "sccache", "ccache"]
Kind = Literal["build", "test", "lint"]
Stamp = Literal["version", "commit", "time"]
SECRET_NAME = r"(?!(?:LD_|KEYRUN_|GLIBC_|GCONV_)|(?:PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|CI)$)[A-Z][A-Z0-9_]{0,99}"
SECRET_NAME_HINT = "Use capitals, digits and _, such as DEPLOY_TOKEN, and no name that the sandbox or the loader sets."
ENVIRONMENT_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,59}"


class Service(NamedTuple):
    command: tuple[str, ...]
    ready: tuple[str, ...]
    timeout_ms: int


class Recipe(NamedTuple):
    """The part of a task that enters its key exactly as it was declared."""

    command: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    workdir: str
    level: Level
    timeout_ms: int
    cpus: int
    memory: int
    retries: int
    services: tuple[Service, ...]
    outputs: tuple[str, ...]
    reports: tuple[str, ...]
    git: bool
    hosts: tuple[str, ...] = ()
    """What a declared task may fetch from besides the registries: HOST, HOST:PORT or *.DOMAIN, in lower case."""
    caches: tuple[Cache, ...] = ()
    emits: str = ""
    machine_exit_codes: tuple[int, ...] = ()
    """Those by which the command says that the machine failed."""
    gpus: int = 0
    secrets: tuple[str, ...] = ()
    kvm: bool = False


class Patterns(NamedTuple):
    """Which files of the repository to take."""

    paths: tuple[str, ...] = ()
    globs: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    generated: tuple[tuple[str, str], ...] = ()
    """Paths and texts, in place of what the tree has there."""
    found: tuple[str, ...] = ()
    """Paths that a rule found. Unlike the others, they may match nothing."""
    handles: tuple[tuple[str, bool], ...] = ()
    """Until definitions are loaded: what rules found, and whether to take more of it than the generated files."""


class Needs(NamedTuple):
    """What a task asks to run on. It is resolved to an Environment."""

    toolchains: tuple[str, ...] = ()
    image: str | None = None
    host_paths: tuple[str, ...] | None = None
    """None unless the task uses host()."""
    platform: str | None = None


class Task(NamedTuple):
    name: str
    kind: Kind
    at: Location
    recipe: Recipe
    inputs: Patterns
    needs: Needs
    deps: tuple[str, ...]
    after: tuple[str, ...] = ()
    """Tasks to wait for if they are about to run anyway. It only orders."""
    stamps: tuple[tuple[str, Stamp], ...] = ()
    """Variables that join its recipe once the commit is known, so that definitions stay cached between commits."""


def unsharded(name: str) -> str:
    """Shards are named NAME#1, NAME#2 and so on, and no other name has a #."""
    return name.partition("#")[0]


class Check(NamedTuple):
    name: str
    at: Location
    always: tuple[str, ...]
    if_affected: tuple[str, ...]
    required_on: tuple[str, ...]
    post_merge: bool


class Deliver(NamedTuple):
    name: str
    at: Location
    artifacts: tuple[tuple[str, str], ...]
    """Each one's name in a registry, and its task."""
    environment: str
    on: Literal["verified", "manual"]


class Definitions(NamedTuple):
    tasks: dict[str, Task]
    """By name. Every task comes after its dependencies."""
    checks: dict[str, Check]
    notes: tuple[str, ...] = ()
    """What discovery and rules could not handle."""
    deliveries: tuple[Deliver, ...] = ()
