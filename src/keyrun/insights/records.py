"""What has been read from GitHub, in a laptop's records or a server's. Nothing here holds many jobs at once."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from keyrun.db.protocol import Records, batches, marks
from keyrun.forge.actions_values import About, Job, Pull, Run, Runner, Step
from keyrun.insights import health_records
from keyrun.insights.evidence import Evidence, Kills
from keyrun.insights.values import MAX_DAYS, Gap
from keyrun.model.plain import plain, revive
from keyrun.model.times import DAY_S

RERUN_WITHIN_S = 30 * DAY_S
"""GitHub's limit."""

_RUNS_AT_ONCE = 100
_NOTICED_S, _FINE = 5, ("success", "skipped")
_RUN, _JOB = ", ".join(Run._fields), ", ".join(Job._fields)


class WorkflowFile(NamedTuple):
    path: str
    id: str
    base64: str


class Facts(NamedTuple):
    """Each None could not be read."""

    about: About
    runners: tuple[Runner, ...] | None = None
    files: tuple[WorkflowFile, ...] | None = None
    variables: dict[str, str] | None = None
    fork_approval: str | None = None
    gaps: tuple[Gap, ...] = ()


class Progress(NamedTuple):
    listed_since: float | None = None
    listed_at: float | None = None
    """Every run between the two is stored, though maybe not its jobs."""
    problem: Gap | None = None
    """Why the last sync stopped short."""


class Examined(NamedTuple):
    job: Job
    evidence: Evidence | None


class Watched(NamedTuple):
    name: str
    source: str

    @property
    def account(self) -> str:
        return self.source.rpartition("/")[0]


def sources(db: Records) -> list[str]:
    return [source for (source,) in db.execute("SELECT source FROM actions_sources ORDER BY source")]


def forget_old(db: Records, now: float) -> None:
    oldest = now - MAX_DAYS * DAY_S - RERUN_WITHIN_S
    with db.transaction():
        old = db.execute("DELETE FROM actions_runs WHERE created_at < ? RETURNING source, id", (oldest,)).fetchall()
        db.executemany("DELETE FROM actions_jobs WHERE source = ? AND run = ?", old)
        db.execute("DELETE FROM machine_reports WHERE ended_at < ?", (oldest,))
        db.execute("DELETE FROM actions_pages WHERE seen_at < ?", (now - 8 * DAY_S,))


