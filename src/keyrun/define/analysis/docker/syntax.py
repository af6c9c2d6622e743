"""A Dockerfile's instructions, and the variables in them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from keyrun.define.analysis.formats import broken

UNKNOWN = "\0"
"""Stands in an expanded word for a value that the file does not give."""

_LONGEST = 4096
"""No path or reference is longer, and each line such as ENV A=$A$A doubles a value."""
_KEYWORDS = {"ADD", "ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "HEALTHCHECK", "LABEL", "MAINTAINER"}
_KEYWORDS |= {"ONBUILD", "RUN", "SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR"}
_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*+(.*\S)\s*", re.IGNORECASE)
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
_FLAG = re.compile(r"""--([\w-]+)(?:=((?:"[^"]*"|'[^']*'|\S)*))?(?:\s+|$)""")
_HEREDOC = re.compile(r"\d*<<(-?)([^<]+)")
_SPACED_HEREDOC = re.compile(r"""(<<-?)\s+(["']?)(\w+)\2""")
_PIECE = re.compile(r"""\\(.)|'([^']*)'|"((?:\\.|[^"\\])*)"|\$(\w+)|\$\{((?:[^{}]|\{[^{}]*\})*)\}""")
_BRACED = re.compile(r"(\w+)(?:(:?)([-+?])(.*))?")


class Instruction(NamedTuple):
    keyword: str
    flags: tuple[tuple[str, str], ...]
    text: str
    """What follows the flags, on one line."""
    heredocs: tuple[str, ...]
    last_line: int
    trigger: "Instruction | None" = None
    """What follows ONBUILD."""

    @property
    def exec_form(self) -> list[str] | None:
        try:
            listed = json.loads(self.text) if self.text.startswith("[") else None
        except (ValueError, RecursionError):
            return None
        return listed if listed is not None and all(isinstance(item, str) for item in listed) else None

    @property
    def words(self) -> list[str]:
        return self.exec_form or _WORD.findall(self.text)

    def flag(self, name: str) -> list[str]:
        return [value for flag, value in self.flags if flag == name]


class Dockerfile(NamedTuple):
    syntax: str
    instructions: tuple[Instruction, ...]


def dockerfile(text: str, path: str) -> Dockerfile:
    lines, directives = text.split("\n"), {}
    for line in lines:
        if not (match := _DIRECTIVE.fullmatch(line)):
            break
        directives[match[1].lower()] = match[2]
        if directives.get("escape", "\\") not in ("\\", "`"):
            raise broken(path, "the escape character must be \\ or `", len(directives))
    instructions: list[Instruction] = []
    has_stage = False
    for number, instruction in _instructions(lines, directives.get("escape", "\\"), path):
        has_stage |= instruction.keyword == "FROM"
        if problem := _problem(instruction, has_stage):
            raise broken(path, problem, number)
        instructions.append(instruction)
    if not has_stage:
        raise broken(path, "it has no FROM", 1)
    return Dockerfile(directives.get("syntax", ""), tuple(instructions))


def expand(word: str, variables: Mapping[str, str], *, quoted: bool = False) -> str:
    """Takes quotes off, and puts in the variables' values."""

    def piece(match: re.Match[str]) -> str:
        escaped, single, double, plain, braced = match.groups()
        if escaped is not None:
            return escaped if escaped in "\"'$ " else match[0]
        if single is not None:
            return f"'{expand(single, variables, quoted=True)}'" if quoted else single
        if double is not None:
            return expand(double, variables, quoted=True)
        if not (parts := _BRACED.fullmatch(plain or braced)):
            return UNKNOWN
        name, colon, operator, other = parts.groups()
        if len((value := variables.get(name)) or "") > _LONGEST:
            value = UNKNOWN
        is_set = bool(value) if colon else value is not None
        if value == UNKNOWN or operator in (None, "?"):
            return UNKNOWN if value is None else value
        if operator == "+":
            return expand(other, variables) if is_set else ""
        return value or "" if is_set else expand(other, variables)

    return _PIECE.sub(piece, word)


def _instructions(lines: list[str], escape: str, path: str) -> Iterator[tuple[int, Instruction]]:
    numbered = iter(enumerate(lines, 1))
    meaningful = ((number, line) for number, line in numbered if line.strip()[:1] not in ("", "#"))
    for first, line in meaningful:
        last, parts = first, []
        while line.rstrip(" \t").endswith(escape):
            parts.append(line.rstrip(" \t")[:-1])
            last, line = next(meaningful, (len(lines), ""))
        keyword, flags, text = _split("".join([*parts, line]))
        heredocs = []
        if keyword in ("ADD", "COPY", "ONBUILD", "RUN"):
            # `<< END` may as well be arithmetic, so it counts only if such a line follows.
            for spaced in _SPACED_HEREDOC.finditer(text):
                if spaced[3] in (later.lstrip("\t") for later in lines[last:]):
                    text = text.replace(spaced[0], spaced[1] + spaced[3])
            for opening in filter(None, map(_HEREDOC.fullmatch, _WORD.findall(text))):
                end, body = expand(opening[2], {}), []
                for last, line in numbered:  # noqa: B007
                    if (line.lstrip("\t") if opening[1] else line) == end:
                        break
                    body.append(line)
                else:
                    raise broken(path, f"the here-document never ends with {end}", first)
                heredocs.append("\n".join(body))
        trigger = Instruction(*_split(text), tuple(heredocs), last) if keyword == "ONBUILD" else None
        yield first, Instruction(keyword, flags, text, tuple(heredocs), last, trigger)


def _split(line: str) -> tuple[str, tuple[tuple[str, str], ...], str]:
    keyword, text = [*line.strip().split(None, 1), "", ""][:2]
    flags = []
    while match := _FLAG.match(text):
        flags.append((match[1], match[2] or ""))
        text = text[match.end() :]
    return keyword.upper(), tuple(flags), text


def _problem(instruction: Instruction, has_stage: bool) -> str | None:
    keyword, words = instruction.keyword, instruction.words
    if keyword not in _KEYWORDS:
        return f'"{keyword[:40]}" is not an instruction'
    if not has_stage and keyword != "ARG":
        return f"{keyword} comes before any FROM"
    if keyword == "FROM" and len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
        return "FROM takes an image, and may end in AS NAME"
    if keyword in ("ADD", "COPY") and len(words) < 2:
        return f"{keyword} takes a source and a destination"
    if instruction.trigger and instruction.trigger.keyword in ("FROM", "MAINTAINER", "ONBUILD"):
        return f"{instruction.trigger.keyword} cannot follow ONBUILD"
    return instruction.trigger and _problem(instruction.trigger, has_stage)
