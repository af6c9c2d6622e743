"""What a job has to show the server."""

import os
import re
from collections.abc import Mapping

import httpx

from keyrun.cache.gateway.link import Outage, Refusal, client_for

HELD = ("KEYRUN_CACHE_TOKEN", "KEYRUN_TOKEN")
"""The first that is set is used. The command gets neither."""


async def credential(env: Mapping[str, str], audience: str, deadline_s: float) -> str:
    for name in HELD:
        if token := env.get(name, "").strip():
            if not re.fullmatch("[!-~]+", token):
                raise Refusal(401, f"{name} is not set to a token")
            return token
    url, secret = (os.environ.get(f"ACTIONS_ID_TOKEN_REQUEST_{part}", "") for part in ("URL", "TOKEN"))
    if not url:
        raise Refusal(401, "there is no KEYRUN_CACHE_TOKEN or KEYRUN_TOKEN, and the job has no `id-token: write`")
    try:
        async with client_for(url) as client:
            address, headers = (
                httpx.URL(url).copy_set_param("audience", audience),
                {"authorization": f"Bearer {secret}"},
            )
            answer = await client.get(address, headers=headers, timeout=deadline_s)
            return str(answer.raise_for_status().json()["value"])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError):
        raise Outage("the forge gave no OIDC token") from None
