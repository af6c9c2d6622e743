"""Calls to a forge's API. A credential goes only to the API's own origin, and never into a message."""

import re
import ssl
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import IO, Any, NamedTuple, Protocol, TypeVar, cast

import httpx

from keyrun.egress.settings.trust import upstream_context
from keyrun.forge import fields, texts
from keyrun.forge.limits import REGISTRATION, Limiter, Quota, limiter_for, rate_limited
from keyrun.forge.protocol import ForgeError

T = TypeVar("T")
MAX_BODY_BYTES = 32 << 20  # a page of 100 pull requests is about 2 MB, and their texts can add 25
MAX_PAGES = 1000
MAX_REMEMBERED = 256
_MAX_REDIRECTS = 3
_MAX_PAUSE_S = 3600  # no forge's window is longer, so more means a wrong clock or a wrong header
_WAIT_HINT = "Check that the forge is up, and that this machine can reach it."


class Refused(ForgeError):
    def __init__(self, status: int, message: str, hint: str) -> None:
        super().__init__("forge_refused", message, hint)
        self.status = status


class Credential(NamedTuple):
    token: str | None
    limiter: Limiter


class Credentials(Protocol):
    def current(self) -> Credential: ...

    def discard(self, refused: Credential) -> bool:
        """Whether another is worth trying."""


class Token:
    """A credential that never changes, or none."""

    def __init__(self, api_url: str, token: str | None, quotas: Sequence[Quota] = ()) -> None:
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            message = "the forge's token is empty, or holds a space or a character that no token has"
            raise ForgeError("forge_refused", message, "Copy the token again.")
        self._credential = Credential(token, limiter_for(api_url, token, quotas) if token else Limiter())

    def current(self) -> Credential:
        return self._credential

    def discard(self, refused: Credential) -> bool:
        return False


class Answer(NamedTuple):
    status: int
    headers: httpx.Headers
    data: bytes
    next_link: str | None

    def text(self, path: str) -> str:
        with suppress(fields.Malformed):
            return fields.optional(fields.decode(self.data), path, str) or ""
        return ""


class Allowance(NamedTuple):
    """Of calls in this hour, as the forge last told."""

    left: int
    whole: int
    renewed_in_s: float


class _Remembered(NamedTuple):
    etag: str
    value: object
    next_link: str | None


