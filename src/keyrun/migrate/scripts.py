"""Following a command into the repository's own scripts, Makefiles and package.json files."""

import itertools
import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from keyrun.define.analysis.view import View
from keyrun.migrate import shell
from keyrun.migrate.shell import Command
from keyrun.model.errors import DefinitionError, Location

MANAGERS = ("npm", "pnpm", "yarn", "bun")

_INTERPRETERS = ("bash", "sh", "source", ".", "python", "node", "ruby", "tsx")
_IS_SHELL = re.compile(r"#!.*\b(?:ba|da|z)?sh\b")
_RULE = re.compile(r"([^\s:=#][^:=#]*)::?(?!=)([^#;]*)")
_ASSIGNMENT = re.compile(r"(?m)^(?:export +)?(\w+) *[:?+]*= *(.*)")
_WORKSPACE = re.compile(r"^\$\{?GITHUB_WORKSPACE\}?/|^/workspace/")


class Reached(NamedTuple):
    command: Command
    at: Location


class Walk:
    """Each script is followed once."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._seen: set[tuple[str, str]] = set()
        self.files: dict[str, bool] = {}
        """Those that were reached, and whether their commands could be read."""
        self.texts: list[tuple[Location, str]] = []
        """The shell that was found in them."""

    def below(self, script: str, workdir: str) -> list[Reached]:
        """What the script calls, at any depth, without its own commands."""
        found: list[Reached] = []
        waiting = [(script, workdir)]
        while waiting:
            text, folder = waiting.pop(0)
            for command in shell.commands(text):
                if command.program == "cd" and command.arguments and self._folder(folder, command.arguments[0]):
                    folder = self._path(folder, command.arguments[0])
                for at, inner, start in self._called(command, folder):
                    self.texts.append((at, inner))
                    found += [Reached(c, Location(at.path, (at.line or 1) + c.row)) for c in shell.commands(inner)]
                    waiting.append((inner, start))
        return found

    def _called(self, command: Command, folder: str) -> Iterator[tuple[Location, str, str]]:
        operands = [word for word in command.arguments if not word.startswith("-")]
        if command.program == "make":
            yield from self._make(command.arguments, folder)
        elif command.program in MANAGERS and (name := script_name(command)):
            yield from self._package(self._path(folder, "package.json"), name, folder)
        elif command.program in _INTERPRETERS or "/" in command.words[0]:
            written = operands[0] if command.program in _INTERPRETERS and operands else command.words[0]
            # A script often names its neighbours from its own folder, through a variable.
            places = [self._path(folder, written), self._path(folder, re.sub(r"^\$\S*?/", "", written))]
            places += [
                posixpath.join(posixpath.dirname(f), written.rpartition("/")[2]) for f in self.files if "$" in written
            ]
            for path in list(filter(self._is_file, places))[:1]:
                if self._is_new(path, ""):
                    text = self._read(path)
                    is_shell = (
                        bool(_IS_SHELL.match(text))
                        or path.endswith((".sh", ".bash"))
                        or command.program in _INTERPRETERS[:4]
                    )
                    self.files[path] = is_shell
                    yield from [(Location(path, 1), text, folder)] * is_shell

    def _package(self, path: str, name: str, folder: str) -> Iterator[tuple[Location, str, str]]:
        scripts = package_scripts(self._view, path)
        for each in (f"pre{name}", name, f"post{name}"):
            if each in scripts and self._is_new(path, each):
                self.files[path], text = True, self._read(path)
                start = text.find(json.dumps(each, ensure_ascii=False), max(0, text.find('"scripts"')))
                yield Location(path, text.count("\n", 0, max(0, start)) + 1), scripts[each], folder

    def _make(self, arguments: tuple[str, ...], folder: str) -> Iterator[tuple[Location, str, str]]:
        given = dict(itertools.pairwise(arguments))
        folder = self._path(folder, given.get("-C", "."))
        names = [given["-f"]] if "-f" in given else ["GNUmakefile", "makefile", "Makefile"]
        if not (path := next(filter(self._is_file, (self._path(folder, name) for name in names)), None)):
            return
        self.files[path], text = True, self._read(path)
        rules, variables = _rules(text), {"MAKE": "make"} | dict(_ASSIGNMENT.findall(text))
        targets = [word for word in arguments if word in rules] or [name for name in rules if name[0] != "."][:1]
        for number, line in enumerate(text.split("\n"), 1):
            if not line.startswith(("\t", "#")) and "$(shell " in line and self._is_new(path, f"line {number}"):
                yield Location(path, number), _as_shell(line.partition("=")[2], {}).join(('x="', '"')), folder
        for target in targets:
            if target in rules and self._is_new(path, target):
                needed, recipe = rules[target]
                targets += needed
                yield from ((Location(path, number), _as_shell(line, variables), folder) for number, line in recipe)

    def _is_new(self, path: str, part: str) -> bool:
        is_new = (path, part) not in self._seen
        self._seen.add((path, part))
        return is_new

    def _path(self, folder: str, written: str) -> str:
        rooted = _WORKSPACE.sub("", written)
        return posixpath.normpath(posixpath.join(folder if rooted == written else "", rooted))

    def _is_file(self, path: str) -> bool:
        return not path.startswith(("/", "..")) and self._view.is_file(path)

    def _folder(self, folder: str, written: str) -> bool:
        path = self._path(folder, written)
        return path == "." or (not path.startswith(("/", "..")) and self._view.is_folder(path))

    def _read(self, path: str) -> str:
        return read(self._view, path)


def read(view: View, path: str) -> str:
    """Empty for what is missing or is no text, such as a committed program."""
    with suppress(DefinitionError):
        return view.text(path) if view.is_file(path) else ""
    return ""


def package_scripts(view: View, path: str) -> dict[str, str]:
    with suppress(ValueError, AttributeError):
        return {
            name: text
            for name, text in json.loads(read(view, path)).get("scripts", {}).items()
            if isinstance(text, str)
        }
    return {}


def script_name(command: Command) -> str | None:
    """Of a package.json, if a package manager's command may name one."""
    operands = [word for word in command.arguments if not word.startswith("-")]
    if operands[:1] in (["run"], ["run-script"]):
        return operands[1] if len(operands) > 1 else None
    is_script = operands and (
        operands[0] in ("test", "start") if command.program == "npm" else command.program != "bun"
    )
    return operands[0] if is_script else None


