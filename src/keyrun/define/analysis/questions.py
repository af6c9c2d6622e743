"""Answering `inspect("MODULE.FUNCTION", ARGUMENTS…)`, which only keyrun's own rules can call."""

import importlib
import json
from typing import Any, NamedTuple

from keyrun.define.analysis.inputs import FileSet
from keyrun.define.analysis.view import View
from keyrun.model.ids import Digest, canonical_json, digest_of


class Reply(NamedTuple):
    value: object
    plain: object
    """The value as plain data, with a handle for each FileSet."""
    digest: Digest
    sets: dict[str, FileSet]


def reply(view: View, question: str) -> Reply:
    name, *args = json.loads(question)
    module, _, function = name.rpartition(".")
    value = getattr(importlib.import_module(f"keyrun.define.analysis.{module}"), function)(view, *_hashable(args))
    earlier: Reply | None = view.memory.replies.get(question)
    if earlier and earlier.value is value:
        return earlier
    sets: dict[str, FileSet] = {}

    def plain(item: Any, place: str) -> object:
        if isinstance(item, FileSet):
            sets[place] = item
            return {"files": place}
        if isinstance(item, tuple) and hasattr(item, "_asdict"):
            item = item._asdict()
        if isinstance(item, dict):
            return {key: plain(inner, f"{place}/{key}") for key, inner in item.items()}
        if isinstance(item, tuple | list):
            return [plain(inner, f"{place}/{number}") for number, inner in enumerate(item)]
        return item

    data = plain(value, digest_of(question.encode())[:24])
    fresh = view.memory.replies[question] = Reply(value, data, digest_of(canonical_json(data)), sets)
    return fresh


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
