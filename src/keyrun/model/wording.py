"""Phrases that the command line and the console share."""

import shlex
from collections.abc import Sequence

from keyrun.model import contract
from keyrun.model.results import Reason


def reason(why: Reason) -> str:
    if why.kind in ("new", "failed_before", "evicted", "trust", "uncached"):
        return f"{why.kind.replace('_', ' ')}: {why.detail}"
    subject = "command" if why.kind == "command" else f"{why.kind} {why.name}"
    return f"{subject} {why.detail}" if why.detail in ("added", "changed", "removed") else f"{subject}: {why.detail}"


def first_reason(reasons: Sequence[Reason]) -> str:
    more = f" (and {len(reasons) - 1} more)" if len(reasons) > 1 else ""
    return reason(reasons[0]) + more if reasons else ""


def command(argv: Sequence[str]) -> str:
    return argv[-1] if tuple(argv[:-1]) == contract.SHELL else shlex.join(argv)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
