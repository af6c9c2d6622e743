"""Writing values and errors, as JSON or as text that is safe on a terminal."""

import errno
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import TextIO

from keyrun.model.errors import KeyrunError, MachineError

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SCALARS = {str, int, float, bool}


def printable(text: str) -> str:
    """File names and logs must not be able to drive the terminal."""
    return _ESCAPES.sub("", text)


@contextmanager
def writing_to(stream: TextIO) -> Iterator[None]:
    """A reader that has gone away, as `head` does, is no reason to stop a run."""
    try:
        yield
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if error.errno not in (errno.EPIPE, errno.EIO):  # EIO is a terminal that was closed
            hint = "Check where the output is redirected."
            raise MachineError("cannot_print", f"cannot write to {stream.name}: {error.strerror}", hint) from None


def write(stream: TextIO, text: str) -> None:
    with writing_to(stream):
        stream.write(text)


def print_json(value: object) -> None:
    write(sys.stdout, json.dumps(_plain(value), check_circular=False) + "\n")


def print_error(error: KeyrunError, as_json: bool) -> None:
    path, line = error.at or (None, None)
    if as_json:
        fields = {"code": error.code, "message": error.message, "hint": error.hint, "path": path, "line": line}
        print_json({"error": fields | {"source_line": error.source_line}})
        return
    place = f"{path}:{line}: " if line else f"{path}: " if path else ""
    source = [f"  {line} | {error.source_line}"] if error.source_line else []
    write(sys.stderr, printable("\n".join([f"error: {place}{error.message}", *source, f"hint: {error.hint}\n"])))


def _plain(value: object) -> object:
    if isinstance(value, tuple | list):
        items = [_plain(item) if item and type(item) not in _SCALARS else item for item in value]
        fields = getattr(value, "_fields", None)
        return dict(zip(fields, items, strict=True)) if fields else items
    if is_dataclass(value):
        return {name: _plain(item) for name, item in vars(value).items()}
    return value
