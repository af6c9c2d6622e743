"""One call to a forge, and how it failed. A credential goes only to the API's own origin, and never into a message."""

import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import IO, Any, NamedTuple

import httpx

from keyrun.egress.settings.trust import upstream_context
from keyrun.forge import fields, texts
from keyrun.forge.credentials import Credential, Credentials
from keyrun.forge.limits import REGISTRATION, Limiter, rate_limited
from keyrun.forge.protocol import ForgeError

MAX_BODY_BYTES = 32 << 20  # a page of 100 pull requests is about 2 MB, and their texts can add 25
_MAX_REDIRECTS = 3
_MAX_PAUSE_S = 3600  # no forge's window is longer, so more means a wrong clock or a wrong header
_WAIT_HINT = "Check that the forge is up, and that this machine can reach it."


class Refused(ForgeError):
    def __init__(self, status: int, message: str, hint: str) -> None:
        super().__init__("forge_refused", message, hint)
        self.status = status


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


class Connection:
    """Safe to share between threads. `needs` is the permission that a call takes, for the hint."""

    def __init__(self, url: str, credentials: Credentials, timeout_s: float, scheme: str) -> None:
        self._scheme = scheme
        self._base = url.rstrip("/")
        self._credentials = credentials
        self._timeout_s = timeout_s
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

    def url_of(self, path: str) -> httpx.URL:
        return httpx.URL(self._base + path)

    def download(self, path: str, sink: IO[bytes], limit: int, *, needs: str) -> bool:
        """Of what is behind a signed link, which gets no credential. Returns whether it was all."""
        answer = self.call("GET", self.url_of(path), None, {}, needs, is_link=True)
        if answer.status != 302:
            sink.write(answer.data[:limit])
            return len(answer.data) <= limit
        deadline = time.monotonic() + 15 * self._timeout_s
        with self._reaching():
            url = self._url.join(answer.headers.get("location", ""))
            if url.scheme != "https" and (self._url.scheme, self._url.host) != ("http", url.host):
                raise self.malformed("it points to an address without TLS")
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
                        raise self.malformed("it does not end")
        return True

    @property
    def allowance(self) -> Allowance | None:
        with suppress(KeyError, ValueError):
            left, whole, reset = (int(self._limit_headers[f"x-ratelimit-{n}"]) for n in ("remaining", "limit", "reset"))
            return Allowance(left, whole, min(reset - time.time(), _MAX_PAUSE_S)) if reset > time.time() else None
        return None

    def call(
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

    def probe(self, path: str) -> Answer:
        """One request with no credential, whose answer is not judged."""
        return self._exchange("GET", self.url_of(path), None, {})

    def close(self) -> None:
        self._client.close()

    def malformed(self, reason: str) -> ForgeError:
        hint = "Check the forge's address and kind, and that no proxy answers in its place."
        return ForgeError("forge_unavailable", f"the answer of {self._host} cannot be read: {reason}", hint)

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
                    raise self.malformed("it does not end")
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
