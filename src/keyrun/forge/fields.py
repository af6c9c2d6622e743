"""Typed values out of a forge's JSON, which is never taken on trust."""

import json
import re
from datetime import datetime
from typing import TypeVar

from keyrun.forge.texts import block
from keyrun.model.ids import GitId

T = TypeVar("T")
_MAX_TEXT = 1000
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_NAME = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,4096}")


class Malformed(Exception):
    """Its text names the field, and never quotes the value."""


def decode(data: bytes) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None


def optional(body: object, path: str, kind: type[T]) -> T | None:
    """`path` is keys with dots between. A null anywhere along it gives None."""
    for key in path.split("."):
        if body is None:
            return None
        if not isinstance(body, dict):
            raise _bad(path)
        body = body.get(key)
    if body is None:
        return None
    if type(body) is not kind:  # not isinstance, to which true is a number
        raise _bad(path)
    return body


def required(body: object, path: str, kind: type[T]) -> T:
    value = optional(body, path, kind)
    if value is None:
        raise _bad(path)
    return value


def name(body: object, path: str, pattern: re.Pattern[str] = _NAME) -> str:
    """Text that can be stored in any database, and shown on one line."""
    value = required(body, path, str)
    if not (_NAME.fullmatch(value) and pattern.fullmatch(value)):
        raise _bad(path)
    return value


def commit(body: object, path: str) -> GitId:
    return GitId(name(body, path, _COMMIT))


def number(body: object, path: str, bits: int = 63) -> int:
    value = required(body, path, int)
    if not 0 < value < 1 << bits:
        raise _bad(path)
    return value


def text(body: object, path: str) -> str:
    """Whatever it holds, on one line. Null is empty."""
    value = optional(body, path, str) or ""
    return (value if value.isprintable() else " ".join(block(value, 4 * _MAX_TEXT).split()))[:_MAX_TEXT]


def texts(body: object, path: str) -> tuple[str, ...]:
    return tuple(text({"item": each}, "item") for each in optional(body, path, list) or ())


def moment(body: object, path: str) -> float | None:
    """In seconds since 1970."""
    if (value := optional(body, path, str)) is None:
        return None
    try:
        return datetime.fromisoformat(value).timestamp()
    except (ValueError, OverflowError):
        raise _bad(path) from None


def account(body: object, path: str) -> tuple[str, bool]:
    """The login, and whether it is a bot's."""
    if optional(body, path, dict) is None:
        return "ghost", False  # what forges call a deleted account
    # Gitea gives no type. The one bot that it knows of is its Actions user, with this ID.
    is_bot = optional(body, f"{path}.type", str) == "Bot" or optional(body, f"{path}.id", int) == -2
    return name(body, f"{path}.login"), is_bot


def _bad(path: str) -> Malformed:
    return Malformed(f"{path} is missing or not valid")
