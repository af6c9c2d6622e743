"""The server's records.

A change is one version of a branch or a pull request, and has a run for each check. A run wants jobs, which several
runs may share. A lease gives one job to one worker.
"""

import os
from typing import Any, Literal, NamedTuple

from keyrun.admission.budgets import Account
from keyrun.admission.lanes import Lane
from keyrun.admission.prices import Size
from keyrun.auth.roles import WorkerTier
from keyrun.ci.values import Automation, Hold, Policy, RunError, SourceKind
from keyrun.ci.wakes import Kind
from keyrun.db.table import Table
from keyrun.model.ids import Digest, GitId, Key
from keyrun.model.results import Isolation, Reason, Status
from keyrun.model.trust import Origin, Tier
from keyrun.remote.messages import Spec, VmState
from keyrun.store.history import RunRecord

IS_UNFINISHED = "status IN ('QUEUED', 'RUNNING', 'HELD')"


def new_id(prefix: str) -> str:
    return f"{prefix}-{os.urandom(7).hex()}"


class Repo(NamedTuple):
    name: str
    url: str
    forge: SourceKind
    api_url: str | None
    slug: str | None
    credential: str | None
    hook_secret: str
    """Both are sealed."""
    default_branch: str | None
    policy: Policy
    is_active: bool = True
    synced_at: float | None = None
    error: str | None = None
    hits_rerun: int = 0
    wrong_hits: int = 0
    is_insights_only: bool = False
    """Nothing of it is fetched or run as tasks. Its GitHub Actions are read, and pools may serve it."""
    automation: Automation = Automation()


class ExternalCheckRow(NamedTuple):
    repository: str
    name: str
    url: str
    secret: str
    is_required: bool
    is_post_merge: bool


class Change(NamedTuple):
    id: str
    repository: str
    kind: Literal["protected", "branch", "pull_request", "merge_queue", "preflight", "inquiry", "release", "canary"]
    ref: str
    commit_id: GitId | None
    branch: str
    author: str
    tier: Tier
    lane: Lane
    created_at: float
    number: int = 0
    scope: str = ""
    target: str | None = None
    """The branch that its policy comes from."""
    pull_request: int | None = None
    is_bot: bool = False
    accounts: tuple[Account, ...] = ()
    is_current: bool = True
    is_prepared: bool = False
    tested: GitId | None = None
    base: GitId | None = None
    pack: Digest | None = None
    """The git objects that its target lacks, so that any server can plan it."""
    required: tuple[str, ...] = ()
    definitions_changed: tuple[str, ...] = ()
    approved_by: str | None = None
    compared_with: GitId | None = None
    """A later commit of its target, onto which it needs no new run."""

    @property
    def origin(self) -> Origin:
        return Origin(self.repository, self.tier, self.scope)

    @property
    def checkout(self) -> str:
        """What the engine's history knows a ref by."""
        return f"{self.repository} {self.ref}"

    @property
    def is_gated(self) -> bool:
        """Whether a change to the definitions would need an approval."""
        return self.kind in ("branch", "pull_request") and (self.lane == "agents" or self.tier == "untrusted")

    @property
    def awaits_approval(self) -> bool:
        return bool(self.definitions_changed) and self.approved_by is None

    @property
    def is_reported(self) -> bool:
        return self.kind in ("protected", "branch", "pull_request", "merge_queue")

    @property
    def agents(self) -> list[str]:
        return [account.name for account in self.accounts if account.kind == "agent"]

    @property
    def gets_secrets(self) -> bool:
        return self.kind in ("protected", "canary")


class Request(NamedTuple):
    kind: Literal["check", "external", "culprit", "audit", "breakage"] = "check"
    rerun: bool = False
    fail_fast: bool = False
    diagnose: bool = True
    arguments: dict[str, Any] | None = None
    rebuilds: dict[str, str] | None = None
    """Makes every task run again, with no cache. By task: the class of workers that must not have it."""
    then: tuple[Kind, str] | None = None
    """What to wake when it has ended."""


