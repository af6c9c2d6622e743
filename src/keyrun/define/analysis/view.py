"""A git tree as rules and discovery read it, with every answer cached by what it was made from.

A `@query` is a function of a View and hashable arguments. It runs again for another tree only if
something that it asked has a different answer there, so it must read the tree through the View
alone, and nobody may change what it returns.
"""

import functools
import posixpath
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from keyrun.define.values import decode
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.files import EXECUTABLE, FILE, FOLDER, LINK, Node, join, path_text
from keyrun.model.ids import GitId
from keyrun.plan.inputs import Selector
from keyrun.source.objects import Objects

P = ParamSpec("P")
T = TypeVar("T")

_Call = tuple[Callable[..., Any], tuple[Hashable, ...]]
_FAILED = object()
_MAX_LINKS = 40


class Memory:
    """What outlives one tree."""

    def __init__(self, scans: dict[tuple[str, GitId], Any]) -> None:
        self.scans = scans
        """By scanner and blob. These are kept between runs too."""
        self.scans_used: set[tuple[str, GitId]] = set()
        self.answers: dict[_Call, tuple[Any, Any]] = {}
        """The latest answer to each call, with the grounds on which it still holds."""
        self.replies: dict[str, Any] = {}
        """The latest answer to each question of a rule, as it was handed over."""


def query(function: Callable[Concatenate["View", P], T]) -> Callable[Concatenate["View", P], T]:
    def checked(view: "View", *args: Any) -> Any:
        return view.reuse_or_run(function, args)

    return _recorded(function, checked)


def folder_query(function: Callable[Concatenate["View", P], T]) -> Callable[Concatenate["View", P], T]:
    """A query that reads nothing outside the path that is its first argument: one ID then says if it still holds."""

    def checked(view: "View", *args: Any) -> Any:
        return view.reuse_by_id(function, args)

    return _recorded(function, checked)


def _recorded(function: Callable[..., T], checked: Callable[..., Any]) -> Callable[..., T]:
    @functools.wraps(function)
    def call(view: "View", *args: Hashable) -> Any:
        return view.ask(checked, args)

    return call


