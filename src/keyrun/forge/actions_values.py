"""What GitHub Actions tells of runs, jobs and runners, out of its JSON."""

from typing import Literal, NamedTuple

from keyrun.forge import fields
from keyrun.model.ids import GitId


class About(NamedTuple):
    name: str
    """OWNER/NAME, as GitHub spells it now."""
    url: str
    default_branch: str
    is_private: bool
    is_of_organization: bool


class Run(NamedTuple):
    id: int
    attempt: int
    workflow: str
    """Its file's path."""
    event: str
    branch: str
    commit_id: GitId
    fork: str | None
    pull_request: int | None
    target: str | None
    """GitHub names neither for a fork, nor once the pull request is closed."""
    conclusion: str | None
    """None until it has ended."""
    created_at: float
    updated_at: float
    pull_count: int
    """Of those that GitHub names."""
    is_draft: bool = False


class Step(NamedTuple):
    name: str
    conclusion: str
    """Empty if it never ended."""
    completed_at: int
    seconds: int


class Job(NamedTuple):
    run: int
    id: int
    attempt: int
    name: str
    status: str
    conclusion: str | None
    """None until it has ended."""
    created_at: float
    started_at: float
    completed_at: float | None
    runner: str
    runner_group: str
    check_run: int
    last_attempt: int
    """A later attempt that did not repeat it lists a copy of it."""
    labels: tuple[str, ...]
    steps: tuple[Step, ...]

    @property
    def was_picked_up(self) -> bool:
        return bool(self.runner or self.steps)

    @property
    def wait_s(self) -> int:
        """Until a runner took it, or it was given up."""
        return max(0, round((self.started_at if self.was_picked_up else self.ended_at) - self.created_at))

    @property
    def run_s(self) -> int:
        return max(0, round(self.ended_at - self.started_at)) if self.was_picked_up else 0

    @property
    def ended_at(self) -> float:
        return self.completed_at or self.started_at

    @property
    def has_passed(self) -> bool:
        return self.conclusion in ("success", "neutral")

    @property
    def has_verdict(self) -> bool:
        return self.conclusion not in (None, "skipped")


class Annotation(NamedTuple):
    is_failure: bool
    text: str


class Runner(NamedTuple):
    name: str
    status: Literal["online", "busy", "offline"]
    labels: tuple[str, ...]
    is_of_organization: bool


class Pull(NamedTuple):
    number: int
    head: GitId
    branch: str
    target: str
    fork: str | None
    is_draft: bool
    created_at: float
    is_open: bool
    has_conflict: bool


def read_about(body: object) -> About:
    url = fields.text(body, "html_url")
    return About(
        name=fields.name(body, "full_name"),
        url=url if url.startswith(("https://", "http://")) else "",
        default_branch=fields.text(body, "default_branch"),
        is_private=fields.required(body, "private", bool),
        is_of_organization=fields.text(body, "owner.type") == "Organization",
    )


def read_run(body: object) -> Run:
    own = fields.optional(body, "repository.id", int)
    # The list also has the pull requests of other repositories that were opened from this branch.
    pulls = [
        p for p in fields.optional(body, "pull_requests", list) or () if fields.optional(p, "base.repo.id", int) == own
    ]
    pull = pulls[0] if len(pulls) == 1 else None
    created_at = _moment(body, "created_at")
    return Run(
        id=fields.number(body, "id"),
        attempt=_attempt(body),
        workflow=fields.text(body, "path"),
        event=fields.text(body, "event"),
        branch=fields.text(body, "head_branch"),
        commit_id=fields.commit(body, "head_sha"),
        fork=_fork(body, "head_repository", own),
        pull_request=fields.number(pull, "number", bits=31) if pull else None,
        target=fields.text(pull, "base.ref") or None,
        conclusion=_conclusion(body),
        created_at=created_at,
        updated_at=max(created_at, _moment(body, "updated_at")),
        pull_count=len(pulls),
    )


def read_job(body: object) -> Job:
    number, created_at = fields.number(body, "id"), _moment(body, "created_at")
    check_run = fields.text(body, "check_run_url").rpartition("/")[2]
    return Job(
        run=fields.number(body, "run_id"),
        id=number,
        attempt=_attempt(body),
        name=fields.text(body, "name"),
        status=fields.text(body, "status"),
        conclusion=_conclusion(body),
        created_at=created_at,
        started_at=fields.moment(body, "started_at") or created_at,
        completed_at=fields.moment(body, "completed_at"),
        runner=fields.text(body, "runner_name"),
        runner_group=fields.text(body, "runner_group_name"),
        check_run=int(check_run) if check_run.isdecimal() and len(check_run) < 19 else number,
        last_attempt=_attempt(body),
        labels=fields.texts(body, "labels"),
        steps=tuple(map(_step, fields.optional(body, "steps", list) or ())),
    )


def read_annotation(body: object) -> Annotation:
    return Annotation(fields.text(body, "annotation_level") == "failure", fields.text(body, "message"))


def read_runner(body: object) -> Runner:
    labels = tuple(fields.text(label, "name") for label in fields.optional(body, "labels", list) or ())
    is_online, is_busy = fields.text(body, "status") == "online", fields.optional(body, "busy", bool)
    return Runner(
        fields.text(body, "name"), "offline" if not is_online else "busy" if is_busy else "online", labels, False
    )


def read_pull(body: object) -> Pull:
    return Pull(
        number=fields.number(body, "number", bits=31),
        head=fields.commit(body, "head.sha"),
        branch=fields.text(body, "head.ref"),
        target=fields.text(body, "base.ref"),
        fork=_fork(body, "head.repo", fields.optional(body, "base.repo.id", int)),
        is_draft=bool(fields.optional(body, "draft", bool)),
        created_at=_moment(body, "created_at"),
        is_open=fields.text(body, "state") == "open",
        has_conflict=fields.optional(body, "mergeable", bool) is False,
    )


def _step(body: object) -> Step:
    start, end = fields.moment(body, "started_at"), fields.moment(body, "completed_at")
    seconds = max(0, round(end - start)) if start and end else 0
    return Step(fields.text(body, "name"), fields.text(body, "conclusion"), round(end or 0), seconds)


def _fork(body: object, path: str, own: int | None) -> str | None:
    if fields.optional(body, f"{path}.id", int) == own:
        return None
    return fields.text(body, f"{path}.full_name") or "a deleted fork"


def _attempt(body: object) -> int:
    return fields.number(body, "run_attempt", bits=31) if fields.optional(body, "run_attempt", int) else 1


def _conclusion(body: object) -> str | None:
    return fields.text(body, "conclusion") or "unknown" if fields.text(body, "status") == "completed" else None


def _moment(body: object, path: str) -> float:
    if (seconds := fields.moment(body, path)) is None:
        raise fields.Malformed(f"{path} is missing")
    return seconds
