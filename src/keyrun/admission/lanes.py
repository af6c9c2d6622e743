"""The lanes, their limits, and whose work counts as an agent's."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Literal, NamedTuple

Lane = Literal["release", "main", "people", "agents"]

LANES: tuple[Lane, ...] = ("release", "main", "people", "agents")
"""Highest rank first."""
LABEL_SUFFIXES = ("", "-agent", "-main", "-release")
"""By which a pool's job asks for a lane."""


class Limits(NamedTuple):
    """In billed vCPUs, over all workers."""

    floor: int
    """A lane that uses less goes before those that have theirs. Nothing is kept idle for it."""
    cap: int | None
    """None is no cap, and 0 pauses the lane."""


DEFAULT_LIMITS: Mapping[Lane, Limits] = MappingProxyType(dict.fromkeys(LANES, Limits(floor=1, cap=None)))
"""One running task meets a floor of 1, which suits a fleet of any size. A lane with no floor can starve."""

DEFAULT_AGENT_BRANCHES = ("agent/*", "agents/*", "claude/*", "codex/*", "copilot/*", "cursor/*", "devin/*")


class AgentRules(NamedTuple):
    accounts: tuple[str, ...] = ()
    branches: tuple[str, ...] = DEFAULT_AGENT_BRANCHES
    """Shell patterns, in which `*` also matches a slash."""


def is_agent(rules: AgentRules, *, accounts: Iterable[str], is_bot: bool, branch: str) -> bool:
    """`accounts` are all who stand behind the change, such as its author and whoever pushed it. One is enough."""
    listed = {name.casefold() for name in rules.accounts}
    return (
        is_bot
        or any(name in listed or name.endswith("[bot]") for name in map(str.casefold, accounts))
        or any(fnmatchcase(branch, pattern) for pattern in rules.branches)
    )
