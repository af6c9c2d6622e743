"""Answering `inspect("MODULE.FUNCTION", ARGUMENTS…)`, which only keyrun's own rules can call."""

import importlib
import json
from typing import Any

from keyrun.define.analysis.inputs import FileSet
from keyrun.define.analysis.view import View
from keyrun.model.ids import digest_of


def answer(view: View, question: str, sets: dict[str, FileSet]) -> object:
    """Plain data. Each FileSet in it becomes a handle, and is put into `sets` under that."""
    name, *args = json.loads(question)
    module, _, function = name.partition(".")
    value = getattr(importlib.import_module(f"keyrun.define.analysis.{module}"), function)(view, *_hashable(args))
    stem = digest_of(question.encode())[:24]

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

    return plain(value, stem)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
