"""A gateway's job. Its token lives only while the gateway renews it, so a job that is killed leaves none behind."""

import time

from keyrun.auth.tokens import TOKENS
from keyrun.cache.server import writers
from keyrun.cache.server.site import Site
from keyrun.cache.server.writers import WRITERS, Writer
from keyrun.db.server import Database

LONGEST_S = 24 * 3600
"""Whoever has stolen a job's token cannot renew it for longer."""


def renew(site: Site, writer: Writer) -> None:
    if writer.kind != "session":
        return
    now = time.time()
    with site.db.transaction():
        has_parent = writer.parent is None or bool(
            writers.alive(site.db, "id", writer.parent)
            or TOKENS.first(
                site.db, "id = ? AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > ?)", writer.parent, now
            )
        )
        if is_allowed := has_parent and now < writer.created_at + LONGEST_S and writers.alive(site.db, "id", writer.id):
            WRITERS.update(site.db, writer.id, expires_at=now + site.lease_s)
    if not is_allowed:
        site.end(writer.id, "revoked")
        raise writers.unauthorized()


def end_those_of(db: Database, token_id: str) -> None:
    """When a token of the API is revoked. What they leave behind is cleared as if they had lapsed."""
    db.execute("UPDATE cache_writers SET expires_at = ? WHERE parent = ? AND ended_at IS NULL", (time.time(), token_id))
