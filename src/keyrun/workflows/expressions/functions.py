"""The functions that depend on their arguments alone, for arguments that are known."""

import json
import math
import re
from collections.abc import Callable, Iterable

from keyrun.workflows.expressions.values import ExpressionError, Value, folded, is_primitive, order, text

# GitHub gives an evaluation 1 MiB, and holds a character in two bytes.
MAX_CHARACTERS = 512 * 1024
MAX_JSON_DEPTH = 100

STATUS_FUNCTIONS = ("always", "success", "failure", "cancelled")
ARITIES = {
    **dict.fromkeys(("contains", "startswith", "endswith"), range(2, 3)),
    **dict.fromkeys(("tojson", "fromjson"), range(1, 2)),
    **dict.fromkeys(("format", "hashfiles"), range(1, 256)),
    **dict.fromkeys(("always", "cancelled"), range(1)),
    # In a job's condition, these may name the jobs that they ask about.
    **dict.fromkeys(("success", "failure"), range(256)),
    "join": range(1, 3),
    "case": range(3, 256, 2),
}

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([0-9]{1,3})\}|[{}]|[^{}]+")


def bounded(pieces: Iterable[str]) -> list[str]:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        if size > MAX_CHARACTERS:
            raise ExpressionError(f"it makes more than {MAX_CHARACTERS:,} characters of text")
        kept.append(piece)
    return kept


def _on_text(test: Callable[[str, str], bool]) -> Callable[[Value, Value], bool]:
    return lambda whole, part: (
        is_primitive(whole) and is_primitive(part) and test(folded(text(whole)), folded(text(part)))
    )


def _contains(whole: Value, part: Value) -> bool:
    if isinstance(whole, list):
        return any(order(item, part) == 0 for item in whole)
    return _on_text(str.__contains__)(whole, part)


def _format(pattern: Value, *arguments: Value) -> str:
    def filled(match: re.Match[str]) -> str:
        if match[0] in ("{", "}"):
            raise ExpressionError(f"format() has a brace with no partner in {text(pattern)}")
        if match[1] is None:
            return match[0][0] if match[0] in ("{{", "}}") else match[0]
        if int(match[1]) >= len(arguments):
            raise ExpressionError(f"format() has no argument for {match[0]}")
        return text(arguments[int(match[1])])

    return "".join(bounded(map(filled, _PLACEHOLDER.finditer(text(pattern)))))


def _join(items: Value, separator: Value = ",") -> str:
    if not isinstance(items, list):
        return text(items) if is_primitive(items) else ""
    between = text(separator) if is_primitive(separator) else ","
    return "".join(bounded((between if index else "") + text(item) for index, item in enumerate(items)))


def _to_json(value: Value) -> str:
    return "".join(bounded(json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(_with_integers(value))))


def _with_integers(value: Value) -> object:
    if isinstance(value, dict):
        return {key: _with_integers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_integers(inner) for inner in value]
    return int(value) if isinstance(value, float) and math.isfinite(value) and value.is_integer() else value


def _from_json(source: Value) -> Value:
    try:
        value: Value = json.loads(text(source), parse_int=float, strict=False)
    except (ValueError, RecursionError) as error:
        raise ExpressionError(f"fromJSON() was given text that is not JSON ({error})") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        holders = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not (level := [inner for holder in holders for inner in holder]):
            return value
    raise ExpressionError(f"fromJSON() was given text that is nested more than {MAX_JSON_DEPTH} deep")


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "contains": _contains,
    "startswith": _on_text(str.startswith),
    "endswith": _on_text(str.endswith),
    "format": _format,
    "join": _join,
    "tojson": _to_json,
    "fromjson": _from_json,
}
