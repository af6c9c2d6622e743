"""HTTP to the server, with short deadlines. Once it has failed, nobody waits for it until it is seen to work again."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import httpx

from keyrun.model.units import KIB
from keyrun.remote.client import way_to

_SLOWEST = 32 * KIB
"""Bytes a second. A server that trickles is as good as one that hangs."""
_AT_ONCE, _FAULTS = 24, 3
_MAX_ANSWER = 16 << 20


class Outage(Exception):
    def __init__(self, problem: str, *, is_silent: bool = False) -> None:
        super().__init__(problem)
        self.is_silent = is_silent
        """Whether finding out took a whole deadline."""


class Refusal(Exception):
    def __init__(self, status: int, problem: str) -> None:
        super().__init__(problem)
        self.status = status


class Answer(NamedTuple):
    status: int
    headers: httpx.Headers
    chunks: AsyncIterator[bytes]


class Breaker:
    """Opens at the first silence, or after a few quick failures in a row."""

    def __init__(self, on_opening: Callable[[Outage], object]) -> None:
        self.is_open = False
        self.retry: Callable[[], Awaitable[object]] | None = None
        """What failed last. Only its success shows that the fault has passed."""
        self._on_opening = on_opening
        self._faults = 0

    @property
    def has_just_failed(self) -> bool:
        return self._faults > 0

    def worked(self) -> None:
        self._faults = 0

    def close(self) -> None:
        self.is_open, self.retry, self._faults = False, None, 0

    def failed(self, outage: Outage, retry: Callable[[], Awaitable[object]] | None = None) -> None:
        self._faults += 1
        if not self.is_open and (outage.is_silent or self._faults >= _FAULTS):
            self.is_open, self.retry = True, retry
            self._on_opening(outage)


class Link:
    def __init__(self, url: str, deadline_s: float, credential: str | None = None) -> None:
        """With no `credential`, the environment has it."""
        self.url, self.deadline_s, self.credential, self.token = url, deadline_s, credential, ""
        self._http = client_for(url)
        self.turn = asyncio.Semaphore(_AT_ONCE)
        """Taken around a request, so that waiting for one's turn is not held against the server."""

    @asynccontextmanager
    async def open(
        self, method: str, path: str, *, wait_s: float = 0, size: int = 0, **sent: Any
    ) -> AsyncIterator[Answer]:
        """`wait_s` is further time for the answer to begin, and `size` that of the request's body."""
        headers = {"authorization": f"Bearer {self.token}", "accept-encoding": "identity", **sent.pop("headers", {})}
        timeouts = httpx.Timeout(self.deadline_s, read=self.deadline_s + wait_s)
        try:
            async with (
                asyncio.timeout(self.deadline_s + wait_s + size / _SLOWEST) as limit,
                self._http.stream(method, self.url + path, headers=headers, timeout=timeouts, **sent) as response,
            ):

                async def chunks() -> AsyncIterator[bytes]:
                    async for chunk in response.aiter_raw():
                        limit.reschedule((limit.when() or 0) + len(chunk) / _SLOWEST)
                        yield chunk

                answer = Answer(response.status_code, response.headers, chunks())
                if answer.status >= 500 or answer.status in (408, 429) or response.has_redirect_location:
                    raise Outage(f"it answered {answer.status}")
                if answer.status >= 400 and answer.status != 404:
                    raise Refusal(answer.status, await _reason(answer))
                yield answer
        except (TimeoutError, httpx.TimeoutException):
            raise Outage("it did not answer in time", is_silent=True) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise Outage(
                "it could not be reached" if isinstance(error, httpx.ConnectError) else "it broke off"
            ) from None

    async def close(self) -> None:
        await self._http.aclose()

    async def post(self, path: str, body: object, **options: Any) -> Any:
        async with self.open("POST", path, json=body, **options) as answer:
            if answer.status == 404:
                raise Refusal(404, await _reason(answer))
            return await _document(answer)


def client_for(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        **way_to(httpx.URL(url)),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=2 * _AT_ONCE, keepalive_expiry=30),
    )


def damaged() -> Outage:
    return Outage("it sent damaged bytes")


async def _document(answer: Answer) -> Any:
    data = bytearray()
    async for chunk in answer.chunks:
        if len(data := data + chunk) > _MAX_ANSWER:
            raise damaged()
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise damaged() from None


async def _reason(answer: Answer) -> str:
    with suppress(Outage, LookupError, TypeError):
        return str((await _document(answer))["error"]["message"])
    return f"it answered {answer.status}"
