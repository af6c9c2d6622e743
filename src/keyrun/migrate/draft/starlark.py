"""Calls as Starlark that a person would write. The jobs of a matrix that are alike become one loop."""

import json
import keyword
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keyrun.migrate.draft.work import Call, Code

_WIDTH = 110
_LIBRARIES = {"go_": "go", "cargo_": "rust", "js_": "js", "python_": "python"}
_TAKEN = {
    "task",
    "check",
    "toolchain",
    "service",
    "stamp",
    "environment",
    "leg",
    "tests",
    "tasks",
    "load",
    "host",
    "glob",
}


class Leg(NamedTuple):
    label: str
    calls: list[Call]


def comment(text: str) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.wrap(printable, _WIDTH, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False)


def loads(calls: Iterable[Call]) -> list[str]:
    used = {call.rule for call in calls}
    named = {library: sorted(rule for rule in used if rule.startswith(start)) for start, library in _LIBRARIES.items()}
    return [
        f"load({', '.join(map(_string, [f'@keyrun//{library}:v1', *rules]))})"
        for library, rules in named.items()
        if rules
    ]


def job(legs: Sequence[Leg]) -> list[str]:
    alike: dict[str, list[Leg]] = {}
    for leg in legs:
        alike.setdefault(repr([(call.rule, [*call.fields], call.fields.get("run")) for call in leg.calls]), []).append(
            leg
        )
    return [line for group in alike.values() for line in _Loop(group).lines()]


def check(name: str, members: Sequence[str], settings: str, *, only_affected: bool) -> list[str]:
    listed = _wrapped(
        "affected([" if only_affected else "[", [_string(each) for each in members], "])" if only_affected else "]", 4
    )
    return ["check(", f"    {_string(name)},", f"    tasks = {listed},", f"    {settings},", ")"]


class _Loop:
    def __init__(self, legs: Sequence[Leg]) -> None:
        self._legs = legs
        self._columns: dict[str, Sequence[object]] = {"leg": [leg.label for leg in legs]}

    def lines(self) -> list[str]:
        indent = 4 * (len(self._legs) > 1)
        body = [
            " " * indent + self._call(same, indent) for same in zip(*(leg.calls for leg in self._legs), strict=True)
        ]
        if not indent:
            return body
        rows = [[self._value([value], "", 8) for value in row] for row in zip(*self._columns.values(), strict=True)]
        items = [row[0] if len(row) == 1 else _wrapped("(", row, ")", 4) for row in rows]
        return [_wrapped(f"for {', '.join(self._columns)} in [", items, "]:", 0, by_line=len(rows[0]) > 1), *body]

    def _call(self, same: Sequence[Call], indent: int) -> str:
        first = same[0]
        fields = [
            f"{name} = {self._value([call.fields[name] for call in same], name, indent + 4)}" for name in first.fields
        ]
        return _wrapped(f"{first.binds} = " * bool(first.binds) + f"{first.rule}(", fields, ")", indent)

    def _value(self, values: Sequence[object], hint: str, indent: int) -> str:
        """One expression that gives each job its own value."""
        first = values[0]
        if codes := [each for each in values if isinstance(each, Code)]:
            if (
                len(codes) == len(values)
                and len({(each.name, each.fields, each.argument is None) for each in codes}) == 1
            ):
                name, argument, fields = codes[0]
                if argument is not None:
                    return (
                        f"{name}({self._value([each.argument for each in codes], argument.partition('@')[0], indent)})"
                    )
                return (
                    _wrapped(f"{name}(", [f"{key} = {_string(text)}" for key, text in fields], ")", indent)
                    if fields
                    else name
                )
        elif tables := [each for each in values if isinstance(each, dict)]:
            if all(each.keys() == tables[0].keys() for each in tables):
                items = [
                    f"{_string(key)}: {self._value([each[key] for each in tables], key, indent + 4)}"
                    for key in tables[0]
                ]
                return _wrapped("{", items, "}", indent)
        elif lists := [each for each in values if isinstance(each, list)]:
            if len(set(map(len, lists))) == 1:
                return _wrapped(
                    "[", [self._value(same, hint, indent + 4) for same in zip(*lists, strict=True)], "]", indent
                )
        elif all(each == first for each in values):
            return _string(first) if isinstance(first, str) else repr(first)
        return self._from_a_column(values, hint)

    def _from_a_column(self, values: Sequence[object], hint: str) -> str:
        for name, column in self._columns.items():
            if list(column) == list(values):
                return name
            if isinstance(whole := values[0], str) and isinstance(part := column[0], str) and part and part in whole:
                before, _, after = whole.rpartition(part)
                if all(
                    isinstance(each, str) and value == before + each + after
                    for value, each in zip(values, column, strict=True)
                ):
                    return " + ".join([*[_string(before)] * bool(before), name, *[_string(after)] * bool(after)])
        name = re.sub(r"\W+", "_", hint.lower().removeprefix("matrix_"), flags=re.ASCII)
        while name in self._columns or name in _TAKEN or keyword.iskeyword(name) or not name.isidentifier():
            name = f"its_{name}"
        self._columns[name] = values
        return name


def _wrapped(start: str, items: Sequence[str], end: str, indent: int, *, by_line: bool = False) -> str:
    line = f"{start}{', '.join(items)}{end}"
    if "\n" not in line and indent + len(line) <= _WIDTH - 12 * bool(indent) and not by_line:
        return line
    inner = "".join(f"{' ' * (indent + 4)}{item},\n" for item in items)
    return f"{start}\n{inner}{' ' * indent}{end}"


def _string(text: str) -> str:
    if "\n" in text and all(letter.isprintable() or letter in "\n\t" for letter in text):
        return '"""\\\n' + re.sub(r'"(?="|$)', r'\\"', text.replace("\\", "\\\\")) + '"""'
    return json.dumps(text, ensure_ascii=False)
