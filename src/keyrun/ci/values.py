"""What the server's operations return. The API, `--json` and the MCP tools all show these."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from keyrun.admission.budgets import AccountKind, Period
from keyrun.admission.lanes import DEFAULT_AGENT_BRANCHES, Lane
from keyrun.auth.roles import PersonRole, Role, WorkerTier
from keyrun.ci.notices.values import Cluster
from keyrun.forge import names
from keyrun.local.failures import Failures
from keyrun.local.history import RunSummary
from keyrun.model.ids import Digest, GitId
from keyrun.model.results import ActiveTask, Isolation, Status, TaskRun
from keyrun.model.trust import Tier
from keyrun.remote.messages import VmState

SourceKind = names.SourceKind
ImageState = Literal["canary", "current", "previous", "retired", "rolled_back"]
WorkerState = Literal["online", "draining", "offline", "revoked"]


class Policy(NamedTuple):
    """Patterns are of branches' names. None of this can be changed by a commit."""

    protected: tuple[str, ...] | None = None
    """None is the default branch alone."""
    release: tuple[str, ...] = ()
    """Protected too, and in the release lane."""
    ignored: tuple[str, ...] = ()
    agent_accounts: tuple[str, ...] = ()
    agent_branches: tuple[str, ...] = DEFAULT_AGENT_BRANCHES
    submodules: tuple[str, ...] = ()
    """The addresses that submodules' commits are fetched from."""


Reverts = Literal["off", "propose", "automatic"]


class Automation(NamedTuple):
    """What the server does unasked about a repository's merges. No commit can change this either."""

    verified: bool = True
    """Whether to keep BRANCH@verified, and to look for culprits."""
    batches: int = 2
    """How many commits of a branch are verified at once. With 0, each push is."""
    reverts: Reverts = "propose"
    reverts_per_day: int = 5
    rechecks: bool = True
    comments: bool = True
    rounds: int = 3
    """How often in a row an agent is woken for one pull request."""
    shadow: bool = False
    """It runs beside GitHub Actions: no check of its own blocks, and it acts on no result."""

    @property
    def verifies(self) -> bool:
        return self.verified and not self.shadow


class BudgetName(NamedTuple):
    kind: AccountKind
    name: str
    period: Period


class Hold(NamedTuple):
    reason: Literal["approval", "budget"]
    message: str
    remaining_usd: float | None = None
    """The estimate for all of the run's tasks that have not ended."""
    budget: BudgetName | None = None


class RunError(NamedTuple):
    """What kept a run from testing the code."""

    code: str
    message: str
    hint: str
    path: str | None
    line: int | None
    source_line: str | None
    exit_status: int


@dataclass(frozen=True)
class ServerRun(RunSummary):
    repo: str
    check: str
    ref: str
    pull_request: int | None
    tested_commit: GitId | None
    """For a pull request, its merge onto the target."""
    author: str
    tier: Tier
    lane: Lane
    definitions_changed: bool
    held: Hold | None
    error: RunError | None
    branch: str
    """For a pull request, the one that it comes from."""


@dataclass(frozen=True)
class ServerRuns:
    runs: list[ServerRun]


@dataclass(frozen=True)
class ServerRunDetail(ServerRun):
    tasks: list[TaskRun]
    active: list[ActiveTask]
    vcpu_seconds: float
    usd: float
    """Both as metered."""
    notes: list[str]
    answer: Any
    """What a culprit search or an audit found, or what another CI system reported."""


@dataclass(frozen=True)
class ServerFailures(Failures):
    status: Status
    """With any but PASSED and FAILED, not every task has been judged."""
    error: RunError | None
    failed_elsewhere: list[str]
    """Checks of other CI systems."""
    clusters: list[Cluster] = field(default_factory=list, kw_only=True)


class ExternalCheck(NamedTuple):
    name: str
    url: str
    required: bool
    post_merge: bool


@dataclass(frozen=True)
class RepositoryInfo:
    name: str
    url: str
    forge: SourceKind
    default_branch: str | None
    policy: Policy
    external_checks: list[ExternalCheck]
    synced_at: str | None
    error: str | None
    hits_rerun: int
    wrong_hits: int
    notes: list[str]
    is_insights_only: bool = field(default=False, kw_only=True)
    automation: Automation = field(default=Automation(), kw_only=True)


@dataclass(frozen=True)
class AddedRepository(RepositoryInfo):
    webhook_url: str
    webhook_secret: str


@dataclass(frozen=True)
class Repositories:
    repositories: list[RepositoryInfo]


@dataclass(frozen=True)
class AddedCheck:
    name: str
    secret: str


@dataclass(frozen=True)
class TokenInfo:
    id: str
    name: str
    role: Role
    tier: WorkerTier | None
    repositories: list[str] | None
    session: str | None
    campaign: str | None
    created_at: str
    expires_at: str | None
    revoked_at: str | None
    pool: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class CreatedToken(TokenInfo):
    token: str


