"""Cache tokens. Each is its own writer, and only its SHA-256 is kept."""

import secrets
import time
from typing import NamedTuple

from keyrun.cache.rule import Grant, TokenClass, grant_of
from keyrun.cache.tokens import new_token
from keyrun.cache.values import State, WriterKind
from keyrun.db.server import Database
from keyrun.db.table import Table
from keyrun.model.errors import UsageError
from keyrun.model.ids import digest_of

IS_ALIVE = "ended_at IS NULL AND (expires_at IS NULL OR expires_at > ?)"


class Writer(NamedTuple):
    id: str
    hash: str
    repository: str
    token_class: TokenClass
    scope: str
    name: str
    kind: WriterKind
    made_by: str
    parent: str | None
    """The token, of either sort, that a session lives no longer than."""
    proof: str | None
    """Names the OIDC token that it was exchanged for, which then serves no more."""
    created_at: float
    expires_at: float | None
    ended_at: float | None = None
    outcome: State | None = None

    @property
    def grant(self) -> Grant:
        return grant_of(self.token_class, self.repository, self.scope, self.id, has_job=self.kind != "hand")

    @property
    def state(self) -> State:
        return self.outcome or ("expired" if self.expires_at and self.expires_at <= time.time() else "active")


WRITERS = Table("cache_writers", Writer)


def create(
    db: Database,
    repository: str,
    token_class: TokenClass,
    kind: WriterKind,
    *,
    name: str,
    made_by: str,
    expires_at: float | None,
    scope: str | None = None,
    parent: str | None = None,
    proof: str | None = None,
) -> tuple[str, Writer]:
    writer_id, now = f"w-{secrets.token_hex(6)}", time.time()
    token = new_token(token_class)
    scope = (scope or writer_id) if token_class == "pull-request" else ""
    own = repository, token_class, scope, name, kind, made_by, parent, proof, now, expires_at
    WRITERS.insert(db, writer := Writer(writer_id, hash_of(token), *own))
    return token, writer


def hash_of(token: str) -> str:
    return digest_of(token.encode(errors="replace"))


def alive(db: Database, column: str, value: str) -> Writer | None:
    return WRITERS.first(db, f"{column} = ? AND {IS_ALIVE}", value, time.time())


def unauthorized(problem: str = "this needs a cache token that has not ended") -> UsageError:
    return UsageError("unauthorized", problem, "Use `keyrun cache exec`, or make one with `keyrun cache token`.")
