"""What a server tells workers and laptops about work and results."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.admission.prices import Size
from keyrun.model.ids import Digest
from keyrun.model.results import Execution, Isolation
from keyrun.model.task import Kind
from keyrun.model.trust import Origin

Purpose = Literal["execute", "repeat", "search"]
"""A repeat is an audit's or a delivery's, with no caches. A search looks for forgotten inputs."""


class Spec(NamedTuple):
    """What executing a manifest takes besides. The digests name blobs."""

    purpose: Purpose
    kind: Kind
    environment: Digest
    generated: tuple[Digest, ...]
    id_length: int
    """Of the repository's git IDs."""
    search: Digest | None = None
    secrets_above: tuple[tuple[str, str], ...] = ()
    """Tasks and names: the secrets that its dependencies were given."""


@dataclass(frozen=True)
class Assignment:
    lease: str
    task: str
    origin: Origin
    size: Size
    manifest: str
    spec: Spec
    isolation: Isolation = "namespaces"


@dataclass(frozen=True)
class Claimed:
    assignment: Assignment | None
    is_draining: bool = False


@dataclass(frozen=True)
class Enrolled:
    worker: str
    heartbeat_s: float


@dataclass(frozen=True)
class Started:
    secrets: dict[str, str]
    masked: list[str]


class VmState(NamedTuple):
    """What a worker can boot."""

    image: str | None = None
    accelerator: Literal["kvm", "tcg"] | None = None
    nests: bool = False
    problem: str | None = None


class ImageOrder(NamedTuple):
    wanted: str
    fallback: str | None


@dataclass(frozen=True)
class ImageOffer:
    image: str
    envelope: str
    keys: list[str]
    """Of the builders that the server trusts."""


@dataclass(frozen=True)
class Heartbeat:
    stop: list[str]
    """Leases that nobody wants any more, or that have been lost."""
    images: ImageOrder | None = None


@dataclass(frozen=True)
class Digests:
    digests: list[str]


@dataclass(frozen=True)
class Sandboxed:
    """A task of a run, for `repro`."""

    run: str
    task: str
    manifest: str
    spec: Spec
    isolation: Isolation = "namespaces"


class Lent(NamedTuple):
    execution: Execution
    origin: Origin
    flaky: bool
    public_key: str


@dataclass(frozen=True)
class LentResults:
    results: list[Lent]
