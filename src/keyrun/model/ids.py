"""Identifiers, each with its own type so that one cannot pass for another."""

import hashlib
import json
from typing import NewType

Digest = NewType("Digest", str)
"""The SHA-256 of some bytes, in hex."""

Key = NewType("Key", str)
"""The digest of a task's manifest. Results are stored under it."""

Fingerprint = NewType("Fingerprint", str)
"""Like a key, but known without running anything. Results are never stored under it."""

GitId = NewType("GitId", str)

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)


def canonical_json(value: object) -> bytes:
    return _CANONICAL.encode(value).encode()


def digest_of(data: bytes) -> Digest:
    return Digest(hashlib.sha256(data).hexdigest())
