"""A notice is given once for its key, and has a sending for each way that it goes."""

from typing import Any, NamedTuple

from keyrun.ci.notices.values import Event, SendingState
from keyrun.db.table import Table


class Member(NamedTuple):
    cluster: str
    change: str
    repository: str
    task: str
    test: str | None
    error: str
    is_pre_existing: bool


class Listener(NamedTuple):
    repository: str
    name: str
    agents: tuple[str, ...]
    """The accounts that it stands for. With none, it is the team's."""
    mention: str | None
    url: str | None
    secret: str | None
    """Both are sealed."""


class Notice(NamedTuple):
    repository: str
    key: str
    event: Event
    text: str
    """Chat services show it as markup, so it has nothing that a commit could have chosen."""
    url: str
    details: str
    """Markdown."""
    data: dict[str, Any] | None
    recipient: str | None = None
    pull_request: int | None = None
    change: str | None = None
    """It is not sent once this has been replaced."""
    id: str = ""
    created_at: float = 0
    number: int = 0


class Sending(NamedTuple):
    id: str
    notice: str
    listener: str | None
    mention: str | None
    """For a comment."""
    state: SendingState = "due"
    tries: int = 0
    error: str | None = None


MEMBERS = Table("cluster_members", Member)
LISTENERS = Table("listeners", Listener)
NOTICES = Table("notices", Notice)
SENDINGS = Table("sendings", Sending)
