"""The heartbeats and job reports that a server keeps. Whoever writes has a transaction open."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keyrun.db.protocol import Records, marks
from keyrun.forge.actions_values import Job
from keyrun.insights.health import Heartbeat, JobReport
from keyrun.insights.runner_names import host_of
from keyrun.model.errors import UsageError
from keyrun.model.plain import plain, revive
from keyrun.model.times import DAY_S

MAX_HOSTS, MAX_DAILY_REPORTS = 200, 20_000
"""For one key, which any job on an unsandboxed runner can read."""

_SILENT_FOR_GOOD_S = 14 * DAY_S
_CLOCKS_DIFFER_S, _HOOK_STARTS_S = 5, 30


class Heard(NamedTuple):
    heartbeat: Heartbeat
    seen_at: float
    swap_rate: float | None
    """Bytes a second, since the heartbeat before."""
    repositories: list[str] | None
    """Those that its key is limited to."""


class Reported(NamedTuple):
    host: str
    runner: str
    run: int
    attempt: int
    job: str
    started_at: float
    ended_at: float
    peak_memory: int | None
    memory_cap: int | None
    oom_kills: int | None
    swapped: int
    peak_load: float

    def is_about(self, job: Job, of_its_run: Sequence[Job]) -> bool:
        """A hook is not told its job's ID, and a runner may take several jobs of one run in turn."""
        if (self.run, self.attempt, self.runner) != (job.run, job.attempt, job.runner):
            return False
        if host_of(job.runner):
            return True
        named = [other for other in of_its_run if other.name.partition(" (")[0] == self.job]
        set_up_at = job.started_at + (job.steps[0].seconds if job.steps else 0)
        begins_with_it = job.started_at - _CLOCKS_DIFFER_S <= self.started_at <= set_up_at + _HOOK_STARTS_S
        is_within = job.started_at - 1 <= (self.started_at + self.ended_at) / 2 <= job.ended_at + 1
        return begins_with_it and is_within and (job in named or not named)


_REPORTED = ", ".join(Reported._fields)


def keep_heartbeat(db: Records, key: str, repositories: list[str] | None, beat: Heartbeat, now: float) -> None:
    identity, own = (key, beat.host, beat.installation), "token = ? AND host = ? AND installation = ?"
    db.execute("DELETE FROM machine_heartbeats WHERE seen_at < ?", (now - _SILENT_FOR_GOOD_S,))
    old = db.execute(f"DELETE FROM machine_heartbeats WHERE {own} RETURNING heartbeat, seen_at", identity).fetchall()
    if db.execute("SELECT count(*) FROM machine_heartbeats WHERE token = ?", (key,)).fetchone()[0] >= MAX_HOSTS:
        raise UsageError("too_large", f"this key already reports for {MAX_HOSTS} hosts", "Give this one its own key.")
    rate = None
    for stored, seen_at in old:
        before = revive(Heartbeat, json.loads(stored))
        if before.boot == beat.boot and now - seen_at >= 1:
            rate = max(0, beat.use.swapped - before.use.swapped) / (now - seen_at)
    row = *identity, json.dumps(plain(beat)), now, rate, json.dumps(repositories)
    db.execute(f"INSERT INTO machine_heartbeats VALUES ({marks(row)})", row)


def keep_report(db: Records, key: str, source: str, report: JobReport, now: float) -> None:
    db.execute("DELETE FROM machine_reports WHERE token = ? AND id = ?", (key, report.id))
    recent = db.execute("SELECT count(*) FROM machine_reports WHERE token = ? AND ended_at > ?", (key, now - DAY_S))
    if recent.fetchone()[0] >= MAX_DAILY_REPORTS:
        message = f"this key has reported {MAX_DAILY_REPORTS:,} jobs in a day"
        raise UsageError("too_large", message, "Give each machine its own key.")
    told = report._asdict() | {"started_at": now - report.seconds, "ended_at": now}
    row = key, report.id, source, *(told[name] for name in Reported._fields)
    db.execute(f"INSERT INTO machine_reports (token, id, source, {_REPORTED}) VALUES ({marks(row)})", row)


def heard(db: Records) -> list[Heard]:
    """The oldest first."""
    rows = db.execute("SELECT heartbeat, seen_at, swap_rate, repositories FROM machine_heartbeats ORDER BY seen_at")
    return [Heard(revive(Heartbeat, json.loads(beat)), at, rate, json.loads(scope)) for beat, at, rate, scope in rows]


def reported_since(db: Records, source: str, since: float) -> Iterator[Reported]:
    query = f"SELECT {_REPORTED} FROM machine_reports WHERE source = ? AND ended_at >= ? ORDER BY ended_at"
    return map(Reported._make, db.execute(query, (source, since)))


def hosts_of_runners(db: Records, source: str, since: float) -> dict[str, str]:
    query = """SELECT runner, host FROM machine_reports WHERE source = ? AND ended_at >= ?
               GROUP BY runner, host ORDER BY max(ended_at)"""
    return {runner: host for runner, host in db.execute(query, (source, since)) if not host_of(runner)}


def with_kills(db: Records, source: str, runs: Sequence[int]) -> list[Reported]:
    query = f"SELECT {_REPORTED} FROM machine_reports WHERE source = ? AND oom_kills > 0 AND run IN ({marks(runs)})"
    return list(map(Reported._make, db.execute(f"{query} ORDER BY ended_at", (source, *runs))))
