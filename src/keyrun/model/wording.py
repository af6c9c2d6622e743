"""Phrases that the command line and the console share."""

import shlex
from collections.abc import Sequence

from keyrun.model import contract
from keyrun.model.results import Reason
from keyrun.model.units import format_size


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


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or f'{noun}s'}"


def memory_of(used: int | None, whole: int | None) -> str:
    return "" if used is None else format_size(max(0, used)) + (f" of {format_size(whole)}" if whole else "")


def money(amount: float, currency: str = "USD") -> str:
    """To the cent, as befits an estimate."""
    figure = f"{max(amount, 0.01) if amount else 0:,.2f}"
    return "<" * (0 < amount < 0.005) + (f"${figure}" if currency == "USD" else f"{figure} {currency}")
