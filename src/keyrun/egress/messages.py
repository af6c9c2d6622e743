"""What passes between the proxy's parts: requests, replies, and the ways in which a fetch fails."""

import hashlib
import io
import json
from collections.abc import Mapping
from typing import IO, NamedTuple

from keyrun.egress.addresses import origin_of
from keyrun.model.ids import Digest


class Request(NamedTuple):
    method: str
    url: str
    """Normalized."""
    headers: Mapping[str, str]
    """By lower-case name."""
    body: bytes = b""


class Reply(NamedTuple):
    body: IO[bytes]
    """At its start. Whoever sends the reply closes it."""
    sha256: Digest
    size: int
    headers: Mapping[str, str]
    pinned: bool = False
    """Whether the task's inputs alone decide it."""
    status: int = 200


def reply(body: IO[bytes], headers: Mapping[str, str], *, pinned: bool = False, status: int = 200) -> Reply:
    body.seek(0)
    hasher = hashlib.sha256()
    while chunk := body.read(1 << 18):
        hasher.update(chunk)
    size = body.tell()
    body.seek(0)
    return Reply(body, Digest(hasher.hexdigest()), size, headers, pinned, status)


def page(data: bytes, content_type: str = "text/plain", *, pinned: bool = False, status: int = 200) -> Reply:
    return reply(io.BytesIO(data), {"content-type": content_type}, pinned=pinned, status=status)


def json_page(document: object, content_type: str = "application/json", *, pinned: bool = False) -> Reply:
    return page(json.dumps(document, separators=(",", ":")).encode(), content_type, pinned=pinned)


class FetchError(Exception):
    """Its text reaches the task, so it names at most the origin of an upstream: a path may hold a token."""

    status = 400
    is_machine = False
    """Whether a task that then fails was not tested."""
    forbids_reuse = False
    """Whether a task that then passes may have left something out."""
    is_noted = True


class NotFound(FetchError):
    """Clients look for pages that are not there as a matter of course."""

    status = 404
    is_noted = False


class Refused(FetchError):
    status = 403


class TooLarge(Refused):
    forbids_reuse = True


class Missing(FetchError):
    """A package's file."""

    status = 404
    forbids_reuse = True


class WrongPin(FetchError):
    status = 424
    forbids_reuse = True


class Unavailable(FetchError):
    status = 424
    """Not 502: we have retried already, and npm would go on for more than a minute."""
    is_machine = forbids_reuse = True


class BadSetting(Unavailable):
    """One of this machine's client settings cannot be used."""


class Denied(Unavailable):
    """A 403 where this machine had no credentials to send."""


def unlisted(url: str) -> Refused:
    host = origin_of(url).authority
    return Refused(f'{host} is not a host that this task may reach; to allow it, add hosts = ["{host}"] to the task')
