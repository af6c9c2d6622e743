"""Running beside GitHub Actions."""

from keyrun.db.upgrade import run_script

revision = "9"
down_revision = "8"


def upgrade() -> None:
    run_script(
        """
        CREATE TABLE shadows (
            repository TEXT PRIMARY KEY,
            started_at REAL NOT NULL,
            days INTEGER NOT NULL,
            commits INTEGER NOT NULL,
            ignored TEXT NOT NULL,
            stopped_at REAL
        );
        CREATE TABLE shadow_notes (
            repository TEXT NOT NULL,
            commit_id TEXT NOT NULL,
            verdicts TEXT NOT NULL,
            note TEXT NOT NULL,
            author TEXT NOT NULL,
            PRIMARY KEY (repository, commit_id, verdicts)
        )
        """
    )
