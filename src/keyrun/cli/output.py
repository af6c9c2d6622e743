"""Writing values and errors, as JSON or as text that is safe on a terminal."""

import errno
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import TextIO, TypeVar

from keyrun.model.errors import KeyrunError, MachineError
from keyrun.model.plain import plain, plain_error
from keyrun.model.text import printable

T = TypeVar("T")
_PART = 2000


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
    with writing_to(sys.stdout):
        sys.stdout.writelines(_pieces(value))
        sys.stdout.write("\n")


def _pieces(value: object) -> Iterator[str]:
    """A long list is written a part at a time, for its JSON takes several times its own memory."""
    if is_dataclass(value):
        yield "{"
        for position, (name, item) in enumerate(vars(value).items()):
            yield f'{", " * bool(position)}"{name}": '
            yield from _pieces(item)
        yield "}"
    elif type(value) is list and len(value) > _PART:
        for start in range(0, len(value), _PART):
            yield (", " if start else "[") + json.dumps(plain(value[start : start + _PART]), check_circular=False)[1:-1]
        yield "]"
    else:
        yield json.dumps(plain(value), check_circular=False)


def show(value: T, as_json: bool, render: Callable[[T], str]) -> None:
    if as_json:
        print_json(value)
    elif rendered := render(value):
        write(sys.stdout, printable(rendered) + "\n")


def print_error(error: KeyrunError, as_json: bool) -> None:
    path, line = error.at or (None, None)
    if as_json:
        print_json(plain_error(error))
        return
    place = f"{path}:{line}: " if line else f"{path}: " if path else ""
    source = [f"  {line} | {error.source_line}"] if error.source_line else []
    write(sys.stderr, printable("\n".join([f"error: {place}{error.message}", *source, f"hint: {error.hint}\n"])))
