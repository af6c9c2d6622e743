"""What the operations answer with."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.diagnose.findings import Problem
from keyrun.insights.health import MachineUse, Platform, RunnerUse
from keyrun.insights.phrases import Cause
from keyrun.local.failures import ShownExcerpt
from keyrun.local.logs import UNTRUSTED
from keyrun.model.results import Verdict

HOSTED, NEVER_PICKED_UP = "github-hosted", "never-picked-up"
STATUS_DAYS, COST_DAYS, MAX_DAYS = 7, 30, 90

Shown = Literal["all", "failed"]
Numbers = dict[str, int | float | str]


class Scope(NamedTuple):
    repo: str | None
    is_all: bool
    """Every repository of that one's account, or with none named, every one."""
    days: int
    refresh: bool = False


class Asked(NamedTuple):
    pull_request: int | None
    run: int | None


class Gap(NamedTuple):
    """Something that a report lacks, or had to assume."""

    code: str
    message: str
    repo: str | None = None


class Advice(NamedTuple):
    code: str
    message: str
    evidence: Numbers
    repo: str
    path: str | None = None
    line: int | None = None


class Spread(NamedTuple):
    p50: int | None
    p95: int | None


class FailureCounts(NamedTuple):
    code: int
    machine: int
    flaky: int
    pre_existing: int
    never_ran: int
    uncertain: int
    """Of all the others."""


class ListedJob(NamedTuple):
    id: int
    name: str
    verdict: Verdict
    reason: str
    cause: Cause
    is_certain: bool
    repo: str
    workflow: str
    run: int
    attempt: int
    pull_request: int | None
    place: str
    completed_at: str
    wait_s: int
    run_s: int


class UnfinishedJob(NamedTuple):
    id: int | None
    """None for a run that has no job yet."""
    name: str
    status: str
    repo: str
    workflow: str
    run: int
    labels: tuple[str, ...]
    since: str


class RunnerState(NamedTuple):
    name: str
    status: Literal["online", "busy", "offline", "unknown"]
    """`unknown` is one that was only seen in jobs."""
    labels: tuple[str, ...]
    machine: str
    jobs: int
    busy_share: float | None
    last_job_at: str | None


class MachineState(NamedTuple):
    """Sizes are in bytes."""

    name: str
    status: Literal["reporting", "silent", "unknown"]
    """`unknown` is one that reports jobs, and sends no heartbeat."""
    seen_at: str | None
    platform: Platform | None
    hosts: tuple[str, ...]
    use: MachineUse | None
    swap_rate: int | None
    runners: tuple[RunnerUse, ...]
    reported_jobs: int
    peak_memory: int | None
    killed_jobs: int


class Day(NamedTuple):
    day: str
    jobs: int
    wait_s: Spread
    failures: FailureCounts


class Synced(NamedTuple):
    repo: str
    url: str | None
    synced_at: str | None


@dataclass(frozen=True)
class Report:
    repos: list[Synced]
    days: int
    since: str
    missing: list[Gap]


@dataclass(frozen=True)
class Overview(Report):
    runners: list[RunnerState]
    machines: list[MachineState]
    job_count: int
    wait_s: Spread
    run_s: Spread
    failures: FailureCounts
    by_day: list[Day]
    advice: list[Advice]
    unfinished: list[UnfinishedJob]
    jobs: list[ListedJob]
    """The newest first."""
    untrusted: str = UNTRUSTED


class PlaceCost(NamedTuple):
    repo: str
    place: str
    jobs: int
    minutes: float
    billed_minutes: int
    """Each of GitHub's jobs rounded up."""
    rerun_minutes: float
    wait_s: Spread
    failures: FailureCounts
    list_usd: float
    """GitHub's price, before included minutes."""
    estimated_usd: float
    kwh: float | None = None
    own_cost: float | None = None
    """In the settings' currency."""
    on_github_usd: float | None = None
    """The list price of an own machine's jobs, had they run on GitHub."""


class Included(NamedTuple):
    """In minutes of the standard Linux runner."""

    account: str
    plan: str
    minutes: int
    used_minutes: int
    repositories: int


class DayCost(NamedTuple):
    day: str
    hosted_usd: float
    own_usd: float


@dataclass(frozen=True)
class Costs(Report):
    estimate: str
    uses_examples: bool
    prices_read_on: str
    currency: str
    list_usd: float
    estimated_usd: float
    places: list[PlaceCost]
    included: list[Included]
    by_day: list[DayCost]
    advice: list[Advice]


class JobVerdict(NamedTuple):
    id: int | None
    """None where a run ended badly and no job did, or a workflow has no run."""
    name: str
    verdict: Verdict
    reason: str
    cause: Cause
    is_certain: bool
    evidence: tuple[str, ...]
    workflow: str
    run: int | None
    attempt: int
    url: str
    runner: str | None = None
    failed_step: str | None = None
    first_error: Problem | None = None
    failing_tests: tuple[str, ...] = ()
    excerpt: ShownExcerpt | None = None


class RerunOffer(NamedTuple):
    command: str
    jobs: list[str]


@dataclass(frozen=True)
class ChangeVerdict:
    repo: str
    pull_request: int | None
    commit: str
    url: str
    status: Literal["PASSED", "FAILED", "RUNNING"]
    verdict: Verdict | None
    """None while it runs, unless the code has failed already."""
    is_certain: bool
    is_tested: bool
    """Whether every job ran the code to an end."""
    summary: str
    instruction: str
    rerun: RerunOffer | None
    counts: dict[str, int]
    missing: list[Gap]
    unfinished: list[UnfinishedJob]
    jobs: list[JobVerdict]
    """The latest attempt of each, the most pressing first."""
    earlier: list[JobVerdict]
    """The attempts before those that did not pass."""
    untrusted: str = UNTRUSTED

    @property
    def exit_status(self) -> int:
        return 0 if self.status == "PASSED" else 1 if self.verdict in ("code", "pre_existing") else 3


class RerunOfRun(NamedTuple):
    run: int
    workflow: str
    jobs: list[str]
    outcome: Literal["started", "would_start", "capped", "running", "refused"]
    message: str


@dataclass(frozen=True)
class Rerun:
    repo: str
    pull_request: int | None
    runs: list[RerunOfRun]

    @property
    def exit_status(self) -> int:
        return 0 if all(run.outcome in ("started", "would_start") for run in self.runs) else 3
