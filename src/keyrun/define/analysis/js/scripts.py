"""What a package's script runs, as far as its text shows."""

import fnmatch
import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from keyrun.define.analysis.js.sources import test_part
from keyrun.define.analysis.js.workspace import LOCKFILES, MANIFEST, package, relative
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import join

Command = tuple[str, ...]

_MANAGERS = ("npm", "pnpm", "yarn", "bun")
_WRAPPERS = ("cross-env", "env", "npx", "pnpx", "bunx", "exec", "time")
_BATCHES = ("npm-run-all", "npm-run-all2", "run-s", "run-p")
_ASSIGNMENT = re.compile(r"\w+=")
_FANS_OUT = re.compile(
    r"(?:turbo|lerna|nx|lage|wsrun|moon|rush)\b|yarn workspaces?\b"
    r"|(?:npm|pnpm|bun) (?:.* )?(?:-r|--recursive|-F|--filter|-ws|--workspaces?)(?:[ =]|$)|npm .* -w\b|npm -w\b"
)
_EXECUTES = re.compile(r" exec ")
_ELSEWHERE = re.compile(r" (?:--prefix|--dir|--cwd|-C)[ =](\S+)")
_BROWSER = re.compile(
    r"\b(?:playwright|cypress|karma|wdio|testcafe|nightwatch|wtr|web-test-runner|ng test)\b"
    r"|--browser\b|--project[ =]\S*(?:browser|e2e)"
)
_NEVER_ENDS = re.compile(
    r"(?:^| )(?:--watch(?:All)?(?:=true)?|nodemon|vitest (?:watch|dev))(?: |$)"
    r"|^(?:tsc|rollup|webpack|babel|vitest|mocha) (?:.* )?-w(?: |$)"
)
_WRITES = re.compile(r" --(?:fix|write|apply)(?: |$)|^prettier (?:.* )?-w(?: |$)")
_TAKES_VALUE = re.compile(
    r"-[cwt]|--(?:config|project|selectProjects|ignoreProjects|reporters?|environment|env|pool|mode|maxWorkers"
    r"|testTimeout|retry|exclude|outputFile|workspace)"
)
_SETS_UP_HOOKS = re.compile(
    r"husky|git-?hooks|lefthook|hookspath|only-allow|is-ci|patch-package|^(?:true|exit|echo)\b", re.I
)
_GENERATES = re.compile(r"(?:nux[it]|wxt) prepare|(?:svelte-kit|astro) sync|react-router typegen")
INSTALL_SCRIPTS = ("preinstall", "install", "postinstall", "prepublish", "preprepare", "prepare", "postprepare")


class Script(NamedTuple):
    names: frozenset[str]
    """It, and the scripts that it calls."""
    commands: tuple[Command, ...]
    """Of all those, without variables and wrappers such as npx."""
    text: str

    @property
    def fans_out(self) -> bool:
        return self._any(_FANS_OUT.match)

    @property
    def only_fans_out(self) -> bool:
        """Whether it does no more than start other packages' scripts."""
        others = (each for each in self.commands if not _FANS_OUT.match(" ".join(each)))
        return self.fans_out and not self._any(_EXECUTES.search) and all(each[0] in ("cd", "echo") for each in others)

    @property
    def needs_browser(self) -> bool:
        return self._any(_BROWSER.search)

    @property
    def watches(self) -> bool:
        return self._any(_NEVER_ENDS.search)

    @property
    def is_worth_running(self) -> bool:
        """Not a placeholder, and it ends."""
        return any(command[0] not in ("echo", "exit", "true", ":") for command in self.commands) and not self.watches

    @property
    def is_a_check(self) -> bool:
        """A linter that mends what it finds is none."""
        return self.is_worth_running and not self._any(_WRITES.search)

    @property
    def runner(self) -> str:
        """vitest or jest, if the script is one call of it that more arguments can be added to."""
        if len(self.commands) != 1 or len(self.names) != 1 or re.search(r"[|&;<>#`]|\$\(", self.text):
            return ""
        words = list(self.commands[0])
        while words[0] == "node" or (words[0].startswith("-") and len(words) > 1):
            words = words[1:] or [""]
        name = re.sub(r".*/|\.m?js$", "", words[0])
        rest = words[2:] if words[1:2] == ["run"] else words[1:]
        filters = [word for n, word in enumerate(rest) if word[:1] != "-" and not _TAKES_VALUE.fullmatch(rest[n - 1])]
        moves = any(re.match(r"-r$|--(?:root|dir|shard|testPathPattern|testRegex|testMatch)", word) for word in rest)
        return name if name in ("vitest", "jest") and not filters and not moves else ""

    def _any(self, test: Callable[[str], object]) -> bool:
        return any(test(" ".join(command)) for command in self.commands)


def script(view: View, folder: str, name: str) -> Script:
    """One that does nothing, if the package has none of that name."""
    return _script(view, folder, name) if name in package(view, folder).scripts else Script(frozenset(), (), "")


