"""The webhooks that keyrun sends."""

import hmac
import time
from collections.abc import Mapping
from typing import Any

import httpx

from keyrun.egress.settings.trust import upstream_context
from keyrun.model.ids import canonical_json

_TIMEOUT_S = 10


def post_signed(url: str, secret: str, event: str, fields: Mapping[str, object]) -> str | None:
    body = canonical_json({**fields, "sent_at": int(time.time())})
    signature = hmac.digest(secret.encode(), body, "sha256").hex()
    headers = {
        "Content-Type": "application/json",
        "X-Keyrun-Event": event,
        "X-Keyrun-Signature-256": f"sha256={signature}",
    }
    return post(url, content=body, headers=headers)


def post(url: str, **request: Any) -> str | None:
    """Returns what went wrong, without the address, which may hold a secret."""
    try:
        with (
            httpx.Client(verify=upstream_context(), timeout=_TIMEOUT_S) as client,
            client.stream("POST", url, **request) as response,
        ):
            return None if response.is_success else f"it answered {response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return type(error).__name__
