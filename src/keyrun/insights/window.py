"""One repository's stored jobs over some days, judged and placed, and what is missing from them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyrun.db.protocol import Records
from keyrun.forge import actions as github
from keyrun.forge.actions_values import About, Job, Run
from keyrun.insights.definitions import Definitions
from keyrun.insights.evidence import Judgement
from keyrun.insights.examining import MAX_LOG
from keyrun.insights.fleet import Fleet
from keyrun.insights.judging import Judge, Judged
from keyrun.insights.places import Place, Places
from keyrun.insights.records import Facts, Ledger, Watched
from keyrun.insights.settings import CostSettings
from keyrun.insights.values import Gap, Synced, UnfinishedJob
from keyrun.model.times import DAY_S, timestamp
from keyrun.model.units import format_size
from keyrun.model.wording import counted

_BASE_KNOWN_FOR_S = 7 * DAY_S
_LACKS = {
    "unexamined": ("jobs_not_examined", "no evidence has been fetched yet for {}"),
    "annotations": (
        "annotations_not_read",
        f"the annotations of {{}} cannot be read; that takes the permission {github.CHECKS}",
    ),
    "expired": ("logs_expired", "GitHub no longer has the log of {}"),
    "missing": ("logs_missing", "GitHub has no log of {}"),
    "too_large": ("logs_too_large", f"the log of {{}} is over {format_size(MAX_LOG)}, and was not read"),
    "forbidden": ("logs_not_read", f"the log of {{}} cannot be read; that takes the permission {github.ACTIONS}"),
    "unavailable": ("logs_not_read", "GitHub failed to send the log of {}"),
}


class Placed(NamedTuple):
    job: Job
    judgement: Judgement
    place: Place


class Lacks:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, judged: Iterable[Judged]) -> None:
        for job, evidence, _ in judged:
            if evidence:
                self._counts.update(
                    [evidence.log_state or "read", "annotations" if evidence.annotations is None else "read"]
                )
            elif not job.has_passed:
                self._counts["unexamined"] += 1

    def gaps(self, repo: str) -> list[Gap]:
        found = ((*_LACKS[kind], self._counts[kind]) for kind in _LACKS if self._counts[kind])
        return [Gap(code, text.format(counted(count, "job")), repo) for code, text, count in found]


class Window:
    def __init__(self, db: Records, repo: Watched, settings: CostSettings, since: float, now: float) -> None:
        self.repo, self.name, self.since, self.now = repo, repo.name, since, now
        self._ledger = ledger = Ledger(db, repo.source)
        facts, self._progress = ledger.state()
        self.synced_at = self._progress.listed_at
        self.facts = facts or Facts(About(repo.name, "", "", True, False))
        self.definitions = Definitions(self.facts)
        self.fleet = Fleet(db, repo, since)
        by_labels = ledger.runners_by_labels(since)
        self.places = Places(settings, self.facts.runners or (), by_labels, self.fleet.machine_of_runner)
        self.unfinished: list[UnfinishedJob] = []
        self.queued: list[Job] = []
        self._lacks = Lacks()

    def runs(self, *, with_steps: bool) -> Iterator[tuple[Run, list[Placed]]]:
        """The oldest first, with the jobs that were made in these days and have ended. For one reading."""
        judge = Judge(self.facts.about.default_branch, self._ledger.targets(), self.definitions)
        timed_since = self.since if with_steps else self.now
        for run, jobs in self._ledger.active_since(self.since - _BASE_KNOWN_FOR_S, timed_since):
            judged = [each for each in judge.judge(run, jobs) if each.job.created_at >= self.since]
            self._lacks.add(judged)
            if run.conclusion is None and run.updated_at >= self.since:
                going = [job for job, _ in jobs if job.conclusion is None]
                self.unfinished += [unfinished(self.name, run, job) for job in going]
                self.queued += [job for job in going if job.status == "queued"]
            if judged:
                yield run, [Placed(job, judgement, self.places.of(job)) for job, _, judgement in judged]

    def going_on(self) -> list[Run]:
        return self._ledger.going_on(self.since)

    @property
    def synced(self) -> Synced:
        return Synced(self.name, self.facts.about.url or None, timestamp(self.synced_at) if self.synced_at else None)

    def gaps(self) -> list[Gap]:
        """Once the runs have been read."""
        listed_since, _, problem = self._progress
        found = [*filter(None, [problem]), *self.facts.gaps]
        if listed_since is None:
            found.append(Gap("not_synced", "its runs have not all been listed yet"))
        elif listed_since > self.since + 60:
            found.append(Gap("days_not_synced", f"its runs are known only from {timestamp(listed_since)[:10]} on"))
        if unread := self._ledger.count_never_read(self.since):
            found.append(Gap("runs_not_read", f"the jobs of {counted(unread, 'run')} have not been read yet"))
        found += self.definitions.problems()
        return [*(gap._replace(repo=self.name) for gap in found), *self._lacks.gaps(self.name)]


def unfinished(repo: str, run: Run, job: Job | None) -> UnfinishedJob:
    if job is None:
        return UnfinishedJob(None, run.workflow, "pending", repo, run.workflow, run.id, (), timestamp(run.updated_at))
    since = timestamp(job.started_at if job.status == "in_progress" else job.created_at)
    return UnfinishedJob(job.id, job.name, job.status, repo, run.workflow, run.id, job.labels, since)
