"""Options that several commands have, and reading their values."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args

import click

from keyrun.model.errors import UsageError
from keyrun.model.results import Isolation
from keyrun.model.units import parse_duration_ms

F = TypeVar("F", bound=Callable[..., Any])


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
run_option = click.option("--run", "run_id", metavar="ID", help="This run, not the latest one with the task.")
rev_option = click.option("--rev", metavar="REV", help="Use this commit instead of the working tree.")
base_option = click.option("--base", metavar="REV", help="Compare with the merge base with REV.")
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, 4096), metavar="N", help="How many cpus tasks may take together."
)
isolation_option = click.option(
    "--isolation", type=click.Choice(get_args(Isolation), case_sensitive=False), expose_value=False,
    callback=lambda _, __, chosen: chosen and os.environ.update(KEYRUN_ISOLATION=chosen),
    help="What tasks run in on this machine. Also KEYRUN_ISOLATION.",
)  # fmt: skip
targets_argument = click.argument("targets", nargs=-1, metavar="[TARGET]...")


def stacked(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator, in the order of the help."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def read_secret(prompt: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(prompt, hide_input=True, err=True))
    try:
        return sys.stdin.buffer.read(1 << 20).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("bad_secret", "standard input is not UTF-8 text", "Encode it with base64.") from None


def seconds(option: str, duration: str) -> float:
    try:
        return parse_duration_ms(duration) / 1000
    except ValueError as error:
        raise UsageError("usage", f"{option}: {error}", "Write a duration such as 10s, 30m or 720h.") from None


def changes_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given. An empty text clears a list."""
    return {
        name: list(filter(None, value)) if isinstance(value, tuple) else value
        for name, value in options.items()
        if value not in ((), None)
    }
