"""What the migration's commands answer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.model.errors import Location

Kind = Literal["git", "version_stamp", "secret", "service", "network", "action"]


class Remark(NamedTuple):
    path: str
    line: int
    reason: str


def remark(at: Location, reason: str) -> Remark:
    return Remark(at.path, at.line or 1, reason)


class JobRemark(NamedTuple):
    path: str
    line: int
    job: str
    reason: str


class Offered(NamedTuple):
    number: int
    url: str
    branch: str


@dataclass(frozen=True)
class MovedRunners:
    moved: list[JobRemark]
    kept: list[JobRemark]
    removed: list[JobRemark]
    """Cache steps."""
    problems: list[Remark]
    """Files that were left alone."""
    labels: list[str]
    files: list[str]
    diff: str
    written: bool = False
    pull_request: Offered | None = None


class Item(NamedTuple):
    path: str
    line: int
    kind: Kind
    what: str
    replacement: str


@dataclass(frozen=True)
class Inventory:
    counts: dict[str, int]
    items: list[Item]
    scripts: list[str]
    """The files that the workflows call, which were read too."""
    problems: list[Remark]


@dataclass(frozen=True)
class Draft:
    path: str
    steps: int
    converted: int
    unmatched: list[Remark]
    """One for each step that is not converted."""
    dry: list[Remark]
    """Steps that publish or deploy. Their tasks only say what they would do."""
    notes: list[Remark]
    """What else is left out or differs, such as a matrix's jobs on Windows."""
    problems: list[Remark]
    """Workflows that cannot be read, and what keeps the draft from planning."""
    tasks: list[str]
    text: str
    written: bool = False
    pull_request: Offered | None = None
