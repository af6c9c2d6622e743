"""A server's run, for the engine's operations that explain it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from keyrun.auth.roles import Caller
from keyrun.ci import logs, questions, run_totals, runs
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.queue import active_tasks
from keyrun.ci.repositories import find_repo
from keyrun.ci.rows import CHANGES, REPOS, RunRow
from keyrun.ci.values import ServerRun
from keyrun.local.failures import Failure
from keyrun.local.hit_rate import HitRate, hit_rate
from keyrun.local.session import Session
from keyrun.local.view import RunView
from keyrun.model.errors import KeyrunError
from keyrun.model.results import ActiveTask, TaskRun
from keyrun.plan.course import Made
from keyrun.store.courses import Among, Courses, Written


class ServedView(RunView):
    def __init__(self, hub: Hub, caller: Caller, session: Session, row: RunRow) -> None:
        super().__init__(session, row.record)
        self.row = row
        self.change = CHANGES.get(hub.db, row.change)
        self.rates, self.notes, self.answer = hub.config.rates, row.notes, row.answer
        self._hub = hub
        self._caller = caller
        earlier = "SELECT 1 FROM runs WHERE change = ? AND check_name = ? AND number < ? LIMIT 1"
        if self.change.is_reported and not hub.db.value(earlier, row.change, row.check_name, row.number):
            self.pushed_at = self.change.created_at

    @cached_property
    def summary(self) -> ServerRun:
        return runs.summary_of(self.row, self.change)

    @cached_property
    def active(self) -> list[ActiveTask]:
        if not self.is_unfinished:
            return []
        with self._hub.db.snapshot():
            return active_tasks(self._hub, self.row)

    @cached_property
    def running_since(self) -> dict[str, float]:
        query = """SELECT wants.task, granted_at FROM leases JOIN wants ON wants.job = leases.job
                   WHERE wants.run = ? AND ending IS NULL"""
        return dict(self._hub.db.execute(query, (self.row.id,)))

    @property
    def among(self) -> Among:
        return Among("repository", self.row.repository)

    def ref_of(self, checkout: str) -> str:
        return checkout.removeprefix(f"{self.row.repository} ")

    def cost(self, misses: Mapping[str, Made]) -> tuple[float, float]:
        return runs.metered(self._hub, self.row)

    def writer_of(self, written: Written) -> str | None:
        return self._workers.get(written.worker or "")

    def log_so_far(self, task: str) -> bytes | None:
        return logs.live(self._hub, self.row, task)

    def pointed(self, failure: Failure) -> Failure:
        return questions.pointed(failure, self.row, None)

    def check_may_read_outputs(self, task: TaskRun) -> None:
        questions.check_may_read_outputs(self._hub, self._caller, self.row, task)

    def fetch_code_of(self, run_id: str) -> None:
        """Another server may have planned it. What cannot be fetched is reported by whoever misses it."""
        db = self._hub.db
        change = CHANGES.get(db, db.value("SELECT change FROM runs WHERE id = ?", run_id))
        with suppress(KeyrunError):
            Mirror(self._hub, REPOS.get(db, change.repository)).ensure(change)

    @cached_property
    def _workers(self) -> dict[str, str]:
        return dict(self._hub.db.execute("SELECT id, name FROM workers"))


@contextmanager
def viewing(hub: Hub, caller: Caller, run_id: str) -> Iterator[ServedView]:
    run = runs.find_run(hub, caller, run_id)
    with questions.about(hub, run) as session:
        yield ServedView(hub, caller, session, run)


def hit_rate_of(hub: Hub, caller: Caller, repo: str | None, days: int) -> HitRate:
    among = Among("repository", find_repo(hub, caller, repo).name)
    with hub.db.snapshot():
        return hit_rate(Courses(hub.db), among, days, partial(run_totals.by_day, hub.db))
