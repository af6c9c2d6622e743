"""What `keyrun environment`, `keyrun deliver` and `keyrun provenance` return."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from keyrun.forge.pulls import Pull
from keyrun.model.ids import Digest, GitId
from keyrun.model.results import Status

Step = Literal["build", "rebuild", "push", "gates", "canary", "analysis", "rollout", "rollback"]


class Settings(NamedTuple):
    """Of an environment. No commit can change them."""

    registry: str = ""
    """HOST/PREFIX. An artifact's name is added to it."""
    file: str = ""
    branch: str | None = None
    """Of the environment's repository. None is its default."""
    source: str | None = None
    """The protected branch that it gets. None is the default branch."""
    is_production: bool = False
    approvals: int = 0
    freezes: tuple[str, ...] = ()
    canary_file: str | None = None
    canary_task: str | None = None
    canary_query: str | None = None
    canary_max: float = 0
    canary_for_s: float = 600
    merges: bool = False


@dataclass(frozen=True)
class EnvironmentInfo:
    repo: str
    name: str
    url: str
    settings: Settings
    has_registry_login: bool
    prometheus: str | None
    """Its host."""
    notes: list[str]


@dataclass(frozen=True)
class Environments:
    environments: list[EnvironmentInfo]


class Artifact(NamedTuple):
    name: str
    task: str
    outputs: Digest | None = None
    image: str = ""
    digest: str = ""

    @property
    def reference(self) -> str:
        return f"{self.image}@{self.digest}"


class Edit(NamedTuple):
    """Of one file in the environment's repository."""

    step: Step
    file: str
    branch: str
    target: str
    commit: GitId | None
    diff: str
    before: tuple[tuple[str, ...], ...]
    """For each artifact, what its references said."""
    is_proposed: bool = False
    pull: Pull | None = None
    landed_at: float | None = None


class Event(NamedTuple):
    at: str
    step: Step
    text: str


class Approval(NamedTuple):
    person: str
    name: str
    at: str


class StepInfo(NamedTuple):
    step: Step
    status: Status
    run: str | None
    edit: Edit | None
    notes: list[str]


@dataclass(frozen=True)
class DeliveryInfo:
    delivery: str
    repo: str
    name: str
    environment: str
    commit: GitId | None
    is_dry_run: bool
    requested_by: str | None
    status: Status
    """HELD waits for what `why` says. SKIPPED had nothing new to deliver."""
    step: Step
    why: str
    artifacts: list[Artifact]
    approvals: list[Approval]
    approvals_needed: int
    steps: list[StepInfo]
    url: str
    created_at: str
    ended_at: str | None


@dataclass(frozen=True)
class Deliveries:
    deliveries: list[DeliveryInfo]


@dataclass(frozen=True)
class ImageProvenance:
    image: str
    verified: bool
    problems: list[str]
    repo: str
    commit: GitId | None
    delivery: str
    public_key: str
    envelope: Any
    statement: Any


@dataclass(frozen=True)
class ProvenanceKey:
    key_id: str
    public_key: str
    pem: str
