"""What runs add up to. Each is added once, as it ends, so only those under way have to be read."""

from keyrun.ci.rows import IS_UNFINISHED, RunRow
from keyrun.db.server import Database
from keyrun.model.times import DAY_S
from keyrun.store.courses import Among, DayTotal, total_of
from keyrun.store.results import decode_column

_ADDED = ", ".join(f"{name} = old.{name} + excluded.{name}" for name in ("runs", *DayTotal._fields[1:]))


def add(db: Database, run: RunRow) -> None:
    """In the transaction that has ended it."""
    day, *sums = total_of(run.started_at, run.counts)
    query = f"""INSERT INTO run_totals AS old VALUES (?, ?, ?, 1, ?, ?, ?, ?)
                ON CONFLICT (repository, day, status) DO UPDATE SET {_ADDED}"""
    db.execute(query, (run.repository, day, run.status, *sums))


def by_status(db: Database) -> list[tuple[str, str, int]]:
    """With the repository first."""
    return db.execute(
        f"""SELECT repository, status, sum(runs) FROM (
                SELECT repository, status, runs FROM run_totals
                UNION ALL SELECT repository, status, 1 FROM runs WHERE {IS_UNFINISHED}
            ) AS every GROUP BY repository, status"""
    )


def by_day(db: Database, among: Among, since: float) -> list[DayTotal]:
    """In a snapshot, or a run that ends meanwhile is missed. A day may come more than once."""
    query = f"SELECT {', '.join(DayTotal._fields)} FROM run_totals WHERE repository = ? AND day >= ?"
    ended = map(DayTotal._make, db.execute(query, (among.value, int(since // DAY_S))))
    # Asked for the repository too, SQLite would read all of its runs.
    under_way = db.execute(f"SELECT repository, started_at, counts FROM runs WHERE {IS_UNFINISHED}")
    own = ((at, counts) for name, at, counts in under_way if name == among.value and at >= since and counts)
    return [*ended, *(total_of(at, decode_column(counts)) for at, counts in own)]
