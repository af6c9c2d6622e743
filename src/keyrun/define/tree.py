"""What definitions can see of the planned tree. Everything they look at is noted, to cache them by."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from keyrun.define.limits import MAX_FILE_SIZE
from keyrun.define.values import Invalid, decode, patterns, repository_path
from keyrun.model.errors import DefinitionError, did_you_mean
from keyrun.model.files import FOLDER, LINK, SUBMODULE, File, Node, Selection, join
from keyrun.model.ids import Digest, GitId, canonical_json, digest_of
from keyrun.model.task import Patterns
from keyrun.plan.inputs import Selector
from keyrun.source.files import SourceFiles
from keyrun.source.objects import Objects
from keyrun.toolchains import lock

if TYPE_CHECKING:
    from keyrun.define.analysing import Analysed
    from keyrun.define.analysis.view import Memory, View
    from keyrun.define.apart import Apart
    from keyrun.define.labels import Labels, Pinner

FOLDER_NAME = ".keyrun"

FileSets = dict[str, tuple[tuple[str, ...], tuple[tuple[str, str], ...]]]
"""By handle: the paths and the generated files that a rule found."""


class Surroundings(NamedTuple):
    """What the trees of one session share."""

    objects: Objects
    sources: SourceFiles
    cache: str
    memory: Callable[[], "Memory"]
    library_prefixes: tuple[str, ...] = ("",)
    """How the address of a rule library may start."""
    apart: Callable[[GitId], "Apart | None"] = lambda _: None
    """What analyses a tree that this process must not."""


class DefinitionsTree:
    def __init__(
        self,
        selector: Selector,
        surroundings: Surroundings,
        emitted: tuple[str, bytes] | None = None,
        pin: "Pinner | None" = None,
    ) -> None:
        """`emitted` is the path and content of a task's output, to evaluate in place of the repository's files."""
        self.files_seen: dict[str, Node | None] = {}
        self.globs_seen: dict[Patterns, Digest] = {}
        self.answers_seen: dict[tuple[str, str], Digest] = {}
        self.selector = selector
        self.root = selector.root
        self.emitted = emitted
        self._surroundings = surroundings
        self.has_own_pins = pin is not None
        self._pin = pin or self._pinned
        self._sets: dict[str, Any] = {}

    def entry_files(self) -> list[str]:
        if self.emitted:
            return [self.emitted[0]]
        names = self.selector.children(FOLDER_NAME)
        return [join(FOLDER_NAME, name) for name in sorted(names) if name.endswith(".star")]

    def entry_ids(self) -> list[tuple[str, object]]:
        if self.emitted:
            return [(self.emitted[0], digest_of(self.emitted[1]))]
        return [(path, self.selector.node(path)) for path in self.entry_files()]

    def file_sets(self) -> FileSets:
        return {handle: (found.paths, found.generated) for handle, found in self._sets.items()}

    @cached_property
    def view(self) -> "View":
        from keyrun.define.analysis.view import View

        return View(self.selector, self._surroundings.objects, self._surroundings.memory())

    def answer(self, question: str, about: str) -> Any:
        if question in ("inspect", "discover"):
            answer, self.answers_seen[question, about], sets = self._analyse(question, about)
            self._sets |= sets
            return answer
        if question == "read_file":
            return self.read_text(about)
        if question == "source":
            return self.source_of(about)
        if question == "load":
            return self._resolve_load(*json.loads(about))
        wanted = patterns(json.loads(about))
        paths = self.glob(wanted)
        self.globs_seen[wanted] = digest_of(canonical_json(paths))
        for path in paths:
            if path != path.encode(errors="replace").decode():
                raise Invalid(f"glob() matched {path!a}, whose name is not UTF-8", "Rename or exclude that file.")
        return paths

    def glob(self, wanted: Patterns) -> list[str]:
        return sorted(self._files(self.selector.select(wanted)[0]))

    def read_text(self, written: str) -> str:
        path = repository_path(written)
        node = self._node(path)
        if node is None:
            raise Invalid(f'"{path}" is not in the repository', self.suggest(path), "missing_file")
        if node[0] in (FOLDER, SUBMODULE, LINK):
            what = "a symbolic link" if node[0] == LINK else "a folder"
            raise Invalid(f'"{path}" is {what}', "Name the file itself.", "missing_file")
        data = b""
        for chunks in self._surroundings.sources.contents([File(path, *node)]):
            for chunk in chunks:
                if len(data := data + chunk) > MAX_FILE_SIZE:
                    return _decoded(data, path)
        return _decoded(data, path)

    def source_of(self, name: str) -> str:
        """Of a file that is evaluated."""
        if self.emitted and name == self.emitted[0]:
            return _decoded(self.emitted[1], name)
        return self._labels.read_text(name) if name.startswith("@") else self.read_text(name)

    def source_line(self, path: str, line: int | None) -> str | None:
        try:
            return self.source_of(path).split("\n")[line - 1][:200] if line else None
        except (Invalid, IndexError):
            return None

    def line_with(self, path: str, word: str) -> int | None:
        try:
            lines = enumerate(self.source_of(path).split("\n"), 1)
        except Invalid:
            return None
        return next((n for n, line in lines if re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", line)), None)

    def suggest(self, missing: str) -> str:
        """A next step for a path that the tree lacks."""
        folder, name = posixpath.split(missing)
        rest = ""
        while self.selector.node(folder) is None:
            rest = f"/{name}{rest}"
            folder, name = posixpath.split(folder)
        if (node := self.selector.node(folder)) and node[0] == LINK:
            return f'"{folder}" is a symbolic link, which is not followed. Name its target.'
        if node and node[0] == SUBMODULE:
            return f'"{folder}" is a submodule, which tasks can read and definitions cannot.'
        nearby = [join(folder, entry) + rest for entry in self.selector.children(folder)]
        advice = "Paths start at the repository's root, and ignored files are not in it."
        return did_you_mean(missing, filter(self.selector.node, nearby), advice)

    def _analyse(self, question: str, about: str) -> "Analysed":
        if apart := self._surroundings.apart(self.root):
            return apart.analyse(self.root, question, about, self._surroundings.memory())
        from keyrun.define.analysing import analyse

        return analyse(self.view, question, about)

    @cached_property
    def _labels(self) -> "Labels":
        from keyrun.define.labels import Labels

        return Labels(self._surroundings.cache, self._pin, self._surroundings.library_prefixes)

    @property
    def timings(self) -> Mapping[str, lock.Timings]:
        # While the lock is being written, the old one may be unreadable.
        return self._lock.timings if not self.has_own_pins and self._lock else {}

    @cached_property
    def _lock(self) -> lock.Lock | None:
        node = self._node(lock.PATH)
        return lock.parse(self._surroundings.objects.read(node[1])) if node else None

    def _pinned(self, url: str, revision: str) -> GitId:
        pins = self._lock.libraries if self._lock else {}
        if (url, revision) not in pins:
            message = f'{lock.PATH} does not pin "{revision}" of {url}'
            raise Invalid(message, f"Run `keyrun lock` and commit {lock.PATH}.", "lock_outdated")
        return pins[url, revision]

    def _node(self, path: str) -> Node | None:
        self.files_seen[path] = self.selector.node(path)
        return self.files_seen[path]

    def _resolve_load(self, loading: str, label: str) -> str:
        if label.startswith("@") or loading.startswith("@"):
            return self._labels.resolve(loading, label)
        if label.startswith("//"):
            places = [label[2:].replace(":", "/").lstrip("/")]
        else:
            places = [posixpath.normpath(posixpath.join(posixpath.dirname(loading), label.removeprefix(":")))]
            places += [] if label.startswith((":", "./", "../")) else [label]
        for place in map(repository_path, places):
            if self._node(place):
                return place
        raise Invalid(f'load("{label}"): no such file', self.suggest(places[0]), "missing_file")

    def _files(self, selection: Selection) -> Iterator[str]:
        pending = list(selection.items())
        while pending:
            path, (mode, git_id) = pending.pop()
            if mode == FOLDER:
                pending += [
                    (join(path, name), node) for name, node in self._surroundings.objects.entries(git_id).items()
                ]
            elif mode != SUBMODULE:
                yield path


def _decoded(data: bytes, path: str) -> str:
    """The error's place is where the file was asked for."""
    try:
        return decode(data, path)
    except DefinitionError as error:
        raise Invalid(error.message, error.hint, error.code) from None
