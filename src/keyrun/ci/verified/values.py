"""What `keyrun verified show` returns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.forge.pulls import Pull
from keyrun.model.ids import GitId

BreakageState = Literal["searching", "found", "flaky", "machine", "unexplained"]
CulpritState = Literal["found", "kept", "reverting", "proposed", "declined", "withdrawn", "merged", "reverted"]
"""It is `merged` until its own change has been offered again."""


class BreakageInfo(NamedTuple):
    task: str
    tests: list[str]
    state: BreakageState
    why: str
    seen_at: GitId
    run: str
    search: str
    culprit: GitId | None
    opened_at: str
    closed_at: str | None


class CulpritInfo(NamedTuple):
    commit: GitId
    subject: str
    author: str
    state: CulpritState
    why: str
    found_at: str
    pull_request: Pull | None
    revert_branch: str | None
    revert: Pull | None
    reopened: Pull | None


class VerifiedBranch(NamedTuple):
    repo: str
    branch: str
    head: GitId | None
    verified: GitId | None
    moved_at: str | None
    state: Literal["current", "behind", "red", "stopped", "off"]
    why: str
    breakages: list[BreakageInfo]
    culprits: list[CulpritInfo]
    """Both the newest first."""


@dataclass(frozen=True)
class VerifiedBranches:
    branches: list[VerifiedBranch]