def _rules(text: str) -> dict[str, tuple[list[str], list[tuple[int, str]]]]:
    """By target: what it needs, and its recipe's lines."""
    rules: dict[str, tuple[list[str], list[tuple[int, str]]]] = {}
    recipe: list[tuple[int, str]] = []
    is_continued = False
    for number, line in enumerate(text.split("\n"), 1):
        if is_continued and recipe:
            recipe[-1] = recipe[-1][0], f"{recipe[-1][1]}\n{line}"
        elif line.startswith("\t"):
            recipe.append((number, line.lstrip("\t @+-")))
        elif rule := _RULE.match(line):
            recipe = []
            for target in rule[1].split():
                rules[target] = [*rules.get(target, ([], []))[0], *rule[2].split()], recipe
        is_continued = line.endswith("\\") and (is_continued or line.startswith("\t"))
    return rules


def _as_shell(line: str, variables: dict[str, str]) -> str:
    """Only a variable that is one plain word, such as a program's name, is filled in."""

    def filled(found: re.Match[str]) -> str:
        value = variables.get(found[1], "").strip()
        return value if re.fullmatch(r"[\w./-]+", value) else f"${{{found[1]}}}"

    return re.sub(r"(?<!\$)\$[({](\w+)[)}]", filled, line).replace("$(shell ", "$(").replace("$$", "$")
