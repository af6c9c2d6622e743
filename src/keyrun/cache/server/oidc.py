"""A forge's OIDC token: whether it is genuine, and which class of cache token its job has earned."""

import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jwt

from keyrun.cache.rule import TokenClass
from keyrun.cache.server.writers import unauthorized
from keyrun.egress.messages import FetchError
from keyrun.egress.upstream import Upstream
from keyrun.model.errors import MachineError

_KEYS_S, _RETRY_S, _CLOCKS_DIFFER_S = 3600, 30, 60
_NEEDED = ("exp", "jti", "repository", "repository_id", "ref", "event_name")


class Branches(NamedTuple):
    is_protected: Callable[[str], bool]
    is_release: Callable[[str], bool]
    is_members: Callable[[int], bool]
    """Of a pull request: whether the forge says that it is not from a fork."""
    prebuilds: Sequence[str]


def class_of(claims: Mapping[str, str], branches: Branches) -> TokenClass:
    """Trust follows the code being run. An event that lets an outsider bring code or words writes nothing, though
    its ref is the default branch's: pull_request_target, workflow_run, issues, comments and all that are not named."""
    event, ref = claims["event_name"], claims["ref"]
    branch = ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None
    if event == "release" or ref.startswith("refs/tags/"):
        return "release"
    if branch and branches.is_release(branch):
        return "release" if event in ("push", "create", "schedule", "workflow_dispatch") else "fork"
    if branch and branches.is_protected(branch):
        workflow = claims.get("workflow_ref", "").partition("@")[0].removeprefix(f"{claims['repository']}/")
        is_prebuild = any(fnmatchcase(workflow, pattern) for pattern in branches.prebuilds)
        return (
            "protected" if event == "push" or (is_prebuild and event in ("schedule", "workflow_dispatch")) else "fork"
        )
    if event == "pull_request":
        number = ref.removeprefix("refs/pull/").partition("/")[0]
        return "pull-request" if number.isascii() and number.isdigit() and branches.is_members(int(number)) else "fork"
    return "pull-request" if branch and event in ("push", "merge_group", "workflow_dispatch") else "fork"


def issuer_of(github_api_url: str) -> str:
    host = urlsplit(github_api_url).hostname or ""
    if github_api_url.endswith("/api/v3"):
        return github_api_url.removesuffix("/api/v3") + "/_services/token"
    return "https://token.actions." + (
        "githubusercontent.com" if host == "api.github.com" else host.removeprefix("api.")
    )


def unverified(token: str) -> tuple[str, str]:
    """Its issuer and repository, only to find out whose keys to try. Empty if it is no OIDC token."""
    try:
        claims = jwt.decode(token, options={"verify_signature": False})
    except (jwt.PyJWTError, RecursionError, UnicodeError):
        return "", ""
    issuer, repository = claims.get("iss"), claims.get("repository")
    return (issuer, repository) if isinstance(issuer, str) and isinstance(repository, str) else ("", "")


class Issuers:
    """Safe to share between threads."""

    def __init__(self, scratch: str) -> None:
        self._upstream = Upstream(scratch, 1 << 20)
        self._lock = threading.Lock()
        self._keys: dict[str, tuple[float, dict[str, Any]]] = {}

    def verified(self, token: str, issuer: str, audience: str) -> dict[str, str]:
        """`issuer` is from the server's own records, and never from the token."""
        try:
            key = self._key(issuer, str(jwt.get_unverified_header(token).get("kid")))
            options: Any = {"require": list(_NEEDED)}
            claims = jwt.decode(
                token, key, ["RS256"], options, audience=audience, issuer=issuer, leeway=_CLOCKS_DIFFER_S
            )
        except jwt.InvalidAudienceError:
            raise unauthorized(f"the OIDC token is not for {audience}, which is this server's address") from None
        except jwt.PyJWTError as error:
            raise unauthorized(f"the OIDC token does not hold: {error}") from None
        return {name: str(value) for name, value in claims.items()}

    def _key(self, issuer: str, key_id: str) -> jwt.PyJWK:
        with self._lock:
            at, keys = self._keys.get(issuer, (-_KEYS_S, {}))
            # A key that is not known may be new. Anyone can claim one, so that is not looked into every time.
            is_due = time.monotonic() > at + (_KEYS_S if key_id in keys else _RETRY_S) or issuer not in self._keys
            if is_due:
                self._keys[issuer] = time.monotonic(), keys
        if is_due or not keys:
            keys = self._fetch(issuer)
            self._keys[issuer] = time.monotonic(), keys
        if key_id not in keys:
            raise jwt.InvalidTokenError("it is not signed with one of its issuer's keys")
        return jwt.PyJWK(keys[key_id], "RS256")

    def _fetch(self, issuer: str) -> dict[str, Any]:
        def document(url: str) -> Any:
            return json.loads(self._upstream.page(url, lambda _: None, "application/json").data)

        try:
            listed = document(document(f"{issuer}/.well-known/openid-configuration")["jwks_uri"])["keys"]
            return {key["kid"]: key for key in listed if key.get("kty") == "RSA"}
        except (FetchError, ValueError, LookupError, TypeError, AttributeError) as error:
            hint = "The server must be able to reach it."
            raise MachineError("provider_failed", f"the keys of {issuer} could not be read: {error}", hint) from None
