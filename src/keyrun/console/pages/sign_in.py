"""Signing in, by a link or through a provider, and out."""

import hmac
import json
import time
from contextlib import suppress
from urllib.parse import quote, unquote

from starlette.responses import RedirectResponse, Response

from keyrun.api.routing import OwnUrl, TheHub
from keyrun.auth import people, providers
from keyrun.auth.provider_settings import Provider
from keyrun.ci.hub import Hub
from keyrun.console.visit import Name, Pages, TheVisit, Visit
from keyrun.forge.github_app import api_url_of
from keyrun.model.errors import KeyrunError, UsageError

pages = Pages()

_ATTEMPT_S = 600
_MAX_RETURN = 1500
"""It is kept in a cookie."""
_LABELS = {"github": "GitHub", "gitea": "Gitea", "forgejo": "Forgejo"}


def choices(visit: Visit, hub: Hub) -> Response:
    labels = {name: each.label or _LABELS.get(each.kind, name) for name, each in hub.config.sign_in.items()}
    is_wanted = visit.request.method == "GET" and not visit.path.startswith("sign-in")
    return visit.page("sign_in", providers=labels, then=visit.here().removeprefix(visit.root) if is_wanted else "")


@pages("GET /sign-in", None)
def sign_in(visit: TheVisit, hub: TheHub, link: Name = "") -> Response:
    """Opening a link does not use it up, for chat programs open every link that they see."""
    if link:
        return visit.page("welcome", invited=people.find_link(hub.db, link), link=link)
    return visit.go_to("") if visit.is_person else choices(visit, hub)


@pages("POST /sign-in", None)
def use_link(visit: TheVisit, hub: TheHub) -> Response:
    link = visit.form.get("link", "")
    with visit.keeping_the_form():
        return _signed_in(visit, *people.enter_by_link(hub.db, link, visit.form.get("name", "")), "")
    return sign_in(visit, hub, link)


@pages("GET /sign-in/{name}", None)
def to_provider(visit: TheVisit, hub: TheHub, name: Name, own_url: OwnUrl, then: Name = "") -> Response:
    url, attempt = providers.begin(_provider(hub, name), f"{hub.url or own_url}/sign-in/{name}/callback")
    kept = json.dumps([time.time() + _ATTEMPT_S, then if len(then) < _MAX_RETURN else "", *attempt])
    cookie = visit.console.cookie(visit.request, "attempt")
    return cookie.set(RedirectResponse(url, 303), quote(hub.vault.seal(kept, "sign-in", name), ""), _ATTEMPT_S)


@pages("GET /sign-in/{name}/callback", None)
def from_provider(
    visit: TheVisit, hub: TheHub, name: Name, state: Name = "", code: Name = "", iss: Name = "", error: Name = ""
) -> Response:
    provider, (attempt, then) = _provider(hub, name), _attempt(visit, hub, name, state)
    if error or not code:
        raise UsageError("sign_in_failed", f"{provider.url} did not sign you in: {error[:100]}", "Try again.")
    identity = providers.finish(provider, attempt, code, iss, api_url_of(provider.url))
    response = _signed_in(visit, *people.enter_by_provider(hub.db, name, provider, identity), then)
    return visit.console.cookie(visit.request, "attempt").clear(response)


@pages("POST /sign-out", "read")
def sign_out(visit: TheVisit, hub: TheHub) -> Response:
    people.leave(hub.db, visit.caller)
    return visit.console.cookie(visit.request).clear(visit.go_to("sign-in"))


def _provider(hub: Hub, name: str) -> Provider:
    if provider := hub.config.sign_in.get(name):
        return provider
    raise UsageError("unknown_provider", f'there is no way to sign in called "{name}"', "Start again.")


def _attempt(visit: Visit, hub: Hub, name: str, state: str) -> tuple[providers.Attempt, str]:
    """Only the browser that began a sign-in can finish it."""
    with suppress(KeyrunError, ValueError):
        sealed = unquote(visit.console.cookie(visit.request, "attempt").value)
        expires_at, then, *fields = json.loads(hub.vault.open(sealed, "sign-in", name))
        attempt = providers.Attempt(*fields)
        if time.time() < expires_at and hmac.compare_digest(state.encode(), attempt.state.encode()):
            return attempt, then
    hint = "Start again, at the address that is the server's `public_url`."
    raise UsageError("sign_in_failed", "this sign-in was not begun in this browser, or has taken too long", hint)


def _signed_in(visit: Visit, secret: str, made: people.SignIn, then: str) -> Response:
    """`then` is put below the console's root, so it cannot name another site."""
    response = RedirectResponse(visit.root + then.lstrip("./\\"), 303)
    return visit.console.cookie(visit.request).set(response, secret, made.expires_at - made.created_at)
