"""Alembic runs this inside the transaction of `keyrun.db.upgrade`."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
