"""The language's values, and how it converts and compares them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Value: TypeAlias = "bool | float | str | list[Value] | dict[str, Value] | Unknown | None"

MAX_OPTIONS = 64
FAILING, FAILING_IF_REACHED = "an expression that fails", "a part that fails if it is reached"
"""How the cause of an unknown value starts, if that is a mistake and no lack of knowledge."""

_DECIMAL = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|Infinity)")
_PREFIXED = re.compile(r"0x[0-9a-fA-F]{1,8}|0o[0-7]{1,11}")


class ExpressionError(Exception):
    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position
        """Where in the expression, from 0. None if it parsed, and failed when it was evaluated."""


@dataclass(frozen=True, eq=False)
class Unknown:
    """A value that only a real run has. It is one of `options`, or another one whose truth is among `others`."""

    causes: frozenset[str]
    options: tuple[Value, ...] = ()
    others: frozenset[bool] = frozenset({False, True})
    prefix: str = ""
    """It is text that starts with this."""
    lacks: tuple[str, ...] = ()
    """It is text that holds none of these."""


class Partial(dict[str, Value]):
    """An object of which some properties are known. The others are unknown, and not null."""

    def __init__(self, name: str, known: Mapping[str, Value] | None = None) -> None:
        super().__init__(known or {})
        self.name = name


def unknown(cause: str) -> Unknown:
    return Unknown(frozenset({cause}))


def unknown_text(cause: str, *, prefix: str = "", lacks: tuple[str, ...] = ()) -> Unknown:
    """Text that is not empty."""
    return Unknown(frozenset({cause}), others=frozenset({True}), prefix=prefix, lacks=lacks)


def either(values: Iterable[Value], causes: frozenset[str]) -> Value:
    """One of these values, with `causes` deciding which."""
    options: list[Value] = []
    others: frozenset[bool] = frozenset()
    for value in values:
        if isinstance(value, Unknown):
            causes, others = causes | value.causes, others | value.others
        for option in value.options if isinstance(value, Unknown) else (value,):
            if not any(type(option) is type(seen) and option == seen for seen in options):
                options.append(option)
    if len(options) == 1 and not others:
        return options[0]
    return Unknown(causes, tuple(options), others) if len(options) <= MAX_OPTIONS else Unknown(causes)


def parts(value: Value) -> Iterator[Value]:
    """The value, and all that it holds at any depth."""
    yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from parts(inner)


def causes_of(value: Value) -> frozenset[str]:
    """What would have to be known for the whole value to be. Empty if it is."""
    causes: set[str] = set()
    for part in parts(value):
        causes |= part.causes if isinstance(part, Unknown) else {part.name} if isinstance(part, Partial) else set()
    return frozenset(causes)


def truth(value: Value) -> bool | None:
    if isinstance(value, Unknown):
        possible = {truth(option) for option in value.options} | value.others
        return possible.pop() if len(possible) == 1 else None
    if isinstance(value, float):
        return value != 0 and not math.isnan(value)
    return isinstance(value, list | dict) or bool(value)


def is_primitive(value: Value) -> bool:
    return not isinstance(value, list | dict | Unknown)


def spelled_number(text: str) -> float | None:
    if _DECIMAL.fullmatch(text):
        return float(text)
    return float(int(text, 0)) if _PREFIXED.fullmatch(text) else None


def number(value: Value) -> float:
    if isinstance(value, str):
        spelled = spelled_number(value.strip() or "0")
        return math.nan if spelled is None else spelled
    return float(value or 0) if isinstance(value, bool | float | None) else math.nan


def text(value: Value) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return f"{value + 0.0:.15G}".replace("INF", "Infinity").replace("NAN", "NaN")
    return "" if value is None else "Array" if isinstance(value, list) else "Object"


def folded(words: str) -> str:
    """Upper case, letter for letter, as GitHub compares text: no letter becomes two, or crosses into ASCII."""
    if words.isascii():
        return words.upper()
    pairs = ((letter, letter.upper()) for letter in words)
    return "".join(big if len(big) == 1 and big.isascii() == letter.isascii() else letter for letter, big in pairs)


def order(left: Value, right: Value) -> float:
    """Below, at or above zero. NaN for two values that are neither equal nor in order."""
    if isinstance(left, str) and isinstance(right, str):
        return (folded(left) > folded(right)) - (folded(left) < folded(right))
    if not is_primitive(left) or not is_primitive(right):
        return 0 if left is right else math.nan
    return 0 if number(left) == number(right) else number(left) - number(right)


def member(table: dict[str, Value], name: str) -> Value:
    if name in table:
        return table[name]
    wanted = folded(name)
    for key, value in table.items():
        if folded(key) == wanted:
            return value
    return unknown(f"{table.name}.{name}") if isinstance(table, Partial) else None
