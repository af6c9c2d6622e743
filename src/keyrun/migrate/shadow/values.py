"""What a shadow reports."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.insights.values import Gap
from keyrun.model.results import Verdict

Occasion = Literal["pull_request", "push", "merge_group"]

DAYS, COMMITS = 14, 500


class Side(NamedTuple):
    """One system's answer about one commit."""

    verdict: Verdict
    failed: list[str]
    """Jobs or tasks."""
    reason: str
    is_certain: bool
    started_at: float
    seconds: float
    usd: float
    run: str


class Difference(NamedTuple):
    commit: str
    occasion: Occasion
    pull_request: int | None
    actions: Side
    keyrun: Side
    explained_by: Literal["flaky", "machine", "note"] | None
    explanation: str | None
    author: str | None = None


class Totals(NamedTuple):
    p50_s: float | None
    p95_s: float | None
    usd: float


class Switch(NamedTuple):
    require: list[str]
    stop_requiring: list[str]
    keep_requiring: list[str]
    steps: list[str]
    way_back: list[str]


@dataclass(frozen=True)
class Shadow:
    repo: str
    is_running: bool
    since: str
    ready: bool
    waiting_for: list[str]
    days: float
    days_needed: int
    commits: int
    """Those whose code both tested."""
    commits_needed: int
    not_compared: int
    unexplained: int
    differences: list[Difference]
    """The unexplained first, then the newest."""
    actions: Totals
    keyrun: Totals
    ignored: list[str]
    switch: Switch | None
    missing: list[Gap]
