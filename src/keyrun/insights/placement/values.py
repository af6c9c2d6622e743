"""What placement's operations take, and answer with."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.insights.values import Gap, Spread

WATCHED_JOBS = 10
LONGEST_WAIT_S = 30 * 60

Side = Literal["github", "own", "unknown"]
Outcome = Literal["breaks", "moves", "may_move", "ends", "stays"]
"""With `may_move`, only a run will know where it goes. With `ends`, the job does not run any more."""
Status = Literal["requested", "approved", "expired", "running", "watching", "done", "refused", "canceled"]
Refusal = Literal[
    "NO_CHANGE", "JOBS_WOULD_FAIL", "POLICY_REFUSED",
    "NOT_APPROVED", "APPROVAL_EXPIRED", "ALREADY_RUN", "VARIABLE_MOVED", "JOBS_CHANGED",
]  # fmt: skip


class Wanted(NamedTuple):
    to: tuple[str, ...] = ()
    remove: bool = False
    workflow: str | None = None


class Target(NamedTuple):
    """What a job asks for."""

    labels: tuple[str, ...]
    group: str
    side: Side

    def __str__(self) -> str:
        return " + ".join([*[f"group {self.group}"] * bool(self.group), *self.labels]) or "nothing"


class KnownRunner(NamedTuple):
    name: str
    status: Literal["online", "busy", "offline", "unlisted"]
    """`unlisted` is one that was only seen in jobs, as a just-in-time runner is between two of them."""
    labels: tuple[str, ...]
    machine: str
    last_job_at: str | None

    @property
    def is_online(self) -> bool:
        return self.status in ("online", "busy")


class RanOn(NamedTuple):
    place: str
    jobs: int


class PlacedJob(NamedTuple):
    workflow: str
    name: str
    occasions: tuple[str, ...]
    """`main`, `other_push`, `dependabot`, or the name of an event."""
    asks: tuple[Target, ...]
    """Several if it is one of them, and none if it could be anything."""
    reason: str
    variables: tuple[str, ...]
    ran_on: list[RanOn]
    path: str
    line: int | None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)


class PlacementVariable(NamedTuple):
    name: str
    value: str | None
    set_by: Literal["repository", "organization"] | None
    jobs: int
    """Whose `runs-on` reads it."""


@dataclass(frozen=True)
class Placements:
    repo: str
    days: int
    variables: list[PlacementVariable]
    runners: list[KnownRunner]
    missing: list[Gap]
    jobs: list[PlacedJob]


class VariableChange(NamedTuple):
    """Of a repository's own variable. None is not set."""

    variable: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        before, after = ("not set" if value is None else value for value in (self.before, self.after))
        return f"{self.variable}: {before} → {after}"


class Move(NamedTuple):
    workflow: str
    name: str
    occasions: tuple[str, ...]
    outcome: Outcome
    before: tuple[Target, ...]
    after: tuple[Target, ...]
    reason: str
    path: str
    line: int | None
    old_name: str | None = None
    """If its name holds the variable's value."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.old_name) if self.old_name else (self.name,)


class Waits(NamedTuple):
    now_s: Spread
    """Of the jobs that move."""
    there_s: Spread
    """Of the jobs that ran where they go."""
    queue_s: Spread
    """Had both queued for the own runners that match. It leaves out the time that a runner takes to start."""
    runners: int
    """That the queue had."""


class CostChange(NamedTuple):
    """Estimates for the jobs that move, had they been moved in the days that are known. Below 0 is a saving."""

    jobs: int
    minutes: int
    list_usd_before: float
    list_usd_after: float
    hosted_usd: float
    """After included minutes."""
    own_usd: float
    """For power and wear."""
    change_usd: float


class Caution(NamedTuple):
    code: str
    message: str


class Objection(NamedTuple):
    code: Refusal
    message: str
    hint: str


@dataclass(frozen=True)
class Preview:
    repo: str
    is_private: bool
    change: VariableChange
    variable_updated_at: str | None
    summary: str
    refusals: list[Objection]
    """Why a request for it would be refused."""
    warnings: list[Caution]
    runners: list[KnownRunner]
    """The own runners that could take the jobs that move."""
    days: int
    waits: Waits
    cost: CostChange
    missing: list[Gap]
    jobs: list[Move]
    """Those that stay come last."""


class WatchedJob(NamedTuple):
    id: int
    run: int
    workflow: str
    name: str
    outcome: Literal["landed", "queued", "elsewhere", "waited"]
    labels: tuple[str, ...]
    runner: str | None
    wait_s: int


class Alert(NamedTuple):
    code: Literal["placement_landed_elsewhere", "placement_long_wait"]
    message: str
    job: int
    run: int


class Event(NamedTuple):
    by: str
    at: str


@dataclass(frozen=True)
class PlacementRequest:
    id: str
    repo: str
    status: Status
    change: VariableChange
    summary: str
    reason: str | None
    """In the requester's words."""
    reverts: str | None
    url: str
    next_step: str
    requested: Event
    approved: Event | None
    approval_expires_at: str | None
    ran: Event | None
    refusal: Objection | None
    is_alerting: bool
    """Until an admin clears its alerts, a later change replaces it, or they are a week old."""
    alerts: list[Alert]
    watched: list[WatchedJob]


@dataclass(frozen=True)
class WholeRequest(PlacementRequest):
    preview: Preview
    """As it was when the change was requested."""


@dataclass(frozen=True)
class PlacementRequests:
    requests: list[PlacementRequest]
    """The newest first."""
