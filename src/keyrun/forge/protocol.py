"""What keyrun needs from every forge."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from keyrun.model.errors import MachineError
from keyrun.model.ids import GitId

if TYPE_CHECKING:
    from keyrun.forge.pulls import Pulls

ReportState = Literal["queued", "running", "held", "passed", "failed", "error", "canceled"]
"""`error` means that the code was not tested. Only `passed` may let a merge through."""


class ForgeError(MachineError):
    def __init__(self, code: str, message: str, hint: str, retry_after_s: float | None = None) -> None:
        super().__init__(code, message, hint)
        self.retry_after_s = retry_after_s
        """Set when the forge has asked us to wait."""


class PullRequest(NamedTuple):
    number: int
    is_open: bool
    head: GitId
    branch: str
    target: str
    """Both are names of branches, without refs/heads/."""
    is_fork: bool
    """Also when the repository that it came from is gone."""
    author: str
    author_is_bot: bool


class Annotation(NamedTuple):
    path: str
    line: int
    title: str
    message: str


class Report(NamedTuple):
    """The state of one check on one commit. Its texts may hold anything that a task printed."""

    context: str
    state: ReportState
    title: str
    summary: str = ""
    """Markdown, made by keyrun."""
    url: str | None = None
    annotations: Sequence[Annotation] = ()


class Event(NamedTuple):
    """A verified webhook. It only says where to look: the state is read from the forge."""

    kind: Literal["push", "pull_request", "merge_group", "rerun", "job"]
    repository: str
    """OWNER/NAME."""
    sender: str
    sender_is_bot: bool
    ref: str | None = None
    commit: GitId | None = None
    pull_request: int | None = None
    context: str | None = None
    """For `rerun`: the check that was asked for again, or None for all of the commit's."""
    run: int | None = None
    """For `job`: its run. Only jobs that name one of keyrun's labels are of interest."""


class Forge(Protocol):
    """One repository. Safe to share between threads. Every method may raise ForgeError, and none sleeps."""

    @property
    def pulls(self) -> "Pulls": ...

    def git_credentials(self) -> tuple[str, str]:
        """A user name and a password for fetching over HTTP."""

    def open_pull_requests(self) -> list[PullRequest]: ...

    def pull_request(self, number: int) -> PullRequest | None: ...

    def post(self, commit: GitId, report: Report, earlier: str | None) -> str | None:
        """`earlier` is what the last post for this commit and context returned."""

    def ensure_webhook(self, url: str, secret: str) -> None:
        """Adds the webhook, or updates the one with this URL. An App has its own, and does nothing."""

    def close(self) -> None: ...
