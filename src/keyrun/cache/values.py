"""What the cache's operations answer. Sizes are in bytes."""

from dataclasses import dataclass
from typing import Literal

from keyrun.cache.entries import Tier
from keyrun.cache.rule import TokenClass

WriterKind = Literal["hand", "job", "session", "for-jobs"]
"""A session is a job whose gateway renews its token and ends it. A token for jobs only starts sessions."""
State = Literal["active", "finished", "failed", "expired", "revoked", "purged"]


@dataclass(frozen=True)
class WriterInfo:
    writer: str
    repository: str
    token_class: TokenClass
    scope: str
    name: str
    kind: WriterKind
    made_by: str
    state: State
    created_at: str
    expires_at: str | None
    entries: int
    bytes: int


@dataclass(frozen=True)
class CacheToken(WriterInfo):
    token: str


@dataclass(frozen=True)
class Upstream:
    protocol: str
    url: str
    """With no credentials."""
    files: str = ""
    """Another place that its files are at."""
    name: str = ""
    """Of a container registry, as images have it."""


@dataclass(frozen=True)
class Session:
    writer: str
    repository: str
    token_class: TokenClass
    token: str | None
    """Of a new job, which the gateway renews and ends. Null if it is to use the token that it has."""
    reads: list[str]
    may_write: bool
    max_entry: int
    public_key: str
    upstreams: list[Upstream]
    lease_s: float


@dataclass(frozen=True)
class Reader:
    writer: WriterInfo
    """Every token is a writer. One with entries of its own may have built them from what it read."""
    reads: int
    first_at: str
    last_at: str


@dataclass(frozen=True)
class Purge:
    writer: str
    entries: int
    bytes: int
    readers: list[Reader]
    is_done: bool


@dataclass(frozen=True)
class ProtocolStats:
    protocol: str
    hits: int
    misses: int
    hit_rate: float | None
    bytes: int
    seconds: float


@dataclass(frozen=True)
class TierStats:
    tier: Tier
    restores: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class SpaceStats:
    kind: str
    repository: str
    scope: str
    entries: int
    bytes: int
    quota: int


@dataclass(frozen=True)
class Stats:
    days: int
    hits: int
    misses: int
    hit_rate: float | None
    bytes_restored: int
    entries: int
    bytes: int
    protocols: list[ProtocolStats]
    tiers: list[TierStats]
    spaces: list[SpaceStats]
    """The largest."""
    writers: list[WriterInfo]
    """The newest that have entries or were made by hand."""
    upstreams: list[Upstream]


@dataclass(frozen=True)
class Restore:
    at: str
    reader: str
    protocol: str
    key: str
    tier: Tier
    times: int
    """Equal restores within a second are one record, with their bytes and seconds added up."""
    bytes: int
    seconds: float


@dataclass(frozen=True)
class SignedEntry:
    space: str
    protocol: str
    key: str
    digest: str
    size: int
    envelope: str
    """DSSE, as JSON."""


@dataclass(frozen=True)
class WriterDetails:
    writer: WriterInfo
    entries: list[SignedEntry]
    restores: list[Restore]
    readers: list[Reader]
    public_key: str
    """Ed25519, in hexadecimal."""
