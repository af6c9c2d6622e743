"""Failures and names in a forge's Markdown. What a commit or a task chose can neither format nor mention anyone."""

import re

from keyrun.local.failures import Failure

EXCUSES = {
    "pre_existing": " (it fails alike at the base, so it is not this change's fault)",
    "flaky": " (flaky)",
    "machine": " (the machine failed)",
}


def described(failure: Failure) -> str:
    heading = f"{failure.task}: {failure.message}{EXCUSES.get(failure.verdict, '')}"
    fix = [failure.fix.hint, failure.fix.line_to_add] if failure.fix else []
    return fenced("\n".join([heading, *fix, "", failure.excerpt.text, "", f"$ {failure.repro.command}"]))


def fenced(text: str) -> str:
    fence = _ticks(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def code(text: str) -> str:
    ticks, padding = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{padding}{' '.join(text.split())}{padding}{ticks}"


def _ticks(text: str, fewest: int) -> str:
    return "`" * max(fewest, 1 + max(map(len, re.findall("`+", text)), default=0))
