"""The one error family: a stable code, a message, a next step and, where there is one, a place."""

from collections.abc import Iterable
from typing import NamedTuple


class Location(NamedTuple):
    path: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path


class KeyrunError(Exception):
    exit_status = 2

    def __init__(self, code: str, message: str, hint: str, at: Location | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.at = at
        self.source_line: str | None = None
        self.near: str | None = None
        """Where the line is not known: a word that it probably holds."""


class UsageError(KeyrunError):
    """The command cannot be carried out as it was given."""


class DefinitionError(KeyrunError):
    """The repository's definitions or lock are wrong."""


class MachineError(KeyrunError):
    """This machine could not do the work, so the code was not tested."""

    exit_status = 3


PASSING_FAULTS = (
    "sandbox_failed",
    "host_out_of_memory",
    "toolchain_changed",
    "toolchain_unavailable",
    "image_unavailable",
)
"""Codes of machine errors that are worth another try. Others, such as a file that was never fetched, need a person."""


class Canceled(Exception):
    """The work was stopped on request."""


def did_you_mean(name: str, known: Iterable[str], otherwise: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, list(known), n=1)
    return f'Did you mean "{close[0]}"?' if close else otherwise