class Api:
    """Safe to share between threads.

    `needs` is the permission that a call takes, for the hint. `read` turns the JSON into a small value, which
    is what is remembered under the ETag. So it must depend on nothing else, and one path must have one reader.
    """

    def __init__(self, url: str, credentials: Credentials, timeout_s: float = 20, scheme: str = "Bearer") -> None:
        self._scheme = scheme
        self._base = url.rstrip("/")
        self._credentials = credentials
        self._timeout_s = timeout_s
        self._remembered: OrderedDict[httpx.URL, _Remembered] = OrderedDict()
        self._lock = threading.Lock()
        self._limit_headers = httpx.Headers()
        try:
            self._url = httpx.URL(self._base)
            self._host = self._url.netloc.decode()
            # Reading the authorities takes longer than many plain requests do.
            verify = upstream_context() if self._url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            headers = {"accept": "application/json", "user-agent": "keyrun"}
            self._client = httpx.Client(verify=verify, timeout=timeout_s, headers=headers)
        except (ImportError, ValueError, httpx.InvalidURL):
            message = "the forge's address, or this machine's proxy setting, is not a valid URL"
            raise ForgeError("forge_refused", message, "Check the address, HTTPS_PROXY and ALL_PROXY.") from None

    def get(self, path: str, read: Callable[[object], T], *, needs: str) -> T:
        return self._get(httpx.URL(self._base + path), read, needs)[0]

    def find(self, path: str, read: Callable[[object], T], *, needs: str) -> T | None:
        try:
            return self.get(path, read, needs=needs)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None

    def if_changed(self, path: str, etag: str, read: Callable[[object], T], *, needs: str) -> tuple[T, str] | None:
        """With its new ETag, for a caller that remembers by itself, or not at all."""
        answer = self._call("GET", httpx.URL(self._base + path), None, {"if-none-match": etag} if etag else {}, needs)
        etag = answer.headers.get("etag", "")
        return None if answer.status == 304 else (self._read(answer, read), etag if etag.isascii() else "")

    def download(self, path: str, sink: IO[bytes], limit: int, *, needs: str) -> bool:
        """Of what is behind a signed link, which gets no credential. Returns whether it was all."""
        answer = self._call("GET", httpx.URL(self._base + path), None, {}, needs, is_link=True)
        if answer.status != 302:
            sink.write(answer.data[:limit])
            return len(answer.data) <= limit
        deadline = time.monotonic() + 15 * self._timeout_s
        with self._reaching():
            url = self._url.join(answer.headers.get("location", ""))
            if url.scheme != "https" and (self._url.scheme, self._url.host) != ("http", url.host):
                raise self._malformed("it points to an address without TLS")
            with self._client.stream("GET", url, headers={"accept": "*/*"}) as response:
                message = f"the storage of {self._host} answered {response.status_code}"
                if response.status_code in (404, 410):
                    raise Refused(response.status_code, message, _WAIT_HINT)
                if response.status_code != 200:
                    raise ForgeError("forge_unavailable", message, _WAIT_HINT)
                for chunk in response.iter_bytes():
                    if (limit := limit - sink.write(chunk)) < 0:
                        return False
                    if time.monotonic() > deadline:
                        raise self._malformed("it does not end")
        return True

    @property
    def allowance(self) -> Allowance | None:
        with suppress(KeyError, ValueError):
            left, whole, reset = (int(self._limit_headers[f"x-ratelimit-{n}"]) for n in ("remaining", "limit", "reset"))
            return Allowance(left, whole, min(reset - time.time(), _MAX_PAUSE_S)) if reset > time.time() else None
        return None

    def pages(self, path: str, read: Callable[[object], T], *, needs: str, within: str | None = None) -> list[T]:
        """`within` is the field that holds the list, if a page is an object."""
        items: list[T] = []
        url, seen = httpx.URL(self._base + path), set[httpx.URL]()
        while url not in seen and len(seen) < MAX_PAGES:
            seen.add(url)
            page, link = self._get(url, partial(_read_page, read, within), needs, is_page=True)
            items += page
            if link is None:
                return items
            # Only the link's query is used. Behind a proxy, a forge names an origin other than the one we call.
            try:
                url = url.copy_with(query=httpx.URL(link).query)
            except (httpx.InvalidURL, ValueError):
                raise self._malformed("its link to the next page is not a URL") from None
        raise self._malformed("its pages do not end")

    def numbered_pages(
        self, path: str, read: Callable[[object], T], *, needs: str, within: str | None = None
    ) -> list[T]:
        """For a list that only some versions link to its next page. `path` has a query already."""
        items: list[T] = []
        for number in range(1, MAX_PAGES):
            if not (page := self.get(f"{path}&page={number}", partial(_read_page, read, within), needs=needs)):
                return items
            items += page
        raise self._malformed("its pages do not end")

    def write(self, method: str, path: str, body: Mapping[str, Any] | None, *, needs: str) -> None:
        self._call(method, httpx.URL(self._base + path), body, {}, needs)

    def create(
        self,
        path: str,
        body: Mapping[str, Any] | None,
        read: Callable[[object], T],
        *,
        needs: str,
        method: str = "POST",
    ) -> T:
        return self._read(self._call(method, httpx.URL(self._base + path), body, {}, needs), read)

    def probe(self, path: str) -> Answer:
        """One request with no credential, whose answer is not judged."""
        return self._exchange("GET", httpx.URL(self._base + path), None, {})

    def close(self) -> None:
        self._client.close()

    def _get(
        self, url: httpx.URL, read: Callable[[object], T], needs: str, is_page: bool = False
    ) -> tuple[T, str | None]:
        with self._lock:
            known = self._remembered.pop(url, None)
        try:
            answer = self._call("GET", url, None, {"if-none-match": known.etag} if known else {}, needs)
            if known and answer.status == 304:
                return cast(T, known.value), known.next_link
            value, etag = self._read(answer, read), answer.headers.get("etag", "")
            # A full last page can gain a successor while its own ETag stays the same.
            may_grow = is_page and not answer.next_link and self._is_full(url, value)
            known = _Remembered(etag, value, answer.next_link) if etag.isascii() and etag and not may_grow else None
            return value, answer.next_link
        finally:
            with self._lock:
                if known:
                    self._remembered[url] = known
                if len(self._remembered) > MAX_REMEMBERED:
                    self._remembered.popitem(last=False)

    def _is_full(self, url: httpx.URL, page: object) -> bool:
        return isinstance(page, list) and str(len(page)) == url.params.get("per_page", url.params.get("limit"))

    def _read(self, answer: Answer, read: Callable[[object], T]) -> T:
        try:
            return read(fields.decode(answer.data))
        except fields.Malformed as error:
            raise self._malformed(str(error)) from None

    def _call(
        self,
        method: str,
        url: httpx.URL,
        body: Mapping[str, Any] | None,
        headers: dict[str, str],
        needs: str,
        is_link: bool = False,
    ) -> Answer:
        credential, moves = self._credentials.current(), (301, 307, 308) if is_link else (301, 302, 307, 308)
        answer = self._follow(method, url, body, headers, credential, moves)
        if answer.status == 401 and self._credentials.discard(credential):
            credential = self._credentials.current()
            answer = self._follow(method, url, body, headers, credential, moves)
        if "x-ratelimit-remaining" in answer.headers:
            self._limit_headers = answer.headers
        is_spent = answer.headers.get("x-ratelimit-remaining") == "0"
        if (
            answer.status < 300
            or (answer.status == 304 and "if-none-match" in headers)
            or (answer.status == 302 and is_link)
        ):
            if is_spent:
                _pause(credential.limiter, answer.headers)
            return answer
        said = _complaint(answer)
        is_limit = is_spent or "retry-after" in answer.headers or "rate limit" in said.lower()
        if answer.status == 429 or (answer.status == 403 and is_limit):
            raise rate_limited(_pause(credential.limiter, answer.headers))
        said = texts.line(said, len(said))  # before masking, or dropping an escape could join a token's halves
        said = texts.line(said.replace(credential.token, "***") if credential.token else said, 300)
        message = f"{self._host} answered {answer.status}" + (f": {said}" if said else "")
        if answer.status >= 500 or answer.status == 408:
            pause = _pause(credential.limiter, answer.headers) if "retry-after" in answer.headers else None
            raise ForgeError("forge_unavailable", message, _WAIT_HINT, pause)
        raise Refused(answer.status, message, _hint(answer.status, needs))

    def _follow(
        self,
        method: str,
        url: httpx.URL,
        body: Mapping[str, Any] | None,
        headers: dict[str, str],
        credential: Credential,
        moves: tuple[int, ...],
    ) -> Answer:
        """A renamed repository redirects. Any other redirect is left for the caller to report."""
        credential.limiter.admit(REGISTRATION if url.path.endswith("/generate-jitconfig") else method)
        if credential.token:
            headers = headers | {"authorization": f"{self._scheme} {credential.token}"}
        for _ in range(_MAX_REDIRECTS + 1):
            answer = self._exchange(method, url, body, headers)
            if answer.status not in moves or "location" not in answer.headers:
                break
            try:
                url = url.join(answer.headers["location"])
            except (httpx.InvalidURL, ValueError):
                break
            if (url.scheme, url.netloc) != (self._url.scheme, self._url.netloc) or url.userinfo:
                break
        return answer

    def _exchange(self, method: str, url: httpx.URL, body: Mapping[str, Any] | None, headers: dict[str, str]) -> Answer:
        deadline, data = time.monotonic() + 3 * self._timeout_s, bytearray()
        if self._client.is_closed:
            raise ForgeError("forge_unavailable", f"the connection to {self._host} was closed", "Try again.")
        with self._reaching(), self._client.stream(method, url, json=body, headers=headers) as response:
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_BODY_BYTES or time.monotonic() > deadline:
                    raise self._malformed("it does not end")
            link = response.links.get("next", {}).get("url")
            return Answer(response.status_code, response.headers, bytes(data), link)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            # Only a failure to connect is sure not to quote the request.
            reason = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
            raise ForgeError("forge_unavailable", f"{self._host} did not answer: {reason}", _WAIT_HINT) from None

    def _malformed(self, reason: str) -> ForgeError:
        hint = "Check the forge's address and kind, and that no proxy answers in its place."
        return ForgeError("forge_unavailable", f"the answer of {self._host} cannot be read: {reason}", hint)


