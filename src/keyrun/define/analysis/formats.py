"""Manifests as data. Each parser is for `View.parsed`, and names the file and line of a mistake."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keyrun.model.errors import DefinitionError, Location

Table = dict[str, Any]

_MAX_ALIASED = 200_000


def broken(path: str, problem: str, line: int | None = None) -> DefinitionError:
    hint = 'Mend the file. If it is not meant to be read, leave its folder out with discover(exclude = ["FOLDER"]).'
    return DefinitionError("bad_manifest", f"{path} cannot be read: {problem}", hint, Location(path, line))


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Around code that picks a parsed manifest apart, where any value may have the wrong type."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else f"a value is of the wrong kind ({error})"
        mistake = broken(path, problem)
        mistake.near = str(error.args[0]) if isinstance(error, KeyError) and error.args else None
        raise mistake from None


def require_texts(*values: object) -> None:
    """Inside `reading`, for values that are used only later."""
    if wrong := [value for value in values if not isinstance(value, str)]:
        raise TypeError(f"{str(wrong[0])[:100]} is not a string")


def toml(text: str, path: str) -> Table:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        problem, _, place = str(error).partition(" (at ")
        line = re.match(r"line (\d+)", place)
        raise broken(path, problem, int(line[1]) if line else text.rstrip("\n").count("\n") + 1) from None


def json_object(text: str, path: str) -> Table:
    try:
        return _table(json.loads(text), path)
    except (ValueError, RecursionError) as error:
        raise broken(path, getattr(error, "msg", str(error)), getattr(error, "lineno", None)) from None


def yaml_mapping(text: str, path: str) -> Table:
    """Every scalar stays a string, so that a version such as 1.10 keeps its spelling."""
    import yaml

    try:
        document = _table(yaml.load(text, yaml.CBaseLoader) or {}, path)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise broken(path, getattr(error, "problem", None) or str(error), mark and mark.line + 1) from None
    # With no alias, a file has fewer values than characters.
    if "&" in text and _has_more_values(document, len(text) + _MAX_ALIASED):
        raise broken(path, "its aliases stand for too many values")
    return document


def _has_more_values(document: object, most: int) -> bool:
    pending = [document]
    while pending and most >= 0:
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
            most -= len(value)
    return most < 0


def _table(value: object, path: str) -> Table:
    if not isinstance(value, dict):
        raise broken(path, "it does not hold names with values", 1)
    return value
