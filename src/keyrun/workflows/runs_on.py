"""What the value of `runs-on` asks for."""

import itertools
import math
from dataclasses import dataclass

from keyrun.workflows.expressions.values import MAX_OPTIONS, Partial, Unknown, Value, is_primitive, member, text


@dataclass(frozen=True)
class Runner:
    """What a job asks for. With neither labels nor a group, GitHub refuses the job."""

    labels: tuple[str, ...]
    group: str = ""


def possible_runners(wanted: Value) -> tuple[Runner, ...]:
    """Empty if they cannot be listed."""
    found = []
    for each in _spelled_out(wanted) or ():
        labels, group = (member(each, "labels"), member(each, "group")) if isinstance(each, dict) else (each, None)
        listed = labels if isinstance(labels, list) else [labels]
        flat = [label for item in listed for label in (item if isinstance(item, list) else [item])]
        if not all(map(is_primitive, [*flat, group])):
            return ()
        named = tuple(filter(None, map(text, flat)))
        # GitHub's schema allows no empty label in a list.
        is_refused = isinstance(labels, list) and len(named) < len(flat)
        found.append(Runner(()) if is_refused else Runner(named, text(group)))
    return tuple(dict.fromkeys(found))


def _spelled_out(value: Value) -> list[Value] | None:
    """Every value that it can be, if those can be listed."""
    if isinstance(value, Partial) or (isinstance(value, Unknown) and value.others):
        return None
    if not isinstance(value, list | dict | Unknown):
        return [value]
    inner = value.options if isinstance(value, Unknown) else value.values() if isinstance(value, dict) else value
    choices = [choice for choice in map(_spelled_out, inner) if choice is not None]
    if len(choices) < len(inner):
        return None
    if isinstance(value, Unknown):
        return [each for choice in choices for each in choice]
    if math.prod(map(len, choices)) > MAX_OPTIONS:
        return None
    return [
        dict(zip(value, each, strict=True)) if isinstance(value, dict) else list(each)
        for each in itertools.product(*choices)
    ]
