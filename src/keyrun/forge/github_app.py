"""A GitHub App: making one from a manifest, and acting as it."""

import re
import threading
import time
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import jwt

from keyrun.forge import fields
from keyrun.forge.api import Api
from keyrun.forge.credentials import Credential, Token
from keyrun.forge.http import Refused
from keyrun.forge.limits import GITHUB_QUOTAS, Quota, limiter_for
from keyrun.forge.protocol import ForgeError

_PERMISSIONS = dict.fromkeys(("actions", "checks", "contents", "pull_requests"), "write")
_PERMISSIONS |= dict.fromkeys(("administration", "merge_queues", "metadata"), "read")
_EVENTS = ["push", "pull_request", "merge_group", "check_run", "check_suite", "workflow_job"]
_MAX_NAME = 34
_RENEW_EARLY_S = 600  # a long fetch must not outlive the token that it began with
_TOKEN = re.compile(r"[!-~]+")


class App(NamedTuple):
    api_url: str
    app_id: int
    private_key: str

    def __repr__(self) -> str:
        return f"App({self.api_url!r}, {self.app_id})"


class Created(NamedTuple):
    app_id: int
    slug: str
    html_url: str
    private_key: str
    webhook_secret: str

    def __repr__(self) -> str:
        return f"Created({self.app_id}, {self.slug!r})"


def manifest(name: str, server_url: str, *, for_pools: bool = False) -> dict[str, Any]:
    server_url = server_url.rstrip("/")
    return {
        "name": name[:_MAX_NAME],
        "url": server_url,
        "hook_attributes": {"url": f"{server_url}/api/v1/hooks/github", "active": True},
        "redirect_url": f"{server_url}/api/v1/github/app/callback",
        "public": False,
        "default_permissions": _PERMISSIONS | ({"administration": "write"} if for_pools else {}),
        "default_events": list(_EVENTS),
    }


def creation_url(web_url: str, organization: str | None, state: str) -> str:
    """A browser posts a form to it, with the manifest as JSON in the field `manifest`."""
    owner = f"/organizations/{quote(organization, safe='')}" if organization else ""
    return f"{web_url.rstrip('/')}{owner}/settings/apps/new?{urlencode({'state': state})}"


def is_hosted(host: str) -> bool:
    """Whether GitHub itself runs it."""
    return host == "github.com" or host.endswith((".github.com", ".ghe.com"))


def api_url_of(web_url: str) -> str:
    host = urlsplit(web_url).hostname or ""
    if not is_hosted(host):
        return f"{web_url.rstrip('/')}/api/v3"
    return f"https://api.{host if host.endswith('.ghe.com') else 'github.com'}"


def quotas_of(api_url: str) -> tuple[Quota, ...]:
    """An Enterprise Server has limits only if its administrator sets some, and then its answers say so."""
    return GITHUB_QUOTAS if is_hosted(urlsplit(api_url).hostname or "") else ()


def convert(api_url: str, code: str) -> Created:
    def read(body: object) -> Created:
        key, secret = fields.required(body, "pem", str), fields.name(body, "webhook_secret")
        return Created(fields.number(body, "id"), fields.name(body, "slug"), fields.name(body, "html_url"), key, secret)

    refusal = (
        "GitHub does not accept this code for a new App",
        "A code works once, for an hour. Start the set-up again.",
    )
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,200}", code):
        raise ForgeError("forge_refused", *refusal)
    with closing(Api(api_url, Token(api_url, None))) as api:
        try:
            return api.create(f"/app-manifests/{code}/conversions", None, read, needs="none")
        except Refused as error:  # whose text might quote the code
            raise ForgeError("forge_refused", f"{refusal[0]} ({error.status})", refusal[1]) from None


class _Signer:
    """The App's own credential, which is good only for getting an installation's."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._limiter = limiter_for(app.api_url, f"app {app.app_id}")

    def current(self) -> Credential:
        # GitHub allows ten minutes. Both ends leave a minute for clocks that differ.
        now = int(time.time())
        claims = {"iat": now - 60, "exp": now + 540, "iss": str(self._app.app_id)}
        try:
            return Credential(jwt.encode(claims, self._app.private_key, "RS256"), self._limiter)
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            hint = "Give keyrun the .pem file from the App's settings."
            raise ForgeError("forge_refused", "the App's key is not an RSA private key", hint) from None

    def discard(self, refused: Credential) -> bool:
        return False


class Installation:
    """Tokens for one repository only, so that one handed to git opens no other."""

    def __init__(self, app: App, slug: str) -> None:
        self._app = app
        self._slug = slug
        self._api = Api(app.api_url, _Signer(app))
        self._credential: Credential | None = None
        self._renew_at = 0.0
        self._lock = threading.Lock()

    def current(self) -> Credential:
        with self._lock:
            if self._credential is None or time.time() >= self._renew_at:
                self._credential, expiry = self._issue()
                self._renew_at = expiry - _RENEW_EARLY_S
            return self._credential

    def discard(self, refused: Credential) -> bool:
        with self._lock:
            if self._credential is refused:
                self._credential = None
        return True

    def close(self) -> None:
        self._api.close()

    def _issue(self) -> tuple[Credential, float]:
        scope = {"repositories": [self._slug.partition("/")[2]]}
        try:
            # Looked up each time, since installing the App again gives it a new number.
            path = f"/repos/{self._slug}/installation"
            number = self._api.get(path, lambda body: fields.number(body, "id"), needs="none")
            path = f"/app/installations/{number}/access_tokens"
            token, expiry = self._api.create(path, scope, _read_token, needs="none")
        except Refused as error:  # not passed on, or its 404 would be taken for that of the call that needed a token
            hint = f"Install the App on {self._slug}, and check that it is not suspended."
            if error.status == 401:
                hint = "Check the App's ID and private key, and this machine's clock."
            raise ForgeError("forge_refused", f"the App cannot act on {self._slug}: {error.message}", hint) from None
        limiter = limiter_for(self._app.api_url, f"installation {number}", quotas_of(self._app.api_url))
        return Credential(token, limiter), expiry


def _read_token(body: object) -> tuple[str, float]:
    if (expiry := fields.moment(body, "expires_at")) is None:
        raise fields.Malformed("expires_at is missing")
    return fields.name(body, "token", _TOKEN), expiry