class RunRow(NamedTuple):
    id: str
    repository: str
    change: str
    check_name: str
    checkout: str
    commit_id: GitId | None
    targets: list[str]
    status: Status
    started_at: float
    lane: Lane
    accounts: tuple[Account, ...]
    request: Request
    number: int = 0
    session: str = ""
    tree: GitId = GitId("")
    counts: dict[str, int] | None = None
    duration_s: float | None = None
    is_planned: bool = False
    host_tools: dict[str, Digest] | None = None
    """By the paths of host(), as the first plan found them. Under "", that server's host name."""
    remaining: int = 0
    held: Hold | None = None
    error: RunError | None = None
    notes: tuple[str, ...] = ()
    answer: Any = None

    @property
    def record(self) -> RunRecord:
        own = self.number, self.id, self.commit_id, self.tree, self.targets, self.status, self.counts
        return RunRecord(*own, self.started_at, self.duration_s)


class Outcome(NamedTuple):
    """How a job ended, besides its execution."""

    run: str = ""
    task: str = ""
    """Who paid for it."""
    flaky: bool = False
    failure: str | None = None
    """Why the machines could not execute it."""
    lost_inputs: bool = False
    found: tuple[str, ...] = ()
    """By a search."""


class Job(NamedTuple):
    id: str
    repository: str
    tier: Tier
    scope: str
    key: Key
    task: str
    change: str
    """Whose git objects hold its inputs."""
    is_joinable: bool
    is_open: bool
    platform: str
    host: str | None
    """For host(): the machine whose tools are in its key."""
    cpus: int
    memory: int
    gpus: int
    spec: Spec
    longest_s: float
    """A lease is not renewed past this."""
    created_at: float
    state: Literal["queued", "leased", "done"] = "queued"
    attempts: int = 0
    failed_on: str | None = None
    failed_at: float | None = None
    execution: str | None = None
    outcome: Outcome | None = None
    kvm: bool = False
    gpu: str = ""
    """The model and driver in its key."""
    names_hosts: bool = False
    """In its `hosts`, or as its root's registry."""
    avoids: str = ""
    """A class of workers that must not take it."""

    @property
    def origin(self) -> Origin:
        return Origin(self.repository, self.tier, self.scope)

    @property
    def size(self) -> Size:
        return Size(self.cpus, self.memory, self.gpus)


WantPurpose = Literal["task", "aside", "repeat", "search"]


class Want(NamedTuple):
    run: str
    task: str
    key: Key
    purpose: WantPurpose
    job: str
    reasons: tuple[Reason, ...]
    rank: float
    estimate: int


class Lease(NamedTuple):
    id: str
    job: str
    worker: str
    run: str
    task: str
    lane: Lane
    accounts: tuple[Account, ...]
    size: Size
    vcpus: int
    estimate: int
    granted_at: float
    expires_at: float
    has_started: bool = False
    ending: Literal["finished", "failed", "lost", "canceled"] | None = None
    vcpu_seconds: int = 0
    cost: int = 0
    isolation: Isolation = "namespaces"


class Worker(NamedTuple):
    id: str
    token: str
    name: str
    tier: WorkerTier
    keys: dict[str, str]
    """Public keys in hex, by tier."""
    platform: str
    host: str
    cpus: int
    memory: int
    gpus: int
    runs_open: bool
    instance: str
    seen_at: float
    repositories: list[str] | None
    """Its token's."""
    is_revoked: bool = False
    isolation: Isolation = "namespaces"
    """Of tasks for which nothing requires more."""
    gpu: str = ""
    passes_gpus: bool = False
    is_canary: bool = False
    vm: VmState | None = None

    @property
    def class_name(self) -> str:
        """Workers of one token are taken to be alike, and so are all servers' own."""
        return "mixed" if self.tier == "mixed" else self.token

    @property
    def size(self) -> Size:
        return Size(self.cpus, self.memory, self.gpus)


REPOS = Table("repositories", Repo, "name")
EXTERNAL_CHECKS = Table("external_checks", ExternalCheckRow)
CHANGES = Table("changes", Change)
RUNS = Table("runs", RunRow)
JOBS = Table("jobs", Job)
WANTS = Table("wants", Want)
LEASES = Table("leases", Lease)
WORKERS = Table("workers", Worker)
