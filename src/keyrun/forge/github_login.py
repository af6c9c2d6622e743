"""Which GitHub a person's own machine talks to, and as whom: the same settings as `gh` reads."""

import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from keyrun.forge.api import Api
from keyrun.forge.clients import SLUG, split_url
from keyrun.forge.credentials import Token
from keyrun.forge.github_app import api_url_of, is_hosted, quotas_of
from keyrun.model.errors import UsageError

_GH_TIMEOUT_S = 30


class Login:
    """A git remote never chooses the host, or any clone could have the token sent to it."""

    def __init__(self) -> None:
        given = _setting("GITHUB_API_URL")
        self.api_url = given.rstrip("/") if given else api_url_of(f"https://{_setting('GH_HOST') or 'github.com'}")
        try:
            parts = urlsplit(self.api_url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            is_valid = False
        if not is_valid:
            hint = "Write GITHUB_API_URL as https://HOST/api/v3, or GH_HOST as HOST."
            raise UsageError("bad_url", "GITHUB_API_URL or GH_HOST is not a valid address", hint)
        self._is_hosted = is_hosted(parts.hostname or "")
        self.host = parts.netloc.lower().removeprefix("api.") if self._is_hosted else parts.netloc.lower()

    def open(self, token: str | None = None) -> Api:
        return Api(self.api_url, Token(self.api_url, token or self.token(), quotas_of(self.api_url)))

    def slug(self, given: str | None, remotes: Iterable[str]) -> str | None:
        """OWNER/NAME, from that or an address, or else from the first remote that is on this GitHub."""
        if not (given := (given or _setting("GH_REPO")).strip().strip("/")):
            return next(filter(None, map(self._slug_of, remotes)), None)
        if SLUG.fullmatch(given):
            return given.removesuffix(".git")
        if slug := self._slug_of(given) or self._slug_of(f"https://{given}"):
            return slug
        hint = "Write OWNER/NAME. For another host, set GH_HOST or GITHUB_API_URL."
        raise UsageError(
            "unknown_repository", f'"{given[:200].rpartition("@")[2]}" is no repository on {self.host}', hint
        )

    def required_slug(self, given: str | None, remotes: Iterable[str]) -> str:
        if slug := self.slug(given, remotes):
            return slug
        message = f"no repository is named, and this folder has no remote on {self.host}"
        raise UsageError("unknown_repository", message, "Give --repo OWNER/NAME.")

    def _slug_of(self, address: str) -> str | None:
        if not (parts := split_url(address)):
            return None
        site = urlsplit(parts[0])
        return parts[1] if site.hostname == urlsplit(f"//{self.host}").hostname and not site.path else None

    def token(self) -> str:
        names = ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN") * (not self._is_hosted) + (
            "GH_TOKEN",
            "GITHUB_TOKEN",
        )
        if token := next(filter(None, map(_setting, names)), None):
            return token
        with suppress(OSError, subprocess.SubprocessError):
            command = ["gh", "auth", "token", "--hostname", self.host]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GH_TIMEOUT_S)
            if done.returncode == 0 and done.stdout.strip():
                return done.stdout.decode(errors="replace").strip()
        raise UsageError("no_token", f"there is no login for {self.host}", "Run `gh auth login`, or set GH_TOKEN.")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()
