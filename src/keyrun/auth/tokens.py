"""Tokens. Only their SHA-256 is kept; with 256 random bits each, a slow hash would add nothing."""

import secrets
import time

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden, Role, WorkerTier
from keyrun.db.server import Database
from keyrun.db.table import Table
from keyrun.model.errors import UsageError
from keyrun.model.ids import digest_of

TOKENS = Table("tokens", Caller)


def authenticate(db: Database, token: str) -> Caller | None:
    usable = "hash = ? AND revoked_at IS NULL AND (expires_at IS NULL OR expires_at > ?)"
    return TOKENS.first(db, usable, digest_of(token.encode(errors="replace")), time.time())


def create(
    db: Database,
    caller: Caller,
    role: Role,
    *,
    name: str | None = None,
    tier: WorkerTier | None = None,
    repositories: list[str] | None = None,
    session: str | None = None,
    campaign: str | None = None,
    expires_in_s: float | None = None,
    pool: str | None = None,
) -> tuple[str, Caller]:
    if (role == "worker") != (tier is not None):
        hint = "Give --tier untrusted, shared or protected with --role worker, and with no other."
        raise UsageError("usage", "a worker's token, and only that, has a tier", hint)
    if (role == "pool") != (pool is not None) or (pool and repositories):
        hint = "Give --pool NAME with --role pool, and with no other. The pool decides the repositories."
        raise UsageError("usage", "a pool host's token, and only that, names a pool", hint)
    if pool:
        caller.require_every_repository("make a pool's token")
        if not db.value("SELECT 1 FROM pools WHERE name = ?", pool):
            raise UsageError("unknown_pool", f'there is no pool "{pool}"', "`keyrun pool list` shows them.")
    token, hashed = _new()
    now, token_id = time.time(), f"t-{secrets.token_hex(5)}"
    # Or a token that expires could make itself one that does not.
    ends = [end for end in (caller.expires_at, expires_in_s and now + expires_in_s) if end]
    scope = sorted(set(repositories)) if repositories else caller.repositories
    made = Caller(token_id, hashed, name or role, role, tier, scope, session, campaign, now, min(ends, default=None))
    made = made._replace(pool=pool)
    if not may_manage(caller, made):
        raise Forbidden("an admin may make no admin or owner, and no token may reach further than its maker")
    with db.transaction():
        TOKENS.insert(db, made)
        note(db, caller, "token.create", f"{made.label}: {role}" + (f", {tier or pool}" if tier or pool else ""))
    return token, made


def visible(db: Database, caller: Caller) -> list[Caller]:
    return [token for token in TOKENS.select(db, "1 = 1 ORDER BY created_at") if _is_within(token, caller)]


def revoke(db: Database, caller: Caller, token_id: str) -> Caller:
    token = TOKENS.find(db, token_id)
    if token is None or not _is_within(token, caller):
        raise UsageError("unknown_token", f'there is no token "{token_id}"', "`keyrun token list` shows their IDs.")
    if not may_manage(caller, token) and token.id != caller.id:
        raise Forbidden("only an owner may revoke an admin's or an owner's token")
    token = token._replace(revoked_at=token.revoked_at or time.time())
    with db.transaction():
        TOKENS.update(db, token.id, revoked_at=token.revoked_at)
        note(db, caller, "token.revoke", token.label)
    return token


def renew_own(db: Database, name: str) -> str:
    """For a server's own worker. The record stays, so that its results can still be revoked as one."""
    token, hashed = _new()
    with db.transaction():
        if known := TOKENS.first(db, "name = ? AND tier = 'mixed' AND revoked_at IS NULL", name):
            TOKENS.update(db, known.id, hash=hashed)
        else:
            TOKENS.insert(
                db, Caller(f"t-{secrets.token_hex(5)}", hashed, name, "worker", "mixed", created_at=time.time())
            )
    return token


def may_manage(caller: Caller, token: Caller) -> bool:
    return _is_within(token, caller) and (caller.role == "owner" or token.role not in ("admin", "owner"))


def _is_within(token: Caller, caller: Caller) -> bool:
    return caller.repositories is None or (token.repositories is not None and all(map(caller.sees, token.repositories)))


def _new() -> tuple[str, str]:
    token = f"keyrun_{secrets.token_urlsafe(32)}"
    return token, digest_of(token.encode())
