"""What a pool's hosts and their server say to each other."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.cache.rule import TokenClass
from keyrun.cache.values import Upstream
from keyrun.forge.queues.protocol import Conclusion, System
from keyrun.model.results import Isolation
from keyrun.pools.labels import Machine
from keyrun.remote.messages import ImageOrder

Ending = Literal["exited", "stopped", "refused", "timeout", "out_of_memory", "hung", "lost", "failed"]
Phase = Literal["wait", "start", "cache", "steps", "upload"]
PHASES: tuple[Phase, ...] = ("wait", "start", "cache", "steps", "upload")


class Condition(NamedTuple):
    """Of a host."""

    isolation: Isolation | None = None
    """What it is ready to start runners in."""
    image: str | None = None
    nests: bool = False
    problem: str | None = None


@dataclass(frozen=True)
class Enrolled:
    host: str
    pool: str
    heartbeat_s: float


@dataclass(frozen=True)
class Beat:
    stop: list[str]
    retire: list[str]
    """To stop unless they have a job by now."""
    isolation: Isolation
    images: ImageOrder | None


class Order(NamedTuple):
    runner: str
    name: str
    system: System
    repository: str
    label: str
    machine: Machine
    isolation: Isolation
    allowed_hosts: tuple[str, ...]
    timeout_s: float
    hung_after_s: float
    warm_disk: int
    reports: tuple[str, ...]
    env: tuple[str, ...]
    upstreams: list[Upstream]
    audience: str


@dataclass(frozen=True)
class Claimed:
    order: Order | None
    is_draining: bool = False


@dataclass(frozen=True)
class Registration:
    settings: dict[str, str]


@dataclass(frozen=True)
class Admission:
    decision: Literal["admitted", "refused", "unknown"]
    """It is unknown until the forge names the runner's job."""
    why: str = ""
    token_class: TokenClass | None = None
    cache_token: str | None = None
    url: str = ""


@dataclass(frozen=True)
class Concluded:
    conclusion: Conclusion | None


@dataclass(frozen=True)
class Secret:
    value: str


class Restore(NamedTuple):
    protocol: str
    key: str
    tier: str
    bytes: int
    seconds: float
    space: str
    """The kind of space that its entry was in."""


class Connection(NamedTuple):
    """All of a job's to one host and port."""

    host: str
    is_allowed: bool
    times: int
    sent: int
    received: int


class FailedTest(NamedTuple):
    test_id: str
    message: str


class Tests(NamedTuple):
    passed: int
    failed: int
    flaky: int
    skipped: int
    failures: list[FailedTest]
    notes: list[str]


class Note(NamedTuple):
    phase: Phase
    text: str


class Report(NamedTuple):
    """What a host saw of one runner."""

    exit_code: int | None
    image: str | None
    cache_s: float
    upload_s: float
    hits: int
    misses: int
    restored_bytes: int
    saved_bytes: int
    restores: list[Restore]
    """The slowest."""
    connections: list[Connection]
    tests: Tests | None
    ran_s: float | None = None
    """Since its admission."""


MAX_RESTORES, MAX_CONNECTIONS, MAX_FAILURES, MAX_NOTES = 200, 200, 50, 20
