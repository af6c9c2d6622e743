"""An entry, and what its signature says."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from keyrun.cache.catalog import protocol_named
from keyrun.model.errors import UsageError
from keyrun.model.ids import Digest
from keyrun.signing.in_toto import statement_about

Tier = Literal["job", "node", "server", "bucket", "upstream"]
PREDICATE_TYPE = "urn:keyrun:cache-entry:v1"
PART = "part"
"""The protocol of an unfinished upload's pieces."""


MAX_KEY, MAX_HEADERS = 1024, 2048
_KEY = re.compile(f"[^\\x00-\\x1f\\x7f\\ud800-\\udfff]{{1,{MAX_KEY}}}")
_HEADER = re.compile(r"[a-z][a-z0-9-]*: [ -~]*")


class Entry(NamedTuple):
    space: str
    """Where it is, or will be once it is published."""
    protocol: str
    key: str
    digest: Digest
    size: int
    headers: str = ""
    """What its protocol keeps beside the bytes, as a JSON object."""
    writer: str = ""
    signature: str = ""

    @property
    def header_values(self) -> dict[str, str]:
        return json.loads(self.headers) if self.headers else {}


def statement(entry: Entry) -> dict[str, Any]:
    about = {name: getattr(entry, name) for name in ("space", "protocol", "key", "size", "headers", "writer")}
    return statement_about({"entry": entry.digest}, PREDICATE_TYPE, about)


def is_key(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def check_key(key: str) -> None:
    if not is_key(key):
        raise bad_request(f"a key has 1 to {MAX_KEY} characters, and no control character")


def check_content(protocol: str, key: str, digest: str, announced: str | None = None) -> None:
    named = key.partition("/")[2] if key.startswith(protocol_named(protocol).named_by_content) else digest
    if named != digest or announced not in (None, digest):
        raise UsageError("bad_digest", "the bytes are not what their digest names", "Send them again.")


def check_headers(protocol: str, headers: Mapping[str, str]) -> None:
    """They are sent to readers, from the console's origin."""
    if not all(re.fullmatch(protocol_named(protocol).headers, name) for name in headers):
        raise bad_request(f"{protocol} keeps no such header with an entry")


def packed(headers: Mapping[str, str] | None) -> str:
    text = json.dumps(headers, sort_keys=True) if headers else ""
    if len(text) > MAX_HEADERS or not all(_HEADER.fullmatch(f"{n}: {v}") for n, v in (headers or {}).items()):
        raise bad_request(f"an entry's headers are ASCII text, {MAX_HEADERS} characters in all at most")
    return text


def bad_request(problem: str) -> UsageError:
    return UsageError("usage", problem, "docs/cache-protocols.md says what each route takes.")