@query
def _script(view: View, folder: str, name: str) -> Script:
    scripts = package(view, folder).scripts
    names: list[str] = []

    def has_own_tasks(written: str) -> bool:
        other = resolve(folder, written)
        if other is None or other == folder or test_part(relative(other, folder)):
            return False
        is_project = view.is_file(join(other, MANIFEST)) and any(view.is_file(join(other, lock)) for lock in LOCKFILES)
        return is_project and ("test" in package(view, other).scripts or not name.startswith("test"))

    commands = tuple(_expanded(scripts, name, names, has_own_tasks))
    return Script(frozenset(names), commands, "\n".join(scripts[each] for each in names))


def delegate(view: View, folder: str, name: str, run_elsewhere: Collection[str]) -> str:
    """The script that does the work, where this one only calls that and others which have tasks of their own."""
    scripts = package(view, folder).scripts
    calls = [re.fullmatch(r"(?:npm|pnpm|yarn|bun) (?:run )?(\S+)", part.strip()) for part in scripts[name].split("&&")]
    called = [call[1] if call and call[1] in scripts else "" for call in calls]
    rest = [each for each in called if each not in run_elsewhere]
    has_hooks = f"pre{name}" in scripts or f"post{name}" in scripts
    return rest[0] if len(rest) == 1 and rest[0] and not has_hooks and scripts[name].strip() != "bun test" else name


class Preparation(NamedTuple):
    """What a package's own install scripts do. Installing runs none of them, as it has no sources."""

    generators: tuple[str, ...]
    patches: tuple[Command, ...]
    """The calls of patch-package."""
    unknown: tuple[str, ...]
    """Scripts that do something else."""


@query
def preparation(view: View, folder: str) -> Preparation:
    commands = {name: script(view, folder, name).commands for name in INSTALL_SCRIPTS}
    lines = {name: [" ".join(words) for words in listed] for name, listed in commands.items()}
    every = [line for listed in lines.values() for line in listed]
    return Preparation(
        tuple(dict.fromkeys(line for line in every if _GENERATES.fullmatch(line))),
        tuple(dict.fromkeys(words for listed in commands.values() for words in listed if words[0] == "patch-package")),
        tuple(
            name
            for name, listed in lines.items()
            if not all(_SETS_UP_HOOKS.search(line) or _GENERATES.fullmatch(line) for line in listed)
        ),
    )


def _expanded(
    scripts: Mapping[str, str], name: str, seen: list[str], has_own_tasks: Callable[[str], bool]
) -> Iterator[Command]:
    for each in (f"pre{name}", name, f"post{name}") if name in scripts else ():
        if each in scripts and each not in seen:
            seen.append(each)
            for command in _aimed(_commands(scripts[each]), has_own_tasks):
                called = _called(scripts, command)
                yield from (inner for other in called for inner in _expanded(scripts, other, seen, has_own_tasks))
                if not called or command[0] == "concurrently":
                    yield _unwrapped(command[1:]) if _runs_a_program(command) else command


def _aimed(commands: Iterable[Command], has_own_tasks: Callable[[str], bool]) -> Iterator[Command]:
    """Spells `cd server && npm test` and `npm --prefix server test` as calls of a member's script."""
    here = "."
    for command in commands:
        if command[0] == "cd":
            here = posixpath.join(here, command[-1])
        place = posixpath.join(here, *_ELSEWHERE.findall(" ".join(command)))
        is_aimed = command[0] in _MANAGERS and has_own_tasks(place)
        yield ("npm", "--workspace", place, *command[1:]) if is_aimed else command


def _runs_a_program(command: Command) -> bool:
    """As in `yarn jest`."""
    return command[0] in ("pnpm", "yarn") and len(command) > 1 and not _FANS_OUT.match(" ".join(command))


def _called(scripts: Mapping[str, str], command: Command) -> list[str]:
    words = [word for word in command[1:] if not word.startswith("-") and word not in ("run", "run-script")]
    if command[0] in _MANAGERS or command[:2] == ("node", "--run"):
        is_own = not _FANS_OUT.match(" ".join(command)) and command[:2] not in (("bun", "test"), ("bun", "build"))
        return [word for word in words[:1] if word in scripts and is_own]
    if command[0] in (*_BATCHES, "concurrently"):
        globs = [re.sub(r"^(?:npm|pnpm|yarn)(?::| run | )", "", word).partition(" ")[0] for word in words]
        return [name for glob in globs for name in scripts if fnmatch.fnmatchcase(name, glob)]
    return []


def _commands(text: str) -> Iterator[Command]:
    lexer = shlex.shlex(text.replace("\n", ";"), posix=True, punctuation_chars=";&|()")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = text.split()
    words: list[str] = []
    for token in [*tokens, ";"]:
        if token.strip(";&|()"):
            words.append(token)
        elif words:
            yield _unwrapped(tuple(words))
            words = []


def _unwrapped(command: Command) -> Command:
    while len(command) > 1 and (command[0] in _WRAPPERS or _ASSIGNMENT.match(command[0]) or command[0][0] == "-"):
        command = command[1:]
    return command
