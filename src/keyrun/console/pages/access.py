"""Tokens, people, the server's settings and the audit log."""

from starlette.responses import Response

from keyrun.api.routes.admin import NewToken
from keyrun.api.routing import Body, Number, OwnUrl, Text, TheHub
from keyrun.auth import people
from keyrun.auth.roles import PERSON_ROLES, RIGHTS, PersonRole
from keyrun.ci import access, invitations
from keyrun.ci.revoking import revoke_token
from keyrun.ci.values import CreatedToken, SetupLink
from keyrun.console.visit import Name, Pages, TheVisit

pages = Pages()

_ENTRIES = 100


class Invitation(Body):
    name: Text
    role: PersonRole


@pages("GET /tokens", "administer")
def token_list(visit: TheVisit, hub: TheHub) -> Response:
    return _tokens(visit, hub, None)


@pages("POST /create-token", "administer", "make a token")
def create(visit: TheVisit, hub: TheHub) -> Response:
    with visit.keeping_the_form():
        new = visit.entered(NewToken, repositories=visit.form.get("repositories", "").replace(",", " ").split() or None)
        return _tokens(visit, hub, access.create_token(hub, visit.caller, **new.model_dump()))
    return token_list(visit, hub)


@pages("POST /revoke-token", "administer", "revoke a token")
def revoke(visit: TheVisit, hub: TheHub, token: Name, keep_results: bool = False) -> Response:
    revoke_token(hub, visit.caller, token, keep_results=keep_results)
    return visit.go_to("tokens", saved=1)


@pages("GET /people", "administer")
def people_list(visit: TheVisit, hub: TheHub) -> Response:
    return _people(visit, hub, None)


@pages("POST /invite", "administer", "invite people")
def invite(visit: TheVisit, hub: TheHub, own_url: OwnUrl) -> Response:
    with visit.keeping_the_form():
        new = visit.entered(Invitation)
        return _people(visit, hub, invitations.invite(hub, visit.caller, new.name, new.role, own_url))
    return people_list(visit, hub)


@pages("POST /end-sign-in", "administer", "sign people out")
def end_sign_in(visit: TheVisit, hub: TheHub, sign_in: Name) -> Response:
    people.end(hub.db, visit.caller, hub.config.sign_in, sign_in)
    return visit.go_to("people", saved=1)


@pages("GET /settings", "administer")
def settings(visit: TheVisit, hub: TheHub, own_url: OwnUrl) -> Response:
    return visit.page("settings", settings=invitations.server_settings(hub, visit.caller), own_url=hub.url or own_url)


@pages("GET /audit-log", "administer")
def audit_log(visit: TheVisit, hub: TheHub, before: Number | None = None) -> Response:
    entries = access.audit_log(hub, visit.caller, before or 2**62, _ENTRIES + 1).entries
    return visit.page("audit_log", entries=entries[:_ENTRIES], has_more=len(entries) > _ENTRIES)


def _tokens(visit: TheVisit, hub: TheHub, made: CreatedToken | None) -> Response:
    return visit.page(
        "tokens",
        tokens=access.list_tokens(hub, visit.caller).tokens,
        made=made,
        roles=[role for role in RIGHTS if role != "pool"],
    )


def _people(visit: TheVisit, hub: TheHub, link: SetupLink | None) -> Response:
    return visit.page(
        "people", sign_ins=invitations.list_sign_ins(hub, visit.caller).sign_ins, link=link, roles=PERSON_ROLES
    )
