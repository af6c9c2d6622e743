"""What pools need from every CI system."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from keyrun.forge import names
from keyrun.forge.protocol import Forge, Report
from keyrun.model.ids import GitId

System = names.System
JobState = Literal["queued", "running", "ended"]
Conclusion = Literal["passed", "failed", "canceled", "expired", "unknown"]
Rerun = Literal["started", "later", "needless", "impossible"]

CONTEXT = "keyrun/pools"
"""The check or status that says that a commit's jobs are held."""


class Step(NamedTuple):
    name: str
    conclusion: str
    seconds: int


class Seen(NamedTuple):
    """One attempt of a job, as its system has just described it."""

    id: str
    run: str
    name: str
    labels: tuple[str, ...]
    state: JobState
    queued_at: float | None = None
    url: str = ""
    runner: str = ""
    """The ID of the registration that took it."""
    conclusion: Conclusion | None = None
    steps: tuple[Step, ...] = ()


class Trigger(NamedTuple):
    """What started a run, in GitHub's words whatever the system."""

    event: str
    ref: str
    branch: str
    """That the code is from. For a tag, its name."""
    commit: str
    workflow: str
    is_fork: bool = False
    accounts: tuple[str, ...] = ()
    bots: tuple[str, ...] = ()
    """Those of the accounts that the system calls bots."""
    session: str | None = None
    campaign: str | None = None


class Registered(NamedTuple):
    id: str
    settings: dict[str, str]
    """What the host needs to start the runner. It holds a credential."""


class Mark(NamedTuple):
    commit: GitId
    jobs: Sequence[str]
    title: str
    """Empty once nothing is held."""
    url: str


class Queue(Protocol):
    """One repository's. Safe to share between threads. Every method may raise ForgeError, and none sleeps."""

    hosts: tuple[str, ...]
    """That its runner must reach."""
    binds: bool
    """Whether a runner is started for one job, and can take no other."""

    def active(self, labels: Collection[str]) -> list[Seen]:
        """Those that are queued or running. It may give others too. In a long queue, it may miss some or be late."""

    def of_run(self, run: str) -> list[Seen]:
        """Empty if the system cannot list them."""

    def job(self, job: str, run: str) -> Seen | None: ...

    def jobs(self, runs: Mapping[str, str]) -> Iterator[Seen]:
        """`runs` has each job's run, by its ID. One that its system does not know counts as canceled."""
        return (self.job(job, run) or gone(job, run) for job, run in runs.items())

    def trigger(self, job: Seen, is_protected: Callable[[str], bool]) -> Trigger: ...

    def register(self, name: str, label: str, job: str | None) -> Registered: ...

    def taken_by(self, runner: str, hint: str, job: tuple[str, str] | None) -> Seen | None:
        """`hint` only says where to look. `job` is the ID and run of the one that the runner was started for."""

    def registrations(self) -> Mapping[str, str]:
        """Each one's ID, by name."""

    def deregister(self, runner: str) -> bool:
        """False if it has a job."""

    def turn_away(self, job: str, why: str) -> None:
        """Fails a job that no runner has been given. Where a runner always has it first, this does nothing."""

    def rerun(self, run: str, jobs: Collection[str]) -> Rerun: ...

    def mark(self, mark: Mark, earlier: str | None) -> str | None:
        """`earlier` is what the last call for this commit returned."""


def gone(job: str, run: str) -> Seen:
    return Seen(job, run, "", (), "ended", conclusion="canceled")


def mark_on(forge: Forge, mark: Mark, earlier: str | None) -> str | None:
    title, summary = mark.title or "Nothing is held", "The jobs start by themselves once the budget has room."
    report = Report(CONTEXT, "held" if mark.title else "passed", title, summary * bool(mark.title), mark.url)
    return forge.post(mark.commit, report, earlier)


def accounts_of(*people: tuple[str, bool]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names, and those of the bots."""
    known = dict.fromkeys((name[:200], is_bot) for name, is_bot in people if name)
    return tuple(dict.fromkeys(name for name, _ in known)), tuple(name for name, is_bot in known if is_bot)


def trailers_of(message: str) -> tuple[str | None, str | None]:
    """A commit's session and campaign."""
    lines = (line.partition(":") for line in message.strip().rpartition("\n\n")[2].splitlines())
    found = {name.lower(): value.strip()[:200] for name, _, value in lines if value.isprintable()}
    return found.get("keyrun-session") or None, found.get("keyrun-campaign") or None
