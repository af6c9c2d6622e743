"""Bringing a server's records to this release's schema, with Alembic."""

import os
import re

from alembic import command, op
from alembic.config import Config
from alembic.util import CommandError

from keyrun.db.server import Database
from keyrun.model.errors import MachineError

_FOR_POSTGRESQL = {
    " REAL": " DOUBLE PRECISION",
    " BLOB": " BYTEA",
    " WITHOUT ROWID": "",
    " COLLATE BINARY": ' COLLATE "C"',
    " INTEGER PRIMARY KEY": " BIGSERIAL PRIMARY KEY",
}


def upgrade(db: Database, revision: str = "head") -> None:
    """All or nothing, and one server at a time."""
    config = Config()
    config.set_main_option("script_location", os.path.join(os.path.dirname(__file__), "migrations").replace("%", "%%"))
    with db.transaction():
        config.attributes["connection"] = db.connection
        try:
            command.upgrade(config, revision)
        except CommandError as error:
            message = f"the server's records come from a later keyrun: {error}"
            raise MachineError("store_too_new", message, "Upgrade keyrun.") from None


def run_script(script: str) -> None:
    """For a migration, written as SQLite spells it."""
    connection, script = op.get_bind(), re.sub(r"--.*", "", script)
    if connection.dialect.name == "postgresql":
        for spelling, other in _FOR_POSTGRESQL.items():
            script = script.replace(spelling, other)
    for statement in filter(str.strip, script.split(";")):
        connection.exec_driver_sql(statement)
