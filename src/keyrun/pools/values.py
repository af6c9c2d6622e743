"""What the pools' operations answer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.admission.budgets import Account, Budget
from keyrun.admission.lanes import Lane
from keyrun.admission.prices import Rates, Size
from keyrun.cache.rule import TokenClass
from keyrun.ci.values import BudgetUse
from keyrun.forge.queues.protocol import Step, System
from keyrun.model.results import Verdict
from keyrun.pools.labels import Machine
from keyrun.pools.messages import Connection, Phase, Tests
from keyrun.pools.settings import Settings

JobStatus = Literal["queued", "held", "starting", "running", "ended"]


class IncidentInfo(NamedTuple):
    incident: str
    pool: str
    repo: str
    job: str
    message: str
    opened_at: str
    times: int
    resolved_at: str | None


class SourceInfo(NamedTuple):
    repo: str
    system: System
    project: str
    synced_at: str | None
    error: str | None


class HostInfo(NamedTuple):
    host: str
    name: str
    state: Literal["online", "unready", "draining", "offline"]
    platform: str
    size: Size
    runners: int
    spares: int
    image: str | None
    problem: str | None
    seen_at: str


class PoolLane(NamedTuple):
    lane: Lane
    floor: int
    cap: int | None
    in_use: int
    waiting: int
    held: int
    wait_p95_s: int | None
    """Of the jobs that were queued in the last day, and have started."""


@dataclass(frozen=True)
class PoolInfo:
    name: str
    settings: Settings
    labels: list[str]
    has_alert: bool
    sources: list[SourceInfo]
    hosts: list[HostInfo]
    lanes: list[PoolLane]
    incidents: list[IncidentInfo]
    """Those that are open."""
    notes: list[str]


@dataclass(frozen=True)
class Pools:
    pools: list[PoolInfo]
    budgets: list[BudgetUse]
    """Those with a cap, of the accounts that have had a job in the last day."""


@dataclass(frozen=True)
class JobSummary:
    job: str
    repo: str
    pool: str | None
    name: str
    workflow: str
    run: str
    ref: str
    commit: str
    label: str
    lane: Lane
    status: JobStatus
    verdict: Verdict | None
    why: str
    """What it waits for, or why it did not end in the usual way."""
    rerun: Literal["due", "started", "needless", "impossible"] | None
    queued_at: str
    wait_s: float
    run_s: float | None
    usd: float


@dataclass(frozen=True)
class PoolJobs:
    jobs: list[JobSummary]
    total: int


class PhaseTime(NamedTuple):
    phase: Phase
    seconds: float | None
    median_s: float | None


class Slowdown(NamedTuple):
    phase: Phase
    extra_s: float
    causes: list[str]
    """Empty if nothing that was recorded explains it."""


class RestoreInfo(NamedTuple):
    protocol: str
    key: str
    tier: str
    bytes: int
    seconds: float
    written_by: str
    """Who may write where it came from."""


class CacheUse(NamedTuple):
    token_class: TokenClass
    may_write: str
    writer: str | None
    hits: int
    misses: int
    restored_bytes: int
    saved_bytes: int
    restores: list[RestoreInfo]


class EventInfo(NamedTuple):
    at: str
    phase: Phase
    text: str


@dataclass(frozen=True)
class PoolJob(JobSummary):
    url: str | None
    """Its page in its own system, which has its log."""
    event: str
    is_fork: bool
    machine: Machine | None
    host: str | None
    runner: str | None
    image: str | None
    vcpu_seconds: int
    phases: list[PhaseTime]
    compared_with: int
    """How many passes of this job the medians are of."""
    slower: list[Slowdown]
    steps: list[Step]
    cache: CacheUse | None
    tests: Tests | None
    connections: list[Connection]
    events: list[EventInfo]
    budgets: list[BudgetUse]
    box_command: str | None


class Arrival(NamedTuple):
    at: float
    seconds: float
    repo: str
    label: str
    lane: Lane
    size: Size
    accounts: tuple[Account, ...]


@dataclass(frozen=True)
class Load:
    """All that a simulation needs."""

    settings: Settings
    hosts: list[Size]
    budgets: list[Budget]
    rates: Rates
    arrivals: list[Arrival]