class View:
    def __init__(self, selector: Selector, objects: Objects, memory: Memory) -> None:
        self._selector = selector
        self._objects = objects
        self.memory = memory
        self._known: dict[_Call, Any] = {}
        self._asked: dict[_Call, Any] = {}

    def mode(self, path: str) -> str | None:
        """None if the tree has no such path."""
        mode: str | None = self.ask(View._mode, (path,))
        return mode

    def is_file(self, path: str) -> bool:
        """Follows a link."""
        return self.mode(self.followed(path)) in (FILE, EXECUTABLE)

    def is_folder(self, path: str) -> bool:
        return self.mode(path) == FOLDER

    @folder_query
    def children(self, folder: str) -> Mapping[str, str]:
        """Modes by name. Empty for what is not a folder."""
        return {name: mode for name, (mode, _) in self._selector.children(folder).items()}

    @folder_query
    def files(self, folder: str) -> Mapping[str, str]:
        """Modes by path, of everything below the folder that is not a folder."""
        found: dict[str, str] = {}
        entries = self._selector.children(folder)
        self._objects.load_trees(git_id for mode, git_id in entries.values() if mode == FOLDER)
        for name, (mode, _) in entries.items():
            found |= self.files(join(folder, name)) if mode == FOLDER else {join(folder, name): mode}
        return found

    @folder_query
    def link_target(self, path: str) -> str | None:
        """From the root. None if the link leaves the repository."""
        node = self._selector.node(path)
        return resolve(posixpath.dirname(path), path_text(self._objects.read(node[1]))) if node else None

    def followed(self, path: str) -> str:
        for _ in range(_MAX_LINKS):
            if self.mode(path) != LINK or (target := self.link_target(path)) is None:
                break
            path = target
        return path

    def text(self, path: str) -> str:
        """UTF-8, with no byte order mark and with "\\n" line endings. Follows a link."""
        return self.parsed(path, _as_it_is)

    def parsed(self, path: str, parser: Callable[[str, str], T]) -> T:
        """`parser` is a module-level function of the file's text and its path. Follows a link."""
        parsed: T = self._parsed(self.followed(path), parser)
        return parsed

    @folder_query
    def scanned(self, folder: str, suffixes: tuple[str, ...], scanner: Callable[[str], Any]) -> Mapping[str, Any]:
        """By path: what `scanner` makes of the text of each file directly in the folder that ends in such a suffix.

        The scanner is a module-level function that never fails, and returns only what marshal can store.
        """
        entries = self._selector.children(folder).items()
        nodes = {join(folder, name): node for name, node in entries if name.endswith(suffixes)}
        return self._scan({path: node for path, node in nodes.items() if node[0] in (FILE, EXECUTABLE)}, scanner)

    @folder_query
    def scanned_below(self, folder: str, suffixes: tuple[str, ...], scanner: Callable[[str], Any]) -> Mapping[str, Any]:
        """Like `scanned`, at any depth."""
        found = dict(self.scanned(folder, suffixes, scanner))
        for name, mode in self.children(folder).items():
            if mode == FOLDER:
                found |= self.scanned_below(join(folder, name), suffixes, scanner)
        return found

    def ask(self, function: Callable[..., Any], args: tuple[Hashable, ...]) -> Any:
        call = (function, args)
        try:
            answer = self._known[call]
        except KeyError:
            asker, self._asked = self._asked, {}
            try:
                answer = self._known[call] = function(self, *args)
            except DefinitionError:
                asker[call] = _FAILED  # whoever gets over the error must ask again next time
                raise
            finally:
                self._asked = asker
        self._asked[call] = answer
        return answer

    def reuse_or_run(self, function: Callable[..., Any], args: tuple[Hashable, ...]) -> Any:
        earlier = self.memory.answers.get((function, args))
        if earlier and self._holds(earlier[1]):
            return earlier[0]
        self._asked = {}
        return self._keep((function, args), function(self, *args), self._asked)

    def reuse_by_id(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        earlier, node = self.memory.answers.get((function, args)), self._selector.node(args[0])
        if earlier and earlier[1] == node:
            return earlier[0]
        return self._keep((function, args), function(self, *args), node)

    def _holds(self, grounds: Mapping[_Call, Any]) -> bool:
        known = self._known.get
        try:
            for call, then in grounds.items():
                if known(call, self) is not then and (now := self.ask(*call)) is not then and now != then:
                    return False
        except DefinitionError:
            return False
        return True

    def _keep(self, call: _Call, answer: Any, grounds: object) -> Any:
        earlier = self.memory.answers.get(call)
        if earlier and earlier[0] == answer:
            answer = earlier[0]  # so that whoever asked can tell by identity
        self.memory.answers[call] = answer, grounds
        return answer

    def _mode(self, path: str) -> str | None:
        node = self._selector.node(path)
        return node[0] if node else None

    @folder_query
    def _parsed(self, path: str, parser: Callable[[str, str], Any]) -> Any:
        node = self._selector.node(path)
        if node is None or node[0] not in (FILE, EXECUTABLE):
            raise DefinitionError("missing_file", f'there is no file "{path}"', "Check the path.", Location(path))
        return parser(decode(self._objects.read(node[1]), path), path)

    def _scan(self, nodes: Mapping[str, Node], scanner: Callable[[str], Any]) -> dict[str, Any]:
        scans, name = self.memory.scans, f"{scanner.__module__}.{scanner.__name__}"
        unread = list({git_id for _, git_id in nodes.values() if (name, git_id) not in scans})
        for git_id, data in zip(unread, self._objects.read_all(unread), strict=True):
            scans[name, git_id] = scanner(data.decode("utf-8-sig", "replace"))
        self.memory.scans_used.update((name, git_id) for _, git_id in nodes.values())
        return {path: scans[name, git_id] for path, (_, git_id) in nodes.items()}


def resolve(folder: str, relative: str) -> str | None:
    """The path from the root, or None if it leaves the repository."""
    path = posixpath.normpath(posixpath.join(folder, relative))
    return None if path.startswith(("/", "../")) or path == ".." else "" if path == "." else path


def _as_it_is(text: str, path: str) -> str:
    return text
