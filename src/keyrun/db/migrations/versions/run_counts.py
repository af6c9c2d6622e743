"""Counting runs for the metrics and the hit rate without reading them."""

from keyrun.db.upgrade import run_script

revision = "11"
down_revision = "10"


def upgrade() -> None:
    run_script("CREATE INDEX runs_counted ON runs (repository, status, number, started_at)")