class Ledger:
    """One repository's. Whoever writes has a transaction open."""

    def __init__(self, db: Records, source: str) -> None:
        self.db = db
        self._source = source

    def state(self) -> tuple[Facts | None, Progress]:
        if not (row := self._ask("SELECT facts, progress FROM actions_sources WHERE source = ?")):
            return None, Progress()
        return revive(Facts, json.loads(row[0][0])), revive(Progress, json.loads(row[0][1]))

    def keep_facts(self, facts: Facts) -> None:
        query = (
            "INSERT INTO actions_sources VALUES (?, ?, '{}') ON CONFLICT (source) DO UPDATE SET facts = excluded.facts"
        )
        self._ask(query, json.dumps(plain(facts)))

    def keep_progress(self, progress: Progress) -> None:
        self._ask("UPDATE actions_sources SET progress = ?2 WHERE source = ?1", json.dumps(plain(progress)))

    def pages(self) -> dict[str, tuple[str, int]]:
        rows = self._ask("SELECT query, etag, total FROM actions_pages WHERE source = ?")
        return {query: (etag, total) for query, etag, total in rows}

    def keep_page(self, query: str, etag: str, total: int, now: float) -> None:
        change = "etag = excluded.etag, total = excluded.total, seen_at = excluded.seen_at"
        upsert = f"INSERT INTO actions_pages VALUES (?, ?, ?, ?, ?) ON CONFLICT (source, query) DO UPDATE SET {change}"
        self._ask(upsert, query, etag, total, now)

    def keep_runs(self, runs: Iterable[Run]) -> None:
        changes = ", ".join(f"{name} = excluded.{name}" for name in ("attempt", "conclusion", "updated_at", "version"))
        kept = ", ".join(f"{name} = coalesce(old.{name}, excluded.{name})" for name in ("pull_request", "target"))
        query = f"""INSERT INTO actions_runs AS old (source, version, {_RUN}) VALUES (?, ?, {marks(Run._fields)})
                    ON CONFLICT (source, id) DO UPDATE SET {changes}, {kept}
                    WHERE excluded.updated_at >= old.updated_at"""
        self.db.executemany(query, [(self._source, _version(run), *run) for run in runs])

    def note_pulls(self, pulls: Iterable[Pull]) -> None:
        """A run does not say whether it was a draft's, nor which pull request a fork's is for."""
        query = """UPDATE actions_runs SET pull_request = coalesce(pull_request, ?2), target = coalesce(target, ?3),
                   is_draft = CASE WHEN ?4 = 1 THEN 1 ELSE is_draft END
                   WHERE source = ?1 AND created_at >= ?5 AND branch = ?6 AND coalesce(fork, '') = ?7
                   AND event LIKE 'pull_request%' AND coalesce(pull_request, ?2) = ?2"""
        rows = [
            (self._source, p.number, p.target, int(p.is_draft), p.created_at, p.branch, p.fork or "") for p in pulls
        ]
        self.db.executemany(query, rows)

    def unread_runs(self, since: float) -> list[int]:
        """The newest first. Those that are going on are always among them."""
        query = "SELECT id FROM actions_runs WHERE source = ? AND updated_at >= ? AND jobs_version != version"
        return [number for (number,) in self._ask(f"{query} ORDER BY created_at DESC, id DESC", since)]

    def is_read(self, run: Run) -> bool:
        query = "SELECT 1 FROM actions_runs WHERE source = ? AND id = ? AND jobs_version = ?"
        return bool(self._ask(query, run.id, _version(run)))

    def keep_jobs(self, run: Run, jobs: Sequence[Job]) -> None:
        """`run` was read before its jobs were."""
        query = f"""INSERT INTO actions_jobs (source, lacks_evidence, {_JOB}) VALUES (?, ?, {marks(Job._fields)})
                    ON CONFLICT (source, run, id) DO UPDATE SET last_attempt = excluded.last_attempt,
                    steps = excluded.steps WHERE excluded.conclusion IS NOT NULL AND excluded.steps != '[]'
                    OR excluded.last_attempt > actions_jobs.last_attempt"""
        rows = [(self._source, int(job.has_verdict and not job.has_passed), *_stored(job)) for job in jobs]
        self._ask("DELETE FROM actions_jobs WHERE source = ? AND run = ? AND conclusion IS NULL", run.id)
        self.db.executemany(query, rows)
        has_ended = run.conclusion is not None and all(job.conclusion for job in jobs)
        query = "UPDATE actions_runs SET jobs_version = ?3 WHERE source = ?1 AND id = ?2"
        self._ask(query, run.id, _version(run) if has_ended else "going on")

    def forget_run(self, number: int) -> None:
        self._ask("DELETE FROM actions_runs WHERE source = ? AND id = ?", number)
        self._ask("DELETE FROM actions_jobs WHERE source = ? AND run = ?", number)

    def runs_lacking_evidence(self, since: float) -> list[int]:
        """Those with a job that has none at all come first, and then the newest."""
        query = """SELECT run FROM actions_jobs WHERE source = ? AND lacks_evidence = 1 AND created_at >= ?
                   GROUP BY run ORDER BY count(*) = count(evidence), run DESC"""
        return [number for (number,) in self._ask(query, since)]

    def lacking_evidence(self, runs: Sequence[int]) -> list[Examined]:
        query = f"SELECT evidence, {_JOB} FROM actions_jobs WHERE source = ? AND lacks_evidence = 1"
        return list(map(_examined, self._ask(f"{query} AND run IN ({marks(runs)}) ORDER BY run DESC, id", *runs)))

    def keep_evidence(self, job: Job, evidence: Evidence, *, is_whole: bool) -> None:
        query = "UPDATE actions_jobs SET evidence = ?4, lacks_evidence = ?5 WHERE source = ?1 AND run = ?2 AND id = ?3"
        self._ask(query, job.run, job.id, json.dumps(plain(evidence)), int(not is_whole))

    def runs(self, numbers: Iterable[int]) -> list[Run]:
        query = f"SELECT {_RUN} FROM actions_runs WHERE source = ? AND id IN"
        found = [Run(*row) for some in batches(numbers) for row in self._ask(f"{query} ({marks(some)})", *some)]
        return sorted(found, key=lambda run: (run.created_at, run.id))

    def with_jobs(self, runs: Sequence[Run], timed_since: float = 0) -> Iterator[tuple[Run, list[Examined]]]:
        """Steps are most of the work, so a pass from before `timed_since` comes without them."""
        steps = "CASE WHEN conclusion = 'success' AND runner != '' AND created_at < ?2 THEN '[]' ELSE steps END"
        columns = ", ".join(["evidence", *Job._fields[:-1], steps])
        for start in range(0, len(runs), _RUNS_AT_ONCE):
            some, jobs = runs[start : start + _RUNS_AT_ONCE], defaultdict(list)
            numbers = ", ".join(f"?{n}" for n in range(3, len(some) + 3))
            query = f"SELECT {columns} FROM actions_jobs WHERE source = ?1 AND run IN ({numbers}) ORDER BY run, id"
            kills = health_records.with_kills(self.db, self._source, [run.id for run in some])
            for each in map(_examined, self._ask(query, timed_since, *(run.id for run in some))):
                jobs[each.job.run].append(each)
            for number in {report.run for report in kills}:
                jobs[number] = list(_with_kills(jobs[number], kills))
            yield from ((run, jobs[run.id]) for run in some)

    def active_since(self, since: float, timed_since: float) -> Iterator[tuple[Run, list[Examined]]]:
        """The oldest first."""
        query = f"""SELECT {_RUN} FROM actions_runs WHERE source = ? AND updated_at >= ? AND (created_at, id) > (?, ?)
                    ORDER BY created_at, id LIMIT {10 * _RUNS_AT_ONCE}"""
        after = since - RERUN_WITHIN_S, 0
        while runs := [Run(*row) for row in self._ask(query, since, *after)]:
            yield from self.with_jobs(runs, timed_since)
            after = runs[-1].created_at, runs[-1].id

    def going_on(self, since: float) -> list[Run]:
        query = f"SELECT {_RUN} FROM actions_runs WHERE source = ? AND updated_at >= ? AND conclusion IS NULL"
        return [Run(*row) for row in self._ask(query, since)]

    def count_never_read(self, since: float) -> int:
        query = """SELECT count(*) FROM actions_runs WHERE source = ? AND updated_at >= ?
                   AND jobs_version != version AND (jobs_version != 'going on' OR conclusion IS NOT NULL)"""
        return int(self._ask(query, since)[0][0])

    def has_work_left(self, since: float) -> bool:
        query = """SELECT 1 FROM actions_jobs WHERE source = ? AND lacks_evidence = 1 AND evidence IS NULL
                   AND created_at >= ? LIMIT 1"""
        return bool(self.count_never_read(since) or self._ask(query, since))

    def targets(self) -> set[str]:
        rows = self._ask("SELECT DISTINCT target FROM actions_runs WHERE source = ? AND target IS NOT NULL")
        return {target for (target,) in rows}

    def runners_by_labels(self, since: float) -> list[tuple[tuple[str, ...], int, int]]:
        """How many runners took how many jobs."""
        query = """SELECT labels, count(DISTINCT runner), count(*) FROM actions_jobs
                   WHERE source = ? AND created_at >= ? AND runner != '' GROUP BY labels"""
        return [(_labels(labels), runners, jobs) for labels, runners, jobs in self._ask(query, since)]

    def _ask(self, query: str, *values: Any) -> list[Any]:
        return self.db.execute(query, (self._source, *values)).fetchall()


