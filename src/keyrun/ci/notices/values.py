"""What `keyrun clusters` and `keyrun notify` return."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.model.ids import GitId

Event = Literal[
    "check_failed", "needs_person", "culprit", "branch_red", "verified_stopped", "delivery_waits", "delivery_failed"
]
SendingState = Literal["due", "sent", "failed", "dropped"]


class Cluster(NamedTuple):
    """The open pull requests in which one test, or else one task, fails in one way."""

    cluster: str
    repo: str
    task: str
    test: str | None
    error: str
    verdict: Literal["code", "pre_existing"]
    pull_request_count: int
    pull_requests: list[int]
    """The first 100."""
    since: GitId | None = None
    culprit_author: str | None = None
    culprit_pull_request: int | None = None


@dataclass(frozen=True)
class Clusters:
    clusters: list[Cluster]


class ListenerInfo(NamedTuple):
    name: str
    host: str | None
    agents: list[str]
    mention: str | None


class SendingInfo(NamedTuple):
    listener: str | None
    """None is a comment."""
    state: SendingState
    tries: int
    error: str | None


class NoticeInfo(NamedTuple):
    notice: str
    event: Event
    recipient: str | None
    pull_request: int | None
    text: str
    url: str
    created_at: str
    sendings: list[SendingInfo]


@dataclass(frozen=True)
class Notices:
    listeners: list[ListenerInfo]
    notices: list[NoticeInfo]


@dataclass(frozen=True)
class AddedListener:
    name: str
    secret: str | None
