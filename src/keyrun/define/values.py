"""Single values in definitions: paths, patterns, names and commands."""

import io
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

from keyrun.define.limits import MAX_ARGUMENT_SIZE, MAX_FILE_SIZE
from keyrun.model import contract
from keyrun.model.errors import DefinitionError, Location, did_you_mean
from keyrun.model.files import parents
from keyrun.model.task import Patterns
from keyrun.model.units import format_size
from keyrun.plan.inputs import alternatives, is_glob

_MAX_PATH = 1024
_MAX_DEPTH = 100
_NAME = re.compile(r"(?![-\s])[^\x00-\x1f\x7f#*?]{1,200}(?<!\s)")


class Invalid(Exception):
    """A definition error whose place the caller knows."""

    def __init__(self, message: str, hint: str, code: str = "bad_value") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.code = code


def name(text: str) -> str:
    if not _NAME.fullmatch(text):
        hint = 'Use 1 to 200 printable characters, without "#", "*", "?", a leading "-" or spaces at the ends.'
        raise Invalid(f"{text[:200]!r} is not a valid name", hint)
    return text


def repository_path(text: str) -> str:
    """The root is the empty string."""
    if not text or "\0" in text or len(text) > _MAX_PATH or text.count("/") > _MAX_DEPTH:
        raise Invalid(f"{text[:200]!r} is not a path", 'Write a path from the root, or "." for all of it.')
    if text.startswith("/") or ".." in text.split("/"):
        hint = 'Write it from the repository\'s root, with no leading "/" and no "..".'
        raise Invalid(f'"{text}" is not a path inside the repository', hint)
    path = posixpath.normpath(text)
    return "" if path == "." else path


def decode(data: bytes, path: str) -> str:
    """With no byte order mark, and with "\\n" line endings."""
    if len(data) > MAX_FILE_SIZE:
        message = f'"{path}" is larger than {format_size(MAX_FILE_SIZE)}'
        raise DefinitionError("limit", message, "Read it in a task instead.", Location(path))
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        message = f'"{path}" is not UTF-8 text (line {line})'
        raise DefinitionError("not_utf8", message, "Save it as UTF-8.", Location(path, line)) from None


def patterns(written: Iterable[str | dict[str, Any]]) -> Patterns:
    paths, globs, excludes, generated, handles = [], [], [], [], []
    for item in written:
        if isinstance(item, dict):
            if "files" in item:
                handles.append((item["files"], "generated_only" not in item))
            elif "text" in item:
                generated.append((_generated_path(item["path"]), item["text"]))
            else:
                paths.append(repository_path(item["literal"]))
        elif item.startswith("!"):
            excludes.append(_glob(item[1:]))
        elif is_glob(item):
            globs.append(_glob(item))
        else:
            paths.append(repository_path(item))
    made = {path for path, _ in generated}
    if inner := next((path for path in made if not made.isdisjoint(parents(path))), None):
        raise Invalid(f'text_file() cannot make "{inner}" inside another file', "Give each file its own path.")
    return Patterns(tuple(paths), tuple(globs), tuple(excludes), tuple(generated), (), tuple(handles))


def _generated_path(written: str) -> str:
    path = repository_path(written)
    if not path or ".git" in path.split("/"):
        raise Invalid(f'text_file() cannot make "{written}"', "Name a file below the root.")
    return path


def _glob(text: str) -> str:
    glob = repository_path(text)
    if "{" in glob:
        try:
            alternatives(glob)
        except ValueError as error:
            raise Invalid(f'the pattern "{text}" is too large: {error}', "Use a wildcard.", "limit") from None
    return glob


def command(field: str, written: str | Sequence[str]) -> tuple[str, ...]:
    argv = (*contract.SHELL, written) if isinstance(written, str) else tuple(written)
    if not written or not (written if isinstance(written, str) else written[0]).strip():
        raise Invalid(f"{field} is empty", "Give a shell command, or a list of arguments.")
    for word in argv:
        argument(field, word)
    return argv


def argument(field: str, text: str) -> str:
    if "\0" in text:
        raise Invalid(f"{field} holds a NUL character", "Take it out: Linux cannot pass one to a program.")
    if len(text.encode()) > MAX_ARGUMENT_SIZE:
        hint = "Move the text to a file, and make that an input."
        raise Invalid(f"{field} is longer than {MAX_ARGUMENT_SIZE:,} bytes", hint, "limit")
    return text


def one_of(field: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise Invalid(f'{field} cannot be "{value}"', did_you_mean(value, choices, f"Use one of {listed}."))
    return value


def within(field: str, value: int, lowest: int, highest: int) -> int:
    if not lowest <= value <= highest:
        raise Invalid(f"{field} cannot be {value}", f"Use a number from {lowest} to {highest}.")
    return value
