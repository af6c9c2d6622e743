"""Requests to move GitHub Actions' jobs."""

from keyrun.db.upgrade import run_script

revision = "4"
down_revision = "3"


def upgrade() -> None:
    run_script(
        """
        CREATE TABLE placements (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            repository TEXT NOT NULL,
            source TEXT NOT NULL,
            state TEXT NOT NULL,
            change TEXT NOT NULL,
            summary TEXT NOT NULL,
            reason TEXT,
            reverts TEXT,
            requester TEXT NOT NULL,
            requested_by TEXT NOT NULL,
            requested_at REAL NOT NULL,
            approved_by TEXT,
            approved_at REAL,
            ran_by TEXT,
            ran_at REAL,
            refusal TEXT,
            watched TEXT NOT NULL,
            alerts TEXT NOT NULL,
            alerted_at REAL,
            preview TEXT NOT NULL DEFAULT ''
        );
        CREATE INDEX placements_by_repository ON placements (repository, number)
        """
    )