def _read_page(read: Callable[[object], T], within: str | None, body: object) -> list[T]:
    body = fields.required(body, within, list) if within else body
    if not isinstance(body, list):
        raise fields.Malformed("it is not a list")
    return [read(item) for item in body]


def _complaint(answer: Answer) -> str:
    """GitHub puts the reason for a 422 in a list. GitLab's may be an object, or OAuth's two fields."""
    with suppress(fields.Malformed):
        if isinstance(body := fields.decode(answer.data), dict):
            listed = body["errors"][:3] if isinstance(body.get("errors"), list) else []
            reasons = (each.get("message", each) if isinstance(each, dict) else each for each in listed)
            said = body.get("message") or body.get("error_description") or body.get("error")
            return ": ".join(str(each) for each in (said, *reasons) if each)
    return ""


def _hint(status: int, needs: str) -> str:
    if status < 400:
        return "The forge points to another address, where keyrun sends no credential. Use that address instead."
    if status == 401:
        return "The credential is wrong, expired or revoked. Give keyrun a new one."
    if status in (403, 404):  # a forge says 404 for what the caller may not see
        return f"Check the repository's name, and that the credential has this permission on it: {needs}."
    return "The forge will refuse this again. Check that the repository is not archived, and still has the commit."


def _pause(limiter: Limiter, headers: httpx.Headers) -> float:
    """Returns for how long."""
    if (asked := _asked_s(headers)) is None:
        return limiter.back_off()
    limiter.pause(seconds := min(max(asked, 1), _MAX_PAUSE_S))
    return seconds


def _asked_s(headers: httpx.Headers) -> float | None:
    with suppress(ValueError, OverflowError):
        if after := headers.get("retry-after"):
            return int(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time()
        # Every answer tells when the allowance is renewed, which matters only if it is spent.
        for prefix in ("x-ratelimit", "ratelimit"):
            if f"{prefix}-reset" in headers and headers.get(f"{prefix}-remaining", "0") == "0":
                reset = int(headers[f"{prefix}-reset"])
                return reset if reset <= _MAX_PAUSE_S else reset - time.time()  # Buildkite's is not a date
    return None
