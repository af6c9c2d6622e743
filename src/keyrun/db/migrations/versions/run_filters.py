"""Finding runs by author or branch without reading the whole history."""

from keyrun.db.upgrade import run_script

revision = "10"
down_revision = "9"


def upgrade() -> None:
    run_script(
        """
        CREATE INDEX changes_by_author ON changes (repository, lower(author));
        CREATE INDEX changes_by_branch ON changes (repository, branch)
        """
    )
