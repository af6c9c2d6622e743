"""One HTTP request, on plain ASGI: a framework would cost several times what a small read does."""

import json
import re
import time
from base64 import b64decode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from keyrun.cache.core import Cache, Found
from keyrun.cache.entries import bad_request
from keyrun.cache.incoming import too_large
from keyrun.cache.transport import Direct
from keyrun.model.errors import UsageError
from keyrun.model.units import MIB

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Headers = Mapping[str, str]

BYTES = {"content-type": "application/octet-stream"}
MAX_DOCUMENT = 4 * MIB
_RANGE = re.compile(r"bytes=(\d{1,18})-(\d{1,18})?")
# Anyone with a token chooses an entry's bytes and type, and the console is at the same origin.
_NO_PAGE = {"content-security-policy": "sandbox"}


class Call:
    __slots__ = ("_direct", "_headers", "_receive", "_send", "base", "is_answered", "method", "scope", "started")

    def __init__(self, scope: Scope, receive: Receive, send: Send, base: str | None = None) -> None:
        self.scope, self._receive, self._send, self.base = scope, receive, send, base
        self.method: str = scope["method"]
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._direct: Direct = scope["direct"]
        self.started = self._direct.arrived_at
        self.is_answered = False

    def header(self, name: str) -> str:
        return self._headers.get(name.encode(), b"").decode("latin-1")

    def headers_from(self, prefix: str) -> dict[str, str]:
        names = (name.decode("latin-1") for name in self._headers)
        return {name: self.header(name) for name in names if name.startswith(prefix)}

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope["query_string"].decode(errors="replace")))

    @property
    def token(self) -> str:
        return token_in(self._headers.get(b"authorization", b"").decode("latin-1"))

    def url(self, path: str) -> str:
        return (self.base or f"{self.scope['scheme']}://{self.header('host')}") + path

    async def chunks(self, limit: int) -> AsyncIterator[bytes]:
        if (length := self.header("content-length")).isdecimal() and int(length) > limit:
            raise too_large(limit)
        while True:
            message = await self._receive()
            if message["type"] != "http.request":
                raise bad_request("the request was broken off")
            yield message.get("body", b"")
            if not message.get("more_body"):
                return

    async def body(self) -> bytes:
        data, refusal = bytearray(), UsageError("too_large", "the request's body exceeds 4 MiB", "Send less at once.")
        async for chunk in self.chunks(2**63):
            data += chunk
            if len(data) > MAX_DOCUMENT:
                raise refusal
        return bytes(data)

    async def document(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(await self.body()), dict):
                return document
        raise bad_request("the body is not a JSON object")

    async def answer(self, status: int, body: bytes = b"", headers: Headers | None = None) -> None:
        await self._start(status, None if status in (204, 304) else len(body), headers or {})
        await self._send({"type": "http.response.body", "body": body})

    async def answer_json(self, value: object, status: int = 200, headers: Headers | None = None) -> None:
        await self.answer(status, json.dumps(value).encode(), {"content-type": "application/json", **(headers or {})})

    async def answer_head(self, size: int, headers: Headers = BYTES) -> None:
        await self._start(200, size, headers)
        await self._send({"type": "http.response.body"})

    async def restore(self, cache: Cache, found: Found, headers: Headers = BYTES) -> None:
        if self.method == "HEAD":
            await self.answer_head(found.entry.size, headers)
        elif (sent := await self.send_bytes(found, headers)) is not None:
            cache.restored(found, sent, time.monotonic() - self.started)

    async def send_bytes(self, found: Found, headers: Headers) -> int | None:
        """Returns how many, or None if the client did not get them."""
        status, start, length = 200, 0, found.entry.size
        asked = self._headers.get(b"x-ms-range") or self._headers.get(b"range")  # Azure's clients send the first
        if asked and (wanted := _RANGE.fullmatch(asked.decode("latin-1"))):
            size, start = length, int(wanted[1])
            end = min(size - 1, int(wanted[2] or size))
            if start > end:
                await self.answer(416, headers={"content-range": f"bytes */{size}"})
                return None
            status, length, headers = 206, end + 1 - start, {**headers, "content-range": f"bytes {start}-{end}/{size}"}
        headers = headers if headers is BYTES else {**headers, **_NO_PAGE}
        if found.data is not None:
            await self._direct.send(status, headers, found.data[start : start + length])
            return length
        with open(found.path, "rb", buffering=0) as stream:
            self.is_answered = True
            return length if await self._direct.send_file(status, headers, stream.fileno(), start, length) else None

    async def _start(self, status: int, size: int | None, headers: Headers) -> None:
        listed = [(name.encode(), value.encode("latin-1")) for name, value in {**headers, **_NO_PAGE}.items()]
        if size is not None:
            listed.append((b"content-length", b"%d" % size))
        self.is_answered = True
        await self._send({"type": "http.response.start", "status": status, "headers": listed})


def token_in(authorization: str) -> str:
    """Clients that know only Basic send it as the password, or with none as the name."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip()
    with suppress(ValueError):
        name, _, password = b64decode(credentials).decode().partition(":")
        return password or name
    return ""


def no_route() -> UsageError:
    return UsageError("unknown_route", "the cache has no such route", "docs/cache-protocols.md lists them.")


def text_of(document: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := document.get(name), str) or not value:
        raise bad_request(f"{name} must be some text")
    return value


def texts_of(document: Mapping[str, Any], name: str, limit: int) -> list[str]:
    values = document.get(name) or []
    if not isinstance(values, list) or len(values) > limit or not all(isinstance(value, str) for value in values):
        raise bad_request(f"{name} must be a list of at most {limit} texts")
    return values
