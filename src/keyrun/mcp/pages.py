"""Keeping an answer small enough for an agent's context."""

import json
from collections.abc import Sequence
from typing import Any

MAX_ANSWER = 40_000
"""Characters of JSON, or about 10,000 tokens."""
_MAX_ITEMS, _MAX_TEXT = 50, 6000


def paged(value: dict[str, Any], fields: Sequence[str], offset: int, limit: int) -> dict[str, Any]:
    """The lists in `fields` are paged as one. An answer that is not whole has `page`."""
    items = [(field, item) for field in fields for item in value[field]]
    page: dict[str, Any] = value | {field: [] for field in fields}
    page = page if _size(page) < MAX_ANSWER // 4 else bounded(page)
    room, end = MAX_ANSWER - _size(page), offset
    for field, whole in items[offset : offset + limit]:
        item = whole if _size(whole) < MAX_ANSWER // 2 else bounded(whole)
        if (room := room - _size(item) - 2) < 100 and end > offset:
            break
        page[field].append(item)
        end += 1
    if offset or end < len(items):
        page["page"] = {"offset": offset, "total": len(items), "next_offset": end if end < len(items) else None}
    return page


def bounded(value: dict[str, Any]) -> dict[str, Any]:
    """Long lists, tables and texts are cut until it fits, and `shortened` says so."""
    most, cut = _MAX_ITEMS, value
    while _size(cut) >= MAX_ANSWER // 2 and most:
        cut, most = {name: _cut(item, most) for name, item in value.items()} | {"shortened": True}, most // 2
    return cut


def _cut(value: Any, most: int) -> Any:
    if isinstance(value, dict):
        return {name: _cut(item, most) for name, item in list(value.items())[: max(most, _MAX_ITEMS // 2)]}
    if isinstance(value, list):
        return [_cut(item, most) for item in value[:most]]
    return value[: _MAX_TEXT * most // _MAX_ITEMS + 100] if isinstance(value, str) else value


def _size(value: Any) -> int:
    return len(json.dumps(value))
