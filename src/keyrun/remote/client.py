"""HTTP to a keyrun server. Its errors come back as the ones that were raised there."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import httpx

from keyrun.model.errors import DefinitionError, KeyrunError, Location, MachineError, UsageError

API = "/api/v1"
_CONNECT_S, _READ_S = 5, 300
_BUSY_TRIES = 4


class Unreachable(MachineError):
    """The same request may work later."""


def way_to(address: httpx.URL, *, is_direct: bool = False) -> dict[str, Any]:
    """For httpx, which would ignore SSL_CERT_FILE together with the proxies."""
    return {
        "trust_env": not is_direct and address.host not in ("127.0.0.1", "localhost", "::1"),
        "verify": address.scheme == "https" and httpx.create_ssl_context(),  # which takes longer than most requests
    }


class Client:
    """Safe to share between threads."""

    def __init__(self, url: str, token: str, *, is_direct: bool = False) -> None:
        """`is_direct` ignores the environment's proxies."""
        self.url = url.strip().rstrip("/")
        self.url = self.url if "://" in self.url else f"http://{self.url}"
        token = token.strip()
        if not re.fullmatch(r"[!-~]+", token):
            hint = "Ask an admin for one, or run `keyrun token create --role ROLE` on the server's machine."
            raise UsageError("no_token", "KEYRUN_TOKEN is not set to a token", hint)
        try:
            address = httpx.URL(self.url + API)
        except httpx.InvalidURL as error:
            raise UsageError("no_server", f"KEYRUN_SERVER: {error}", "Write it as https://HOST:PORT.") from None
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx.Timeout(_READ_S, connect=_CONNECT_S),
            **way_to(address, is_direct=is_direct),
        )

    @classmethod
    def from_environment(cls) -> Self:
        if not (url := os.environ.get("KEYRUN_SERVER")):
            hint = (
                "Set KEYRUN_SERVER to its address, such as http://127.0.0.1:8470, and KEYRUN_TOKEN to a token. "
                "`keyrun serve` starts one."
            )
            raise UsageError("no_server", "this needs a server", hint)
        return cls(url, os.environ.get("KEYRUN_TOKEN", ""))

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, /, **query: Any) -> Any:
        return self.call("GET", path, query=query)

    def post(self, path: str, /, **body: Any) -> Any:
        return self.call("POST", path, json=body)

    def call(self, method: str, path: str, *, query: dict[str, Any] | None = None, **body: Any) -> Any:
        with self.open(method, path, query=query, **body) as response:
            response.read()
            try:
                return response.json()
            except ValueError:
                raise self._not_keyrun(response) from None

    @contextmanager
    def open(
        self, method: str, path: str, *, query: dict[str, Any] | None = None, **body: Any
    ) -> Iterator[httpx.Response]:
        given = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            for tries_left in reversed(range(1 if isinstance(body.get("content"), Iterator) else _BUSY_TRIES)):
                with self._http.stream(method, path, params=given, **body) as response:
                    if response.is_success:
                        yield response
                        return
                    if response.status_code != 429 or not tries_left:
                        raise self._error(response)
                wait = response.headers.get("retry-after", "")
                time.sleep(min(int(wait), 30) if wait.isdigit() else 1)
        except httpx.HTTPError as error:
            hint = "Check KEYRUN_SERVER, and that `keyrun serve` is running there."
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                hint = "Check the server's certificate. For a private authority, set SSL_CERT_FILE to its own."
            raise Unreachable("server_unreachable", f"cannot reach {self.url}: {error or 'no answer'}", hint) from None
        except UnicodeEncodeError:
            raise UsageError("usage", "an argument is not valid UTF-8", "Check its spelling.") from None

    def _error(self, response: httpx.Response) -> KeyrunError:
        response.read()
        with suppress(ValueError, LookupError, TypeError):
            said = response.json()["error"]
            if said["code"] == "unknown_route":
                hint = "KEYRUN_SERVER is the address without /api/v1. If that is right, run the server's version."
                return UsageError(said["code"], f"the server has no route {response.url.path}", hint)
            kinds = {410: MachineError, 422: DefinitionError, 424: MachineError, 429: Unreachable}
            kind = Unreachable if response.is_server_error else kinds.get(response.status_code, UsageError)
            at = Location(said["path"], said["line"]) if said["path"] else None
            error = kind(said["code"], said["message"], said["hint"], at)
            error.source_line = said["source_line"]
            return error
        return self._not_keyrun(response)

    def _not_keyrun(self, response: httpx.Response) -> KeyrunError:
        kind = Unreachable if response.is_server_error else MachineError
        message = f"{self.url} answered {response.status_code}, and not as a keyrun server would"
        return kind("server_unreachable", message, "Check KEYRUN_SERVER, and any proxy in front of it.")