@dataclass(frozen=True)
class RevokedToken(TokenInfo):
    results_revoked: int


@dataclass(frozen=True)
class Tokens:
    tokens: list[TokenInfo]


class SecretInfo(NamedTuple):
    repo: str
    name: str
    task: str
    branch: str
    lane: str
    updated_at: str


@dataclass(frozen=True)
class SecretList:
    secrets: list[SecretInfo]


class BudgetUse(NamedTuple):
    kind: AccountKind
    name: str
    period: Period
    cap_usd: float | None
    spent_usd: float
    """With the estimates of tasks that are running."""
    left_usd: float | None


class HeldRun(NamedTuple):
    run: str
    repo: str
    ref: str
    message: str
    remaining_usd: float | None
    budget: BudgetName | None


@dataclass(frozen=True)
class Budgets:
    budgets: list[BudgetUse]
    held: list[HeldRun]
    vcpu_hour_usd: float


class Release(NamedTuple):
    run: str
    repo: str
    ref: str
    outcome: Literal["released", "partly", "held"]
    """`partly` starts, and would be held again."""
    remaining_usd: float
    held_by: str | None


@dataclass(frozen=True)
class BudgetPreview:
    kind: AccountKind
    name: str
    period: Period
    cap_usd: float | None
    new_cap_usd: float | None
    spent_usd: float | None
    enough_usd: float | None
    """The cap that would cover all that it holds."""
    held: int
    released: int
    released_usd: float
    runs: list[Release]


class WorkerInfo(NamedTuple):
    id: str
    name: str
    token: str
    tier: WorkerTier
    platform: str
    cpus: int
    memory: int
    gpus: int
    state: WorkerState
    running: int
    seen_at: str
    isolation: Isolation = "namespaces"
    gpu: str | None = None
    is_canary: bool = False
    vm: VmState | None = None


class ServerImage(NamedTuple):
    image: str
    platform: str
    kernel: str
    state: ImageState
    why: str
    changed_at: str
    tasks: int
    failures: int
    workers: list[str]


@dataclass(frozen=True)
class ServerImages:
    images: list[ServerImage]
    required: list[Tier]
    """The tiers whose tasks run only in microVMs."""


class LaneUse(NamedTuple):
    lane: Lane
    floor: int
    cap: int | None
    in_use: int
    waiting: int


@dataclass(frozen=True)
class Fleet:
    workers: list[WorkerInfo]
    lanes: list[LaneUse]


class WaitingTask(NamedTuple):
    run: str
    repo: str
    ref: str
    author: str
    task: str | None
    """None for a run that has asked for no task yet."""
    status: Status
    why: str
    since: str
    other_runs: int = 0
    """That wait for the same execution."""


class LaneQueue(NamedTuple):
    lane: Lane
    floor: int
    cap: int | None
    in_use: int
    waiting: int
    tasks: list[WaitingTask]


@dataclass(frozen=True)
class Queue:
    lanes: list[LaneQueue]


class SignInInfo(NamedTuple):
    id: str
    person: str
    name: str
    role: PersonRole | None
    provider: str | None
    is_unused_link: bool
    created_at: str
    expires_at: str


@dataclass(frozen=True)
class SignIns:
    sign_ins: list[SignInInfo]


class ProviderInfo(NamedTuple):
    name: str
    kind: str
    url: str
    roles: dict[PersonRole, list[str]]


@dataclass(frozen=True)
class ServerSettings:
    version: str
    public_url: str | None
    database: Literal["sqlite", "postgresql"]
    bucket: str | None
    has_own_worker: bool
    vcpu_hour_usd: float
    gpu_hour_usd: float
    logs_days: float
    outputs_days: float
    sign_in: list[ProviderInfo]


class AuditEntry(NamedTuple):
    number: int
    at: str
    actor: str
    action: str
    repo: str | None
    subject: str


@dataclass(frozen=True)
class AuditLog:
    entries: list[AuditEntry]


@dataclass(frozen=True)
class OutputTree:
    run: str
    task: str
    tree: Digest


@dataclass(frozen=True)
class Provenance:
    run: str
    task: str
    verified: bool
    problems: list[str]
    tier: Tier
    worker: str
    public_key: str
    envelope: Any
    statement: Any


@dataclass(frozen=True)
class SharedHistory:
    commit: GitId | None
    """One that the server has with all of its history."""


@dataclass(frozen=True)
class SetupLink:
    url: str


@dataclass(frozen=True)
class Backup:
    path: str
    rows: int
    blobs: int
    master_key_file: str


@dataclass(frozen=True)
class Expired:
    executions: int
    blobs: int
    bytes: int


@dataclass(frozen=True)
class Done:
    ok: bool = True
