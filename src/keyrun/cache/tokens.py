"""What a cache token looks like."""

import json
import os
import time
from base64 import urlsafe_b64encode

from keyrun.cache.rule import TokenClass

_TEN_YEARS_S = 10 * 365 * 24 * 3600
_READ, _WRITE = 1, 3
_SCOPES = {"protected": {"shared": _WRITE}, "pull-request": {"overlay": _WRITE, "shared": _READ}}
"""BuildKit numbers the versions of an index for each."""


def new_token(token_class: TokenClass) -> str:
    """It is a random secret, in the shape of the JWT that BuildKit's gha back end wants. Nothing in it is believed."""
    scopes = _SCOPES.get(token_class, {"shared": _READ})
    now, rights = int(time.time()), json.dumps([{"Scope": name, "Permission": may} for name, may in scopes.items()])
    claims = {"iss": "keyrun", "nbf": now - 600, "exp": now + _TEN_YEARS_S, "ac": rights}
    parts = [json.dumps(each, separators=(",", ":")).encode() for each in ({"alg": "HS256"}, claims)]
    return b".".join(urlsafe_b64encode(part).rstrip(b"=") for part in (*parts, os.urandom(32))).decode()
