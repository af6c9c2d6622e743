"""People who have signed in, and one-time links. As of tokens, only the SHA-256 of a secret is kept."""

import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

from keyrun.auth.audit_log import note
from keyrun.auth.provider_settings import Provider
from keyrun.auth.roles import Caller, Forbidden, Person, PersonRole
from keyrun.auth.tokens import may_manage
from keyrun.db.server import Database
from keyrun.db.table import Table
from keyrun.model.errors import UsageError
from keyrun.model.ids import canonical_json, digest_of

LINK_S = 24 * 3600
BY_LINK_S = 30 * 24 * 3600
"""Whoever came by a link needs another to come back."""
BY_PROVIDER_S = 12 * 3600
"""For so long, a person keeps a group that the provider has taken them out of."""

_MAX_NAME = 100


class Identity(NamedTuple):
    subject: str
    name: str
    claims: list[str]


class SignIn(NamedTuple):
    """One browser's, or a link that has not been used."""

    id: str
    hash: str
    is_link: bool
    person: str
    name: str
    provider: str | None
    role: PersonRole | None
    """None with a provider: its settings decide at each request."""
    claims: list[str]
    created_at: float
    expires_at: float

    def role_under(self, providers: Mapping[str, Provider]) -> PersonRole | None:
        provider = providers.get(self.provider or "")
        return provider.role_for(self.claims) if provider else self.role


SIGN_INS = Table("sign_ins", SignIn)


def recognize(db: Database, providers: Mapping[str, Provider], secret: str) -> Person | None:
    found = _find(db, secret, is_link=False)
    if found and (role := found.role_under(providers)):
        return Person(found.person, found.hash, found.name, role)
    return None


def make_link(db: Database, caller: Caller, name: str, role: PersonRole) -> str:
    """With no name, whoever uses it gives one. No token may, or a token could make itself a person."""
    caller.require_person("invite people")
    caller.require("administer", "invite people")
    if not may_manage(caller, Person("", "", name, role)):
        raise Forbidden("only an owner may invite an admin or an owner", "Ask an owner.")
    with db.transaction():
        note(db, caller, "person.invite", f"{name or 'the first owner'}: {role}")
        return _add(db, True, f"p-{secrets.token_hex(5)}", name, None, role, [], LINK_S)[0]


def find_link(db: Database, secret: str) -> SignIn:
    if link := _find(db, secret, is_link=True):
        return link
    hint = "Ask an admin for another. On the server's machine, `keyrun invite NAME --role ROLE` prints one."
    raise UsageError("unknown_link", "this link has been used, or has expired", hint)


def enter_by_link(db: Database, secret: str, name: str) -> tuple[str, SignIn]:
    with db.transaction():
        link = find_link(db, secret)
        if not (name := link.name or name.strip()):
            raise UsageError("usage", "a name is needed", "The audit log will show it beside what you do.")
        db.execute("DELETE FROM sign_ins WHERE id = ?", (link.id,))
        return _enter(db, link.person, name, None, link.role, [], BY_LINK_S)


def enter_by_provider(db: Database, name: str, provider: Provider, identity: Identity) -> tuple[str, SignIn]:
    claims = [f"id:{identity.subject}", *identity.claims]
    if provider.role_for(claims) is None:
        hint = f"Ask the server's operator to give one of these a role: {', '.join(claims[:20])}."
        raise Forbidden(f"{identity.name} has no role on this server", hint)
    person = f"p-{digest_of(canonical_json([provider.url, identity.subject]))[:16]}"
    with db.transaction():
        return _enter(db, person, identity.name, name, None, claims, BY_PROVIDER_S)


def leave(db: Database, person: Caller) -> None:
    with db.transaction():
        db.execute("DELETE FROM sign_ins WHERE hash = ?", (person.hash,))
        note(db, person, "person.sign_out", person.label)


def end(db: Database, caller: Caller, providers: Mapping[str, Provider], sign_in_id: str) -> None:
    caller.require_every_repository("sign people out")
    if not (found := SIGN_INS.find(db, sign_in_id)):
        raise UsageError("unknown_sign_in", f'there is no sign-in "{sign_in_id}"', "It may have ended already.")
    person = Person(found.person, found.hash, found.name, found.role_under(providers) or "viewer")
    if not may_manage(caller, person) and person.id != caller.id:
        raise Forbidden("only an owner may sign an admin or an owner out", "Ask an owner.")
    with db.transaction():
        db.execute("DELETE FROM sign_ins WHERE id = ?", (found.id,))
        note(db, caller, "person.sign_out", person.label)


def _enter(
    db: Database, person: str, name: str, provider: str | None, role: PersonRole | None, claims: list[str], for_s: float
) -> tuple[str, SignIn]:
    secret, made = _add(db, False, person, name, provider, role, claims, for_s)
    db.execute("DELETE FROM sign_ins WHERE is_link = 1 AND name = ''")  # the links of earlier starts
    note(db, f"{made.name} ({person})", "person.sign_in", f"through {provider or 'a link'}")
    return secret, made


def _add(
    db: Database,
    is_link: bool,
    person: str,
    name: str,
    provider: str | None,
    role: PersonRole | None,
    claims: list[str],
    for_s: float,
) -> tuple[str, SignIn]:
    secret, now = secrets.token_urlsafe(32), time.time()
    own = is_link, person, name[:_MAX_NAME], provider, role, claims
    made = SignIn(f"i-{secrets.token_hex(5)}", digest_of(secret.encode()), *own, now, now + for_s)
    db.execute("DELETE FROM sign_ins WHERE expires_at < ?", (now,))
    SIGN_INS.insert(db, made)
    return secret, made


def _find(db: Database, secret: str, *, is_link: bool) -> SignIn | None:
    usable = "hash = ? AND is_link = ? AND expires_at > ?"
    return SIGN_INS.first(db, usable, digest_of(secret.encode(errors="replace")), is_link, time.time())
