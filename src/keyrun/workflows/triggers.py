"""A workflow's `on`: which events start it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from keyrun.workflows.document import Node, broken

_PULL_REQUEST_TYPES = ("opened", "synchronize", "reopened")
_ATOM = re.compile(
    r"(?P<any>\*\*)|(?P<name>\*)|(?:\\(?P<escaped>.)|(?P<range>\[[A-Za-z0-9-]+\])|(?P<one>.))(?P<times>[?+]?)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Trigger:
    types: tuple[str, ...]
    """Empty for all of them."""
    branches: tuple[str, ...]
    """Patterns, of which the last that matches decides. One that starts with ! refuses."""
    has_path_filter: bool
    node: Node

    def takes(self, branch: str) -> bool:
        for pattern in reversed(self.branches):
            if matches(pattern.removeprefix("!"), branch):
                return not pattern.startswith("!")
        return False


def read_triggers(on: Node) -> dict[str, Trigger]:
    events = on.content if isinstance(on.content, dict) else {each.text(): Node(None, each.at) for each in on.items()}
    return {event: _trigger(event, node) for event, node in events.items()}


def _trigger(event: str, node: Node) -> Trigger:
    if event == "schedule":
        return Trigger((), ("**",), False, node)
    given = {key for key, inner in node.mapping().items() if inner.content is not None}
    for kind in ("branches", "tags", "paths"):
        if {kind, f"{kind}-ignore"} <= given:
            raise broken(node.at, f"{event} has both {kind} and {kind}-ignore")
    if "branches" in given:
        branches = node["branches"].texts()
    elif "branches-ignore" in given:
        branches = (
            "**",
            *(each[1:] if each.startswith("!") else f"!{each}" for each in node["branches-ignore"].texts()),
        )
    else:
        branches = () if event == "push" and given & {"tags", "tags-ignore"} else ("**",)
    for definition in node["inputs"].mapping().values():
        if definition["type"].text() == "choice":
            definition["options"].texts()
        if event == "workflow_call":  # elsewhere it is plain text
            definition["default"].references()
    types = node["types"].texts() or (_PULL_REQUEST_TYPES if event in ("pull_request", "pull_request_target") else ())
    return Trigger(types, branches, bool(given & {"paths", "paths-ignore"}), node)


def matches(pattern: str, name: str) -> bool:
    """GitHub's filter patterns, in which ? and + repeat what stands before them."""
    # Every position that can be reached is tracked, as a regular expression would backtrack for ever on a*a*a*a*.
    reached = {0}
    for atom in _ATOM.finditer(pattern):
        fits = [_fits(atom, letter) for letter in name]
        is_star = bool(atom["any"] or atom["name"])
        stepped = _step(reached, fits, repeats=is_star or atom["times"] == "+")
        reached = stepped | reached if is_star or atom["times"] == "?" else stepped
    return len(name) in reached


def _fits(atom: re.Match[str], letter: str) -> bool:
    if atom["range"]:
        spans = re.findall(r"(.)(?:-(.))?", atom["range"][1:-1])
        return any(low <= letter <= (high or low) for low, high in spans)
    return bool(atom["any"]) or (letter != "/" if atom["name"] else letter == (atom["escaped"] or atom["one"]))


def _step(reached: set[int], fits: Sequence[bool], *, repeats: bool) -> set[int]:
    stepped: set[int] = set()
    for position, does_fit in enumerate(fits):
        if does_fit and (position in reached or (repeats and position in stepped)):
            stepped.add(position + 1)
    return stepped
