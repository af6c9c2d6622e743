"""The engine's format version 5, and repositories that are only watched for insights."""

from keyrun.db.schema import MIGRATIONS
from keyrun.db.upgrade import run_script

revision = "2"
down_revision = "1"


def upgrade() -> None:
    run_script(MIGRATIONS[4])
    run_script("ALTER TABLE repositories ADD COLUMN is_insights_only INTEGER NOT NULL DEFAULT 0")
