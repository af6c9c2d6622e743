"""Starlark's errors, which are only text, as keyrun errors with a place and a next step."""

import difflib
import os
import re
import unicodedata

from keyrun.define.limits import MEMORY_LIMIT
from keyrun.model.errors import DefinitionError, Location, did_you_mean
from keyrun.model.units import format_size

LESS_WORK = "Look for a loop, a recursion or a value that grows without bound. Heavy work belongs in a task."

_PLACE = re.compile(r"^ *(?:\* (.+):(\d{1,9}), in |--> (.+):(\d{1,9}):\d+$)", re.MULTILINE)
_MESSAGE = re.compile(r"^error: (.*?)(?=\n *--> |\Z)", re.MULTILINE | re.DOTALL)
_EXAMPLES = {
    "toolchains": 'Write toolchains = [toolchain("NAME@VERSION")].',
    "root": 'Write root = oci_root("REF@sha256:…").',
    "services": 'Write services = [service(run = "…", ready = "…")].',
}
_MANUAL = "See docs/definitions.md for what definitions can use."


def place_in(text: str, fallback: str) -> Location:
    """The innermost place in the user's own files."""
    places = [Location(a or c, int(b or d)) for a, b, c, d in _PLACE.findall(text)]
    return next((at for at in reversed(places) if not at.path.startswith("@")), Location(fallback))


def from_starlark(text: str, evaluating: str) -> DefinitionError:
    at = place_in(text, evaluating)
    found = _MESSAGE.search(text)
    message = (found[1] if found else text).strip()[:500]
    if "Evaluation cancelled" in message:
        return out_of_time(at)
    if "call stack overflow" in message:
        return DefinitionError("limit", "functions call each other too deeply", LESS_WORK, at)
    if "MemoryError" in message or "RecursionError" in message:
        return out_of_memory(at)
    if match := re.search(r"Found `(\w+)`.* extra named parameter\(s\) for call to @keyrun//prelude\.(\w+)", message):
        field, function = match.groups()
        known = _parameters(function)
        hint = did_you_mean(field, known, f"It takes: {', '.join(known)}.")
        return DefinitionError("unknown_field", f'{function}() has no field "{field}"', hint, at)
    if match := re.search(r"Missing .*parameter `(\w+)` for call to `?(?:\S+\.)?(\w+)", message):
        return DefinitionError(
            "missing_field", f"{match[2]}() needs {match[1]}", f"Give it by name, as {match[1]} = …", at
        )
    if match := re.search(r"Variable `(\w+)` not found(?:, did you mean `(\w+)`)?", message):
        close = difflib.get_close_matches(match[1], re.findall(r"^def ([a-z]\w*)", _prelude(), re.MULTILINE), 2, 0.75)
        guesses = " or ".join(f'"{name}"' for name in dict.fromkeys(filter(None, [match[2], *close])))
        hint = f"Did you mean {guesses}?" if guesses else f"Define it above this line, or load it. {_MANUAL}"
        return DefinitionError("unknown_name", f'"{match[1]}" is not defined', hint, at)
    if match := re.search(r"does not match the type annotation `(.+)` for argument `(\w+)`", message):
        brackets = ", in brackets even if there is only one" if match[1].startswith("list") else ""
        hint = _EXAMPLES.get(match[2], f"Give {match[2]} as {match[1]}{brackets}.")
        return DefinitionError("wrong_type", message, hint, at)
    if match := re.search(r"invalid input `([^ -~])", message):
        character = f"U+{ord(match[1]):04X} {unicodedata.name(match[1], '')}".strip()
        hint = "Retype it: outside strings and comments, only plain ASCII is allowed."
        return DefinitionError("syntax", f"unexpected character {character}", hint, at)
    if "Traceback" not in text and "Parse error" in message:
        hint = "Look for a missing comma, quote or bracket. Starlark has no while, class, import or try."
        return DefinitionError("syntax", message, "Indent with spaces." if "tabs" in message else hint, at)
    return DefinitionError("starlark", message.replace("@keyrun//prelude.", ""), f"Mend this line. {_MANUAL}", at)


def out_of_time(at: Location) -> DefinitionError:
    return DefinitionError("limit", "the definitions ran past their time limit", LESS_WORK, at)


def out_of_memory(at: Location) -> DefinitionError:
    message = f"the definitions nest too deeply, or need more than {format_size(MEMORY_LIMIT)} of memory"
    return DefinitionError("limit", message, LESS_WORK, at)


def _parameters(function: str) -> list[str]:
    signature = re.search(rf"def {function}\((.*?)\) ->", _prelude(), re.DOTALL)
    return re.findall(r"(\w+):", signature[1]) if signature else []


def _prelude() -> str:
    with open(os.path.join(os.path.dirname(__file__), "prelude.star"), encoding="utf-8") as stream:
        return stream.read()
