"""A breakage is one task failing on a protected branch, from its first failure until it passes. Several can have one
culprit, which is reverted at most once."""

from typing import NamedTuple

from keyrun.ci.verified.values import BreakageState, CulpritState
from keyrun.db.table import Table
from keyrun.forge.pulls import Pull
from keyrun.local.failures import Failure
from keyrun.model.ids import GitId


class Verified(NamedTuple):
    id: str
    """Its repository and its branch."""
    repository: str
    branch: str
    head: GitId | None = None
    """Of the branch, when it was last seen."""
    pointer: GitId | None = None
    """Where BRANCH@verified should be."""
    change: str | None = None
    """That was verified last."""
    moved_at: float | None = None
    is_reset: bool = False
    """An admin lets the next move go anywhere on the branch."""
    stopped: str | None = None
    error: str | None = None


class Breakage(NamedTuple):
    id: str
    repository: str
    branch: str
    task: str
    tests: tuple[str, ...]
    failure: Failure
    run: str
    good: GitId | None
    bad: GitId
    blocks: bool
    """It failed a verification. The others were only met by pull requests, in tasks that no verification has."""
    search: str
    opened_at: float
    number: int = 0
    state: BreakageState = "searching"
    why: str = ""
    culprit: str | None = None
    closed_at: float | None = None


class Culprit(NamedTuple):
    id: str
    repository: str
    branch: str
    commit_id: GitId
    subject: str
    found_at: float
    state: CulpritState = "found"
    why: str = ""
    author: str = ""
    pull: Pull | None = None
    reverted_at: float | None = None
    """When that was decided."""
    revert_commit: GitId | None = None
    revert: Pull | None = None
    merged_as: GitId | None = None
    reland: Pull | None = None

    @property
    def revert_branch(self) -> str:
        return f"keyrun/revert-{self.commit_id[:12]}-{self.id[-4:]}"

    @property
    def reland_branch(self) -> str:
        """Named after the first, so that an agent's branch is still an agent's."""
        return f"{self.pull.branch[:200] if self.pull else ''}-again-{self.commit_id[:12]}"


VERIFIED = Table("verified_branches", Verified)
BREAKAGES = Table("breakages", Breakage)
CULPRITS = Table("culprits", Culprit)
