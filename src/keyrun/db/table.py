"""Rows as named tuples. A field that is no number or text is kept as JSON."""

import json
from types import NoneType, UnionType
from typing import Any, Generic, Literal, TypeVar, Union, get_args, get_origin

from keyrun.db.protocol import marks
from keyrun.db.server import Database
from keyrun.model.plain import fields_of, plain, revive

Row = TypeVar("Row", bound=tuple[Any, ...])

SERIAL = "number"
"""The column that the database fills in."""


class Table(Generic[Row]):
    def __init__(self, name: str, row: type[Row], key: str = "id") -> None:
        self._name = name
        self._row = row
        self._key = key
        self._fields = fields_of(row)
        self._documents = {field for field, kind in self._fields.items() if not _is_scalar(kind)}

    def select(self, db: Database, condition: str = "1 = 1", *values: Any) -> list[Row]:
        rows = db.execute(f"SELECT {', '.join(self._fields)} FROM {self._name} WHERE {condition}", values)
        return [self._row(*map(self._read, self._fields, row)) for row in rows]

    def first(self, db: Database, condition: str, *values: Any) -> Row | None:
        return next(iter(self.select(db, f"{condition} LIMIT 1", *values)), None)

    def find(self, db: Database, key: str) -> Row | None:
        return self.first(db, f"{self._key} = ?", key)

    def get(self, db: Database, key: str) -> Row:
        """For a key that another row holds."""
        (row,) = self.select(db, f"{self._key} = ?", key)
        return row

    def insert(self, db: Database, *rows: Row) -> None:
        fields = [field for field in self._fields if field != SERIAL]
        query = f"INSERT INTO {self._name} ({', '.join(fields)}) VALUES ({marks(fields)})"
        db.executemany(query, [[self._written(field, getattr(row, field)) for field in fields] for row in rows])

    def update(self, db: Database, key: str, /, **changes: Any) -> None:
        query = f"UPDATE {self._name} SET {', '.join(f'{field} = ?' for field in changes)} WHERE {self._key} = ?"
        db.execute(query, [*map(self._written, changes, changes.values()), key])

    def _read(self, field: str, value: Any) -> Any:
        if field in self._documents and value is not None:
            return revive(self._fields[field], json.loads(value))
        return bool(value) if self._fields[field] is bool else value

    def _written(self, field: str, value: Any) -> Any:
        return json.dumps(plain(value)) if field in self._documents and value is not None else value


def _is_scalar(kind: Any) -> bool:
    if get_origin(kind) in (Union, UnionType):
        return all(map(_is_scalar, get_args(kind)))
    return get_origin(kind) is Literal or getattr(kind, "__supertype__", kind) in (str, int, float, bool, NoneType)
