"""The engine's format version 6."""

from keyrun.db.schema import MIGRATIONS
from keyrun.db.upgrade import run_script

revision = "3"
down_revision = "2"


def upgrade() -> None:
    run_script(MIGRATIONS[5])
