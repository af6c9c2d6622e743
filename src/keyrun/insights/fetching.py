"""Bringing runs, jobs and evidence into the records, a few calls at a time and within GitHub's limits."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

from keyrun.forge.actions import Actions
from keyrun.forge.actions_values import Job, Run
from keyrun.forge.github_app import quotas_of
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.insights.evidence import Evidence
from keyrun.insights.examining import Examiner
from keyrun.insights.records import Examined, Ledger
from keyrun.model.observer import Observer

T = TypeVar("T")
R = TypeVar("R")

_THREADS, _BATCH = 4, 12
_SECONDS_A_CALL = 0.08
"""GitHub allows 900 a minute to one route."""
_MAX_WAITS, _MAX_FAULTS = 5, 8
_LAG_S = 3600
"""Some jobs stay queued for ever in a run that has ended."""


class Manners(NamedTuple):
    observer: Observer = Observer()
    longest_wait_s: float = 0
    """For a rate limit."""
    reserve: float = 0
    """The share of the hourly allowance that is left for others who use the credential."""
    should_pause: Callable[[], bool] = lambda: False


class Fetcher:
    def __init__(self, ledger: Ledger, actions: Actions, manners: Manners) -> None:
        self.ledger = ledger
        self.actions = actions
        self.faults: list[ForgeError] = []
        """Calls that failed while others worked."""
        self._manners = manners
        self._waits = 0

    def patiently(self, call: Callable[[], R]) -> R:
        while True:
            try:
                self._check_allowance()
                return call()
            except ForgeError as error:
                self._wait_out(error)

    def each(self, items: Iterable[T], fetch: Callable[[T], R], keep: Callable[[T, R], object]) -> None:
        """`fetch` runs on other threads, and `keep` in a transaction. What was fetched before an error is kept."""
        waiting, batch = iter(items), list[T]()
        pool = ThreadPoolExecutor(_THREADS, "github")
        try:
            while batch := batch or list(islice(waiting, _BATCH)):
                if self._manners.should_pause():
                    raise ForgeError("sync_paused", "it is still being read", "Ask again in a moment.", 1)
                self._check_allowance()
                began = time.monotonic()
                futures = [(item, pool.submit(fetch, item)) for item in batch]
                errors = [future.exception() for _, future in futures]
                with self.ledger.db.transaction():
                    for item, future in futures:
                        if not future.exception():
                            keep(item, future.result())
                if quotas_of(self.actions.api_url):
                    time.sleep(max(0, began + len(batch) * _SECONDS_A_CALL - time.monotonic()))
                batch = self._to_repeat([(item, error) for item, error in zip(batch, errors, strict=True) if error])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def jobs(self, runs: Iterable[Run]) -> None:
        def fetch(run: Run) -> list[Job] | None:
            try:
                return self.actions.jobs(run.id)
            except Refused as refusal:
                # GitHub answers so both for a run that was deleted and for a repository that is out of reach.
                if refusal.status not in (404, 410) or not self.actions.about():
                    raise
                return None

        def keep(run: Run, jobs: list[Job] | None) -> None:
            if jobs is None:
                self.ledger.forget_run(run.id)
            else:
                is_over = run.conclusion is not None and time.time() - run.updated_at > _LAG_S
                self.ledger.keep_jobs(run, [job for job in jobs if job.conclusion or not is_over])

        self.each(runs, fetch, keep)

    def evidence(self, name: str, runs: Sequence[int], is_wanted: Callable[[Run, Job], bool] = lambda *_: True) -> None:
        examiner = Examiner(self.actions, name)

        def lacking() -> Iterable[tuple[Run, Examined]]:
            for start in range(0, len(runs), _BATCH):
                some = {run.id: run for run in self.ledger.runs(runs[start : start + _BATCH])}
                found = ((some[each.job.run], each) for each in self.ledger.lacking_evidence(list(some)))
                yield from ((run, each) for run, each in found if is_wanted(run, each.job))

        def keep(item: tuple[Run, Examined], found: tuple[Evidence, bool]) -> None:
            self.ledger.keep_evidence(item[1].job, found[0], is_whole=found[1])

        self.each(lacking(), lambda item: examiner.examine(item[1].job, item[0].commit_id, item[1].evidence), keep)

    def _check_allowance(self) -> None:
        if (allowance := self.actions.allowance) and allowance.left < allowance.whole * self._manners.reserve:
            minutes = math.ceil(allowance.renewed_in_s / 60)
            message = f"keyrun leaves the last {allowance.left} calls of GitHub's hourly rate limit to other uses"
            raise ForgeError("forge_rate_limited", message, f"Try again in {minutes} min.", allowance.renewed_in_s)

    def _to_repeat(self, failed: list[tuple[T, BaseException]]) -> list[T]:
        limited = []
        for item, error in failed:
            if not isinstance(error, ForgeError):
                raise error
            if error.code == "forge_rate_limited":
                limited.append((item, error))
            elif error.code == "forge_unavailable" and len(self.faults) < _MAX_FAULTS:
                self.faults.append(error)
            else:
                raise error
        if limited:
            self._wait_out(max((error for _, error in limited), key=lambda error: error.retry_after_s or 0))
        return [item for item, _ in limited]

    def _wait_out(self, error: ForgeError) -> None:
        seconds, self._waits = error.retry_after_s or math.inf, self._waits + 1
        if error.code != "forge_rate_limited" or seconds > self._manners.longest_wait_s or self._waits > _MAX_WAITS:
            raise error
        self._manners.observer.warning(f"waiting {math.ceil(seconds)} s for GitHub's rate limit")
        time.sleep(seconds)
