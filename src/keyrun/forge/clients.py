"""From a clone URL to a forge's client."""

import re
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from keyrun.forge.catalog import declared, kind_named
from keyrun.forge.credentials import Token
from keyrun.forge.github_app import App
from keyrun.forge.http import Connection
from keyrun.forge.names import ForgeKind
from keyrun.forge.protocol import Forge, ForgeError

_PART = r"(?!\.\.?(?:/|$))[A-Za-z0-9_.~-]+"
SLUG = re.compile(f"{_PART}/{_PART}")
_PATH = re.compile(f"((?:/{_PART})*)/({SLUG.pattern})")
_SCP = re.compile(r"(?:[^@/]+@)?(\[[0-9A-Fa-f:]+\]|[^@/:]+):(?!//)/?(.*)")
_HOST = re.compile(r"[\w.-]+|[0-9a-f:]+")
_PROBE_TIMEOUT_S = 5


class Located(NamedTuple):
    kind: ForgeKind
    api_url: str
    slug: str


def open_forge(kind: ForgeKind, api_url: str, slug: str, *, token: str | None = None, app: App | None = None) -> Forge:
    """Sends nothing yet. An App is preferred to a token, but only on the GitHub that it belongs to."""
    api_url = api_url.rstrip("/")
    if not SLUG.fullmatch(slug):
        raise ForgeError("forge_refused", "the repository's name is not OWNER/NAME", "Check its clone URL.")
    its = kind_named(kind)
    if its.open_as_app and app and app.api_url.rstrip("/").lower() == api_url.lower():
        return its.open_as_app(api_url, slug, app)
    if token is None:
        hint = f"Give it a token, or set up an App on that {its.title}." if its.open_as_app else "Give it a token."
        raise ForgeError("forge_refused", f"keyrun has no credential for {slug}", hint)
    return its.open(api_url, slug, token)


def locate(url: str, kind: ForgeKind | None, *, may_probe: bool) -> Located | None:
    """None for a plain git remote, and for a URL that no forge would give."""
    if (parts := split_url(url)) is None:
        return None
    web_url, slug = parts
    site = urlsplit(web_url)
    for name, its in declared().items():
        if kind in (None, name) and its.is_hosted(site.hostname or ""):
            return None if site.path else Located(name, its.api_url_of(web_url), slug)
    if kind is None and may_probe:
        kind = _probe(web_url)
    if kind is None:
        return None
    return Located(kind, kind_named(kind).api_url_of(web_url), slug)


def split_url(url: str) -> tuple[str, str] | None:
    """The forge's own address, without any credential, and OWNER/NAME."""
    if scp := _SCP.fullmatch(url):
        url = f"ssh://{scp[1]}/{scp[2]}"
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return None
    path = _PATH.fullmatch(parts.path.rstrip("/").removesuffix(".git"))
    if not path or not _HOST.fullmatch(host):
        return None
    host = f"[{host}]" if ":" in host else host
    if parts.scheme in ("http", "https"):
        is_usual = port in (None, 443 if parts.scheme == "https" else 80)
        return f"{parts.scheme}://{host}{'' if is_usual else f':{port}'}{path[1]}", path[2]
    # These say nothing of the web server's port or sub-path, so the usual ones are assumed.
    if parts.scheme in ("ssh", "git+ssh", "ssh+git", "git") and not path[1]:
        return f"https://{host}", path[2]
    return None


def _probe(web_url: str) -> ForgeKind | None:
    with suppress(ForgeError), closing(Connection(web_url, Token(web_url, None), _PROBE_TIMEOUT_S, "")) as site:
        return next((name for name, its in declared().items() if its.is_at(site)), None)
    return None
