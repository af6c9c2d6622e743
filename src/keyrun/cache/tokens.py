"""What a cache token looks like."""

import json
import os
import time
from base64 import urlsafe_b64encode

_TEN_YEARS_S = 10 * 365 * 24 * 3600


def new_token(*, may_write: bool) -> str:
    """It is a random secret, in the shape of the JWT that BuildKit's gha back end wants. Nothing in it is believed."""
    now, rights = int(time.time()), json.dumps([{"Scope": "keyrun", "Permission": 3 if may_write else 1}])
    claims = {"iss": "keyrun", "nbf": now - 600, "exp": now + _TEN_YEARS_S, "ac": rights}
    parts = [json.dumps(each, separators=(",", ":")).encode() for each in ({"alg": "HS256"}, claims)]
    return b".".join(urlsafe_b64encode(part).rstrip(b"=") for part in (*parts, os.urandom(32))).decode()
