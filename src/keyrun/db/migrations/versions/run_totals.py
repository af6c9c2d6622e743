"""Counting runs, and finding a ref's current version, without reading the whole history."""

import json
from collections import Counter, defaultdict

import sqlalchemy
from alembic import op

from keyrun.db.upgrade import run_script

revision = "12"
down_revision = "11"

_SUMS = ("runs", "with_tasks", "hit", "joined", "ran")


def upgrade() -> None:
    run_script(
        """
        DROP INDEX runs_counted;
        CREATE INDEX current_refs ON changes (repository, ref) WHERE is_current = 1;

        -- Of the runs that have ended, by the day since 1970 on which they began.
        CREATE TABLE run_totals (
            repository TEXT NOT NULL,
            day INTEGER NOT NULL,
            status TEXT NOT NULL,
            runs BIGINT NOT NULL,
            with_tasks BIGINT NOT NULL,
            hit BIGINT NOT NULL,
            joined BIGINT NOT NULL,
            ran BIGINT NOT NULL,
            PRIMARY KEY (repository, day, status)
        )
        """
    )
    connection, totals, after = op.get_bind(), defaultdict[tuple[str, int, str], Counter[str]](Counter), -(2**62)
    page = sqlalchemy.text(
        """SELECT number, repository, started_at, status, counts FROM runs
           WHERE number > :after AND status IN ('PASSED', 'FAILED', 'CANCELED') ORDER BY number LIMIT 10000"""
    )
    while rows := connection.execute(page, {"after": after}).fetchall():
        for _, repository, started_at, status, text in rows:
            counts = Counter(json.loads(text or "{}"))
            totals[repository, int(started_at // 86400), status].update(counts, runs=1, with_tasks=counts["tasks"] > 0)
        after = rows[-1][0]
    table = sqlalchemy.table("run_totals", *map(sqlalchemy.column, ("repository", "day", "status", *_SUMS)))
    for key, sums in totals.items():
        connection.execute(table.insert().values((*key, *(int(sums[name]) for name in _SUMS))))
