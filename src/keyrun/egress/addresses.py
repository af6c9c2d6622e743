"""Addresses: the proxy's own, which is the same on every machine, and those that a task may reach."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

HOST, PORT = "127.0.0.1", 3128
PROXY = f"http://{HOST}:{PORT}"
LISTED_HOST = r"(?:(?:\*\.)?[a-z0-9-]+(?:\.[a-z0-9-]+)*|\[[0-9a-f:]+\])(?::[0-9]{1,5})?"

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f:.]+")


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def keeps_secrets(self) -> bool:
        return self.scheme == "https" or self.host in ("localhost", HOST, "::1")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def origin_of(url: str) -> Origin:
    """Raises ValueError unless it is an HTTP address. The error never quotes it, as it may hold a password."""
    try:
        parts = urlsplit(url)
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and _HOST.fullmatch(parts.hostname):
            return Origin(parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme])
    except ValueError:
        pass
    raise ValueError("it is not an http or https address")


def normalized(url: str) -> str:
    """Without credentials, a default port or a fragment."""
    origin, parts = origin_of(url), urlsplit(url)
    return f"{origin}{parts.path or '/'}{'?' if parts.query else ''}{parts.query}"


def comparable(url: str) -> str:
    """Clients escape a lockfile's addresses in their own ways."""
    return unquote(normalized(url))


def below(base: str, url: str) -> str | None:
    """The rest of a normalized address, unescaped and without its query. `base` ends in a slash."""
    return unquote(url[len(base) :].partition("?")[0]) if url.startswith(base) else None


def is_listed(url: str, hosts: Iterable[str]) -> bool:
    origin = origin_of(url)
    for entry in hosts:
        name, _, port = entry.rpartition(":") if ":" in entry.rpartition("]")[2] else (entry, "", "")
        if origin.port in ([int(port)] if port else _DEFAULT_PORTS.values()) and (
            origin.host.endswith(name[1:]) if name.startswith("*.") else origin.host == name.strip("[]")
        ):
            return True
    return False