def _with_kills(examined: list[Examined], reports: list[health_records.Reported]) -> Iterator[Examined]:
    jobs = [job for job, _ in examined]
    for job, evidence in examined:
        if evidence and (report := next((each for each in reports if each.is_about(job, jobs)), None)):
            evidence = evidence._replace(kills=Kills(report.oom_kills or 0, report.memory_cap))
        yield Examined(job, evidence)


def _version(run: Run) -> str:
    return f"{run.attempt} {run.conclusion} {run.updated_at:.0f}"


def _stored(job: Job) -> tuple[object, ...]:
    """The first step shows that it began."""
    steps = [s for n, s in enumerate(job.steps) if not n or s.seconds >= _NOTICED_S or s.conclusion not in _FINE]
    return *job[:-2], json.dumps(job.labels), json.dumps(steps)


@lru_cache(1024)
def _labels(stored: str) -> tuple[str, ...]:
    return tuple(json.loads(stored))


def _examined(row: Sequence[Any]) -> Examined:
    evidence, run, number, attempt, name, *middle, labels, steps = row
    listed = _labels(labels), () if steps == "[]" else tuple(map(Step._make, json.loads(steps)))
    job = Job._make((run, number, attempt, sys.intern(name), *middle, *listed))
    return Examined(job, evidence and revive(Evidence, json.loads(evidence)))
