"""Expands a job's matrix."""

import itertools
import math
from dataclasses import dataclass

from keyrun.workflows.expressions.values import (
    Unknown,
    Value,
    causes_of,
    folded,
    is_primitive,
    member,
    order,
    parts,
    text,
    unknown,
)

MAX_JOBS = 256
"""GitHub's limit."""
MAX_BEFORE_EXCLUDING = 4096


@dataclass(frozen=True)
class Leg:
    """One of a matrix's jobs. With an unknown axis, it stands for as many as that has values."""

    values: Value
    shown: Value = None
    """The values that GitHub adds to the job's name, which leave out what `include` added to an existing job."""
    doubts: frozenset[str] = frozenset()
    """What decides whether it exists, if that is not known."""

    def label(self) -> str:
        words = (
            "?" if isinstance(part, Unknown) else text(part)
            for part in parts(self.shown)
            if not isinstance(part, list | dict)
        )
        return ", ".join(filter(None, words))


def legs(matrix: Value) -> list[Leg]:
    if matrix is None:
        return [Leg({})]
    if isinstance(matrix, Unknown) and not matrix.others:
        return [Leg(leg.values, leg.shown, leg.doubts | matrix.causes) for each in matrix.options for leg in legs(each)]
    if not isinstance(matrix, dict):
        return [_unknown_leg(matrix if isinstance(matrix, Unknown) else unknown("a matrix that is not a mapping"))]
    axes = {name: _choices(values) for name, values in matrix.items() if name not in ("include", "exclude")}
    if math.prod(map(len, axes.values())) > MAX_BEFORE_EXCLUDING:
        return [_too_large()]
    excluded, included = _choices(matrix.get("exclude") or []), _choices(matrix.get("include") or [])
    if len(excluded) + len(included) > 2 * MAX_JOBS:
        return [_too_large()]
    found = []
    for chosen in itertools.product(*axes.values()) if axes else ():
        values = {name: value for name, (value, _) in zip(axes, chosen, strict=True)}
        doubts = frozenset[str]().union(*(causes for _, causes in chosen))
        for entry, causes in excluded:
            fit = _fit(entry, values)
            if fit and not causes:
                break
            doubts |= causes | causes_of([entry, values]) if fit is not False else frozenset()
        else:
            found.append(Leg(values, values, doubts))
    if len(found) <= MAX_JOBS:
        found = _include(found, included, {folded(name) for name in axes})
    return found if len(found) <= MAX_JOBS else [_too_large()]


def _unknown_leg(values: Unknown) -> Leg:
    return Leg(Unknown(values.causes), values, values.causes)


def _too_large() -> Leg:
    return _unknown_leg(unknown(f"a matrix of more than {MAX_JOBS} jobs"))


def _choices(values: Value) -> list[tuple[Value, frozenset[str]]]:
    """A list's items, each with what decides whether the list has it."""
    if isinstance(values, list):
        return [(value, frozenset()) for value in values]
    if not isinstance(values, Unknown):
        values = unknown("a part of the matrix that is not a list")
    lists = [option for option in values.options if isinstance(option, list)]
    if values.others or len(lists) < len(values.options):
        return [(Unknown(values.causes), values.causes)]
    items = [
        item for index, each in enumerate(lists) for item in each if not any(item in seen for seen in lists[:index])
    ]
    return [(item, frozenset() if all(item in each for each in lists) else values.causes) for item in items]


def _fit(entry: Value, values: Value) -> bool | None:
    """Whether every value in the entry, at any depth, is also in `values`. None if that is not known."""
    if isinstance(entry, Unknown) or isinstance(values, Unknown):
        return None
    if isinstance(entry, dict):
        fits = {_fit(inner, member(values, key) if isinstance(values, dict) else None) for key, inner in entry.items()}
    elif isinstance(entry, list):
        others = values if isinstance(values, list) else []
        fits = {_fit(inner, others[index] if index < len(others) else None) for index, inner in enumerate(entry)}
    else:
        return is_primitive(values) and order(entry, values) == 0
    return False if False in fits else None if None in fits else True


def _include(crossed: list[Leg], included: list[tuple[Value, frozenset[str]]], axes: set[str]) -> list[Leg]:
    """An entry adds its other values to each job whose axes it fits, and is a job of its own if there is none."""
    added: list[dict[str, Value]] = [{} for _ in crossed]
    own = []
    for entry, causes in included:
        if not isinstance(entry, dict):
            own.append(
                _unknown_leg(entry if isinstance(entry, Unknown) else unknown("an include that is not a mapping"))
            )
            continue
        wanted = {name: value for name, value in entry.items() if folded(name) in axes}
        is_placed, doubts = False, causes
        for leg, extra in zip(crossed, added, strict=True):
            fit = _fit(wanted, leg.values)
            if fit is False:
                continue
            unsure = causes | (causes_of([wanted, leg.shown]) if fit is None else frozenset())
            extra |= {name: Unknown(unsure) if unsure else value for name, value in entry.items() if name not in wanted}
            is_placed |= bool(fit) and not (wanted and leg.doubts)
            doubts |= unsure | leg.doubts
        if not is_placed:
            own.append(Leg(entry, entry, doubts))
    extended = [
        Leg({**leg.values, **extra} if isinstance(leg.values, dict) else leg.values, leg.shown, leg.doubts)
        for leg, extra in zip(crossed, added, strict=True)
    ]
    return extended + own
