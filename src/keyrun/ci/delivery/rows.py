"""A delivery takes one verified commit's artifacts to one environment, step by step."""

from typing import NamedTuple

from keyrun.ci.delivery.values import Approval, Artifact, Edit, Event, Settings, Step
from keyrun.ci.rows import Repo
from keyrun.db.table import Table
from keyrun.model.results import Status


class Environment(NamedTuple):
    id: str
    """Its repository and its name."""
    repository: str
    name: str
    settings: Settings
    place: Repo
    """Where its files are."""
    registry_login: str | None = None
    prometheus: str | None = None
    """Both are sealed."""


class Delivery(NamedTuple):
    id: str
    repository: str
    name: str
    environment: str
    change: str
    """That was verified."""
    artifacts: tuple[Artifact, ...]
    requested_by: str | None
    is_dry: bool
    created_at: float
    runs: dict[str, str]
    """By step."""
    number: int = 0
    step: Step = "build"
    status: Status = "RUNNING"
    why: str = ""
    is_conclusive: bool = False
    """The same artifacts would end the same way, so they are not delivered again unasked."""
    edits: tuple[Edit, ...] = ()
    events: tuple[Event, ...] = ()
    approvals: tuple[Approval, ...] = ()
    canceled_by: str | None = None
    troubled_since: float | None = None
    ended_at: float | None = None

    def edit_of(self, step: Step) -> Edit | None:
        return next((edit for edit in self.edits if edit.step == step), None)


ENVIRONMENTS = Table("environments", Environment)
DELIVERIES = Table("deliveries", Delivery)
