"""Making a GitHub App with one click, by GitHub's manifest flow."""

import secrets
import time
from typing import Any, NamedTuple

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci.forges import keep_app
from keyrun.ci.hub import Hub
from keyrun.ci.values import SetupLink
from keyrun.forge import github_app
from keyrun.model.errors import UsageError
from keyrun.model.ids import digest_of

_VALID_S = 3600


class _Setup(NamedTuple):
    actor: str
    web_url: str
    organization: str | None
    name: str
    own_url: str
    expires_at: float
    for_pools: bool = False


def begin(
    hub: Hub, caller: Caller, web_url: str, organization: str | None, name: str | None, own_url: str, for_pools: bool
) -> SetupLink:
    """A browser carries no token, so the link is the credential: it works once, for an hour."""
    caller.require_every_repository("set up a GitHub App")
    state, own_url = secrets.token_urlsafe(32), hub.url or own_url
    name = name or f"keyrun-{secrets.token_hex(3)}"
    setup = _Setup(caller.label, web_url, organization, name, own_url, time.time() + _VALID_S, for_pools)
    hub.set_setting(_setting(state), setup)
    return SetupLink(f"{own_url}/api/v1/github/app/new?state={state}")


def form(hub: Hub, state: str) -> tuple[str, dict[str, Any]]:
    """Where the browser posts, and the manifest."""
    setup = _setup(hub, state)
    return github_app.creation_url(setup.web_url, setup.organization, state), github_app.manifest(
        setup.name, setup.own_url, for_pools=setup.for_pools
    )


def finish(hub: Hub, state: str, code: str) -> str:
    """Returns where to install the App."""
    setup = _setup(hub, state)
    api_url = github_app.api_url_of(setup.web_url)
    created = github_app.convert(api_url, code)
    with hub.db.transaction():
        _setup(hub, state)
        hub.db.execute("DELETE FROM settings WHERE name = ?", (_setting(state),))
        keep_app(hub, github_app.App(api_url, created.app_id, created.private_key), created.webhook_secret)
        note(hub.db, setup.actor, "github.app", f"{created.slug} on {setup.web_url}")
    return f"{created.html_url}/installations/new"


def _setup(hub: Hub, state: str) -> _Setup:
    if (stored := hub.setting(_setting(state))) and (setup := _Setup(*stored)).expires_at > time.time():
        return setup
    raise UsageError("unknown_link", "this link has been used, or has expired", "Run `keyrun github app` again.")


def _setting(state: str) -> str:
    return f"github-setup {digest_of(state.encode(errors='replace'))}"
