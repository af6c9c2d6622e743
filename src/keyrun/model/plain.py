"""An operation's value as JSON takes it. Every front shows this, so they cannot drift apart."""

from dataclasses import is_dataclass
from typing import Any

from keyrun.model.errors import KeyrunError

_SCALARS = {str, int, float, bool}


def plain(value: object) -> Any:
    if isinstance(value, tuple | list):
        items = [plain(item) if item and type(item) not in _SCALARS else item for item in value]
        fields = getattr(value, "_fields", None)
        return dict(zip(fields, items, strict=True)) if fields else items
    if is_dataclass(value):
        return {name: plain(item) for name, item in vars(value).items()}
    return value


def plain_error(error: KeyrunError) -> dict[str, Any]:
    path, line = error.at or (None, None)
    fields = {"code": error.code, "message": error.message, "hint": error.hint, "path": path, "line": line}
    return {"error": fields | {"source_line": error.source_line}}
