"""Tokens, and what each may see of other tokens, of the workers and of the audit log."""

from dataclasses import replace
from typing import Any

from keyrun.auth import tokens
from keyrun.auth.audit_log import entries
from keyrun.auth.roles import Caller, Role
from keyrun.ci.hub import Hub
from keyrun.ci.values import AuditEntry, AuditLog, CreatedToken, Fleet, TokenInfo, Tokens
from keyrun.ci.workers import fleet
from keyrun.model.times import timestamp


def token_info(token: Caller) -> TokenInfo:
    ends = (timestamp(each) if each else None for each in (token.expires_at, token.revoked_at))
    own = token.id, token.name, token.role, token.tier, token.repositories, token.session, token.campaign
    return TokenInfo(*own, timestamp(token.created_at), *ends, pool=token.pool)


def create_token(hub: Hub, caller: Caller, role: Role, **options: Any) -> CreatedToken:
    token, made = tokens.create(hub.db, caller, role, **options)
    return CreatedToken(**vars(token_info(made)), token=token)


def list_tokens(hub: Hub, caller: Caller) -> Tokens:
    return Tokens(list(map(token_info, tokens.visible(hub.db, caller))))


def list_workers(hub: Hub, caller: Caller) -> Fleet:
    whole = fleet(hub)
    scopes = {token.id: token.repositories for token in tokens.TOKENS.select(hub.db, "role = 'worker'")}
    seen = {token for token, scope in scopes.items() if scope is None or any(map(caller.sees, scope))}
    return replace(whole, workers=[worker for worker in whole.workers if worker.token in seen])


def audit_log(hub: Hub, caller: Caller, before: int, limit: int) -> AuditLog:
    return AuditLog([AuditEntry(e.number, timestamp(e.at), *e[2:]) for e in entries(hub.db, caller, before, limit)])
