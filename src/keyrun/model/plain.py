"""An operation's value as JSON takes it. Every front shows this, so they cannot drift apart."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from keyrun.model.errors import KeyrunError

T = TypeVar("T")

_SCALARS = {str, int, float, bool}


def plain(value: object) -> Any:
    if isinstance(value, tuple | list):
        items = [plain(item) if item and type(item) not in _SCALARS else item for item in value]
        fields = getattr(value, "_fields", None)
        return dict(zip(fields, items, strict=True)) if fields else items
    if is_dataclass(value):
        return {name: plain(item) for name, item in vars(value).items()}
    return value


def revive(kind: type[T], value: Any) -> T:
    """The inverse of `plain`. Fields that a newer server has added are left out."""
    revived: T = _revive(kind, value)
    return revived


@cache
def fields_of(kind: Any) -> dict[str, Any]:
    """Empty unless it is a dataclass or a named tuple."""
    return get_type_hints(kind) if is_dataclass(kind) or hasattr(kind, "_fields") else {}


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


def _revive(kind: Any, value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    outer, inner = _parts(kind)
    if outer in (Union, UnionType):
        return _revive(next(each for each in inner if each is not NoneType), value)
    if outer is tuple and inner[-1] is not Ellipsis:
        return tuple(map(_revive, inner, value))
    if outer in (list, tuple, Sequence):
        return (tuple if outer is tuple else list)(_revive(inner[0], item) for item in value)
    if isinstance(value, dict) and (fields := fields_of(kind)):
        return kind(**{name: _revive(fields[name], item) for name, item in value.items() if name in fields})
    return value


def plain_error(error: KeyrunError) -> dict[str, Any]:
    path, line = error.at or (None, None)
    fields = {"code": error.code, "message": error.message, "hint": error.hint, "path": path, "line": line}
    return {"error": fields | {"source_line": error.source_line}}
