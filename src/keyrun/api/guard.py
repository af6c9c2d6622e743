"""What every request passes first: who is it from, has it come too often, and is it too large."""

import logging
import math
import re
import time
from typing import Protocol

import anyio
from limits import parse
from limits.storage import MemoryStorage
from limits.strategies import SlidingWindowCounterRateLimiter
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keyrun.api.errors import error_response
from keyrun.auth.roles import Caller, Forbidden
from keyrun.auth.tokens import authenticate
from keyrun.ci.hub import Hub
from keyrun.model.errors import KeyrunError, UsageError
from keyrun.model.units import MIB, format_size

MAX_BODY, MAX_WEBHOOK, MAX_PREFLIGHT = MIB, 5 * MIB, 256 * MIB

_NO_PAGE = re.compile(r"/(api|mcp|metrics|healthz)(/.*)?", re.DOTALL)
_NEEDS_NO_TOKEN = re.compile(
    r"/healthz|/api/v1/(openapi\.json|hooks/.*|github/app/(new|callback)|runs/[^/]+/report|cache/sessions)"
)
_COUNTED_APART = {"health": "/healthz", "hooks": "/api/v1/hooks/.*", "reports": "/api/v1/runs/[^/]+/report"}
_COUNTED_APART |= {"cache": "/api/v1/cache/sessions"}
"""A balancer, a forge or another CI system may share its address with a client whose token has expired."""
_MACHINES = ("worker", "health", "pool")

_log = logging.getLogger(__name__)


class Pages(Protocol):
    """The console. It answers at every path that is not the API's, and decides for itself who must sign in."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    def person(self, scope: Scope) -> Caller | None:
        """By the cookie. The API never looks at that, so no other site can have a browser call it."""

    def refusal(self, scope: Scope, error: Exception) -> Response: ...


class Guard:
    def __init__(self, app: ASGIApp, hub: Hub, registry: CollectorRegistry, pages: Pages) -> None:
        self._app = app
        self._pages = pages
        self._hub = hub
        self._limiter = SlidingWindowCounterRateLimiter(MemoryStorage())
        limits = hub.config.requests
        self._per_token, self._per_worker, self._per_address = map(
            parse, (limits.per_token, limits.per_worker_token, limits.per_address)
        )
        self._requests = Counter("keyrun_http_requests", "Requests.", ["route", "status"], registry=registry)
        self._durations = Histogram("keyrun_http_request_seconds", "Time to answer.", ["route"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status, started, refusal = 0, time.monotonic(), list[KeyrunError]()
        limit = left = self._max_size(scope["path"])
        is_page = not _NO_PAGE.fullmatch(scope["path"])

        async def bounded() -> Message:
            nonlocal left
            message = await receive()
            if (left := left - len(message.get("body", b""))) < 0:
                refusal.append(_too_large(limit))
                raise refusal[0]
            return message

        async def watched(message: Message) -> None:
            nonlocal status
            if not refusal:  # whoever was reading the body has made its own error of ours
                status = message.get("status", status)
                await send(message)

        try:
            await self._admit(scope, limit, is_page)
            await (self._pages if is_page else self._app)(scope, bounded, watched)
            if refusal:
                raise refusal[0]
        except Exception as error:
            if status:
                raise
            cause = refusal[0] if refusal else error
            response = self._pages.refusal(scope, cause) if is_page else error_response(cause)
            response.headers.update(scope.get("refusal_headers", {}))
            status = response.status_code
            await response(scope, receive, send)
        finally:
            self._count(scope, status, time.monotonic() - started)
        return None

    async def _admit(self, scope: Scope, limit: int, is_page: bool) -> None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        caller = None
        if scheme.lower() == "bearer":
            caller = await anyio.to_thread.run_sync(authenticate, self._hub.db, token.strip())
        elif is_page and "cookie" in headers:
            caller = await anyio.to_thread.run_sync(self._pages.person, scope)
        scope["caller"] = caller
        purpose = next((name for name, paths in _COUNTED_APART.items() if re.fullmatch(paths, scope["path"])), "")
        rate, who = self._per_address, f"{(scope.get('client') or [''])[0]} {purpose}"
        if caller:
            rate, who = self._per_worker if caller.role in _MACHINES else self._per_token, caller.id
        if not self._limiter.hit(rate, who):
            wait_s = max(1, math.ceil(self._limiter.get_window_stats(rate, who).reset_time - time.time()))
            scope["refusal_headers"] = {"Retry-After": str(wait_s)}
            raise UsageError("too_many_requests", f"more than {rate} have been asked", f"Wait {wait_s} s.")
        if caller is None and not is_page and not _NEEDS_NO_TOKEN.fullmatch(scope["path"]):
            if token:
                hint = (
                    "Ask an admin for one, or run `keyrun token create` in the server's KEYRUN_HOME, with no token set."
                )
                raise UsageError("unauthorized", "the token is unknown, revoked or expired", hint)
            hint = "Set KEYRUN_TOKEN, or send `Authorization: Bearer TOKEN`."
            raise UsageError("unauthorized", "this needs a token", hint)
        if caller and caller.role == "health" and not scope["path"].startswith("/api/v1/health/"):
            raise Forbidden("a health key may only report a machine's health")
        if (length := headers.get("content-length", "")).isdecimal() and int(length) > limit:
            raise _too_large(limit)
        if caller and scope["path"].startswith("/mcp"):
            caller.require("read")

    def _max_size(self, path: str) -> int:
        if re.fullmatch(r"/api/v1/(leases/[^/]+|vm)/upload", path):
            return self._hub.config.requests.max_upload
        if path in ("/api/v1/preflights", "/api/v1/preflights/plan"):
            return MAX_PREFLIGHT
        return MAX_WEBHOOK if path.startswith("/api/v1/hooks/") else MAX_BODY

    def _count(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "other")
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)
        caller: Caller | None = scope.get("caller")
        is_routine = status < 400 and (scope["method"] == "GET" or (caller is not None and caller.role in _MACHINES))
        if not is_routine and status != 429:
            about = {
                "method": scope["method"],
                "path": scope["path"][:200],
                "status": status,
                "seconds": round(seconds, 3),
            }
            _log.info("request", extra=about | {"token": caller and caller.id})


def _too_large(limit: int) -> UsageError:
    return UsageError("too_large", f"the request's body exceeds {format_size(limit)}", "docs/limits.md has the limits.")
