"""Files that source code names in its strings, such as "../../README.md". No manifest lists them."""

import re
from collections.abc import Collection, Iterable, Iterator

from keyrun.define.analysis.inputs import present
from keyrun.define.analysis.view import View, resolve
from keyrun.model.files import join

_STRING = r"""["'`]([^"'`\n\\]{1,200})["'`]"""
_JOINED = re.compile(rf"{_STRING}(?:\s*(?:,|/|\)\s*\.(?:join|joinpath)\()\s*{_STRING})*")
_PARTS = re.compile(_STRING)
_VARIES = re.compile(r"(?<![^/])[^/]*(?:[*?%{\[]|\$\w).*")
_LEADING_VARIABLE = re.compile(r"^(?:\$?\{[^}]*\}|%[sv]|\$\w+)?/")
_PAPERWORK = re.compile(
    r".*\.(?:md|rst)|(?:AUTHORS|CHANGELOG|CHANGES|COPYING|HISTORY|LICEN[CS]E|MAINTAINERS|NOTICE|README|UNLICENSE)"
    r"(?:[-.][A-Z0-9-]+)?(?:\.txt)?|\.(?:circleci|devcontainer|github|gitlab-ci\.yml|idea|keyrun|vscode)"
)
_ANY_DOCUMENT = re.compile(r"""["'`/](?:[^"'`\s]{0,300}[*}])?\.(?:md|rst)["'`]""")
_STARTS_PROGRAMS = ("os/exec", "Command::new", "subprocess", "child_process", "execa", "tinyexec")
_PROGRAMS = {name: name for name in ("brotli", "bzip2", "curl", "git", "jq", "make", "patch", "perl", "unzip", "xz")}
_PROGRAMS |= {"lz4": "lz4-c", "ps": "procps-ng", "zip": "zip", "zstd": "zstd"}
"""What most machines have and the base root lacks, with the package that holds it."""
_PROGRAM = re.compile(rf"""[(\[]\s*(?:ctx,\s*)?["'`]({"|".join(_PROGRAMS)})(?:["'`]| [-a-z])""")

EVERYTHING = "*"
"""Stands among literals for all of the folder that they are read from."""
_DOCUMENTS = "*.md"


def path_literals(text: str) -> frozenset[str]:
    """Relative paths that the strings could spell, alone or as arguments that are joined.

    A path with a varying part is cut before it, and ends in a slash.
    """
    found = {_DOCUMENTS} if _ANY_DOCUMENT.search(text) else set()
    for match in _JOINED.finditer(text):
        if match[2] is None:
            found.add(fixed_part(_LEADING_VARIABLE.sub("", match[1])))
            continue
        parts = _PARTS.findall(match[0])
        # `".."` is no more than a step on the way when something is joined to it.
        starts = [n for n, part in enumerate(parts) if n == 0 or parts[n - 1].strip("./")]
        for start in starts:
            literal = ""
            for end, part in enumerate(parts[start : start + 8], start + 1):
                literal = f"{literal}/{part}" if literal else _LEADING_VARIABLE.sub("", part)
                if part.strip("./") or end == len(parts):
                    found.add(fixed_part(literal))
    return frozenset(literal for literal in found if literal.strip("/") and not literal.startswith("/"))


def fixed_part(pattern: str) -> str:
    return _VARIES.sub("", pattern)


def programs(text: str) -> frozenset[str]:
    """Toolchains for the common programs that this code starts."""
    names = _PROGRAM.findall(text) if any(sign in text for sign in _STARTS_PROGRAMS) else ()
    return frozenset(_PROGRAMS[name] for name in names)


def paperwork(view: View, folder: str, literals: Collection[str]) -> list[str]:
    """Documents and CI settings directly in a project's folder, unless its code shows any sign of reading them."""
    names = [name for name in view.children(folder) if _PAPERWORK.fullmatch(name) and name not in literals]
    return [join(folder, name) for name in names if not (_DOCUMENTS in literals and name.endswith((".md", ".rst")))]


def climbing(literals: Iterable[str]) -> frozenset[str]:
    """Those that leave the folder that they start from."""
    return frozenset(literal for literal in literals if literal.removeprefix("./").partition("/")[0] == "..")


def names_something(literal: str) -> bool:
    """False for such as "../..", which code that handles paths is full of."""
    return bool(literal.strip("./"))


def mentioned(view: View, literals: Collection[str], bases: Iterable[str]) -> Iterator[str]:
    """What the literals name in the tree, read from each of those folders."""
    for base in bases:
        entries = view.children(base)
        if EVERYTHING in literals:
            yield base
        for literal in literals:
            first = literal.removeprefix("./").partition("/")[0]
            path = resolve(base, literal) if first == ".." or first in entries else None
            if path is not None and (found := present(view, path)) is not None:
                yield found
