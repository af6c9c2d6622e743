"""The pools' records. A job is another system's. A runner is one sandbox on one host, and takes at most one job."""

from typing import Literal, NamedTuple

from keyrun.admission.budgets import Account
from keyrun.admission.lanes import Lane
from keyrun.admission.prices import Size
from keyrun.cache.rule import TokenClass
from keyrun.db.table import Table
from keyrun.forge.queues.protocol import Conclusion, Step, System, Trigger
from keyrun.model.results import Verdict
from keyrun.pools.labels import Machine
from keyrun.pools.messages import Condition, Ending, Phase, Report
from keyrun.pools.settings import Settings

JobState = Literal["queued", "starting", "running", "ended"]
RunnerState = Literal["preparing", "listening", "running", "retiring", "stopping", "ended"]
RerunState = Literal["due", "started", "needless", "impossible"]

IS_LIVE = "state != 'ended'"


class Pool(NamedTuple):
    name: str
    settings: Settings
    alert_url: str | None
    """Sealed."""
    turns: dict[Lane, int]


class Source(NamedTuple):
    """Where a repository's jobs come from."""

    repository: str
    system: System
    api_url: str
    project: str
    queue: str = ""
    credential: str | None = None
    """Sealed. With none, the repository's own serves."""
    error: str | None = None
    paused_until: float = 0
    synced_at: float | None = None


class Host(NamedTuple):
    id: str
    token: str
    pool: str
    name: str
    platform: str
    size: Size
    instance: str
    """Empty once it is draining."""
    seen_at: float
    condition: Condition


class Runner(NamedTuple):
    id: str
    name: str
    host: str
    pool: str
    """Its job's, which need not be its host's."""
    repository: str
    label: str
    size: Machine
    created_at: float
    job: str | None
    """The one that it has taken, or else the one that it was started for. A spare has none."""
    state: RunnerState = "preparing"
    changed_at: float = 0
    forge_id: str | None = None
    is_registered: bool = False
    has_taken: bool = False
    has_displaced: bool = False
    """The job that it was started for had earned its label, and had to go back to the queue."""
    has_exited: bool = False
    ending: Ending | None = None
    why: str = ""


class Job(NamedTuple):
    id: str
    repository: str
    forge_id: str
    run: str
    name: str
    workflow: str
    ref: str
    label: str
    other_labels: tuple[str, ...]
    cause: Trigger
    url: str
    queued_at: float
    number: int = 0
    pool: str = ""
    """Empty if none can serve it."""
    size: Machine | None = None
    lane: Lane = "people"
    accounts: tuple[Account, ...] = ()
    estimate: int = 0
    state: JobState = "queued"
    why: str = ""
    """What it last waited for, or why it ended as it did."""
    hold: str = ""
    not_before: float = 0
    failures: int = 0
    """Of its runners, and those of its earlier attempts."""
    debit: int = 0
    debit_day: int = 0
    granted_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    runner: str | None = None
    token_class: TokenClass | None = None
    writer: str | None = None
    conclusion: Conclusion | None = None
    """Its own system's word."""
    concluded_at: float | None = None
    verdict: Verdict | None = None
    rerun: RerunState | None = None
    steps: tuple[Step, ...] = ()
    report: Report | None = None


class Event(NamedTuple):
    job: str
    at: float
    phase: Phase
    text: str
    number: int = 0


class Incident(NamedTuple):
    id: str
    pool: str
    repository: str
    job: str
    message: str
    opened_at: float
    times: int = 1
    resolved_at: float | None = None


POOLS = Table("pools", Pool, "name")
SOURCES = Table("pool_sources", Source, "repository")
HOSTS = Table("pool_hosts", Host)
RUNNERS = Table("pool_runners", Runner)
JOBS = Table("pool_jobs", Job)
EVENTS = Table("pool_events", Event, "number")
INCIDENTS = Table("pool_incidents", Incident)
