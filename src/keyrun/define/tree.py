"""What definitions can see of the planned tree. Everything they look at is noted, to cache them by."""

import io
import json
import posixpath
from collections.abc import Iterator

from keyrun.define.limits import MAX_FILE_SIZE
from keyrun.define.values import Invalid, patterns, repository_path
from keyrun.model.errors import did_you_mean
from keyrun.model.files import FOLDER, LINK, SUBMODULE, File, Node, Selection, join
from keyrun.model.ids import Digest, canonical_json, digest_of
from keyrun.model.task import Patterns
from keyrun.model.units import format_size
from keyrun.plan.inputs import Selector
from keyrun.source.files import SourceFiles
from keyrun.source.objects import Objects

FOLDER_NAME = ".keyrun"


class DefinitionsTree:
    def __init__(self, selector: Selector, objects: Objects, sources: SourceFiles) -> None:
        self.files_seen: dict[str, Node | None] = {}
        self.globs_seen: dict[Patterns, Digest] = {}
        self._selector = selector
        self._objects = objects
        self._sources = sources

    def entry_files(self) -> list[str]:
        names = self._selector.children(FOLDER_NAME)
        return [join(FOLDER_NAME, name) for name in sorted(names) if name.endswith(".star")]

    def answer(self, question: str, about: str) -> object:
        if question == "read_file":
            return self.read_text(about)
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
        return sorted(self._files(self._selector.select(wanted)[0]))

    def read_text(self, written: str) -> str:
        path = repository_path(written)
        node = self._node(path)
        if node is None:
            raise Invalid(f'"{path}" is not in the repository', self.suggest(path), "missing_file")
        if node[0] in (FOLDER, SUBMODULE, LINK):
            what = "a symbolic link" if node[0] == LINK else "a folder"
            raise Invalid(f'"{path}" is {what}', "Name the file itself.", "missing_file")
        data = b""
        for chunks in self._sources.contents([File(path, *node)]):
            for chunk in chunks:
                if len(data := data + chunk) > MAX_FILE_SIZE:
                    message = f'"{path}" is larger than {format_size(MAX_FILE_SIZE)}'
                    raise Invalid(message, "Read it in a task instead.", "limit")
        try:
            return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise Invalid(f'"{path}" is not UTF-8 text (line {line})', "Save it as UTF-8.", "not_utf8") from None

    def source_line(self, path: str, line: int) -> str | None:
        try:
            return self.read_text(path).split("\n")[line - 1][:200]
        except (Invalid, IndexError):
            return None

    def suggest(self, missing: str) -> str:
        """A next step for a path that the tree lacks."""
        folder, name = posixpath.split(missing)
        rest = ""
        while self._selector.node(folder) is None:
            rest = f"/{name}{rest}"
            folder, name = posixpath.split(folder)
        if (node := self._selector.node(folder)) and node[0] == LINK:
            return f'"{folder}" is a symbolic link, which is not followed. Name its target.'
        if node and node[0] == SUBMODULE:
            return f'"{folder}" is a submodule, which tasks can read and definitions cannot.'
        nearby = [join(folder, entry) + rest for entry in self._selector.children(folder)]
        advice = "Paths start at the repository's root, and ignored files are not in it."
        return did_you_mean(missing, filter(self._selector.node, nearby), advice)

    def _node(self, path: str) -> Node | None:
        self.files_seen[path] = self._selector.node(path)
        return self.files_seen[path]

    def _resolve_load(self, loading: str, label: str) -> str:
        if label.startswith("@"):
            hint = 'Load the repository\'s own files, as in load("//tools/rules.star", "rule").'
            raise Invalid(f'load("{label}"): this version of keyrun has no rule libraries', hint, "missing_file")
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
                pending += [(join(path, name), node) for name, node in self._objects.entries(git_id).items()]
            elif mode != SUBMODULE:
                yield path
