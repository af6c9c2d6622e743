"""From patterns to the files that they select, reading as few git trees as possible."""

import fnmatch
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache

from keyrun.model.files import (
    FILE,
    FOLDER,
    SUBMODULE,
    Node,
    Selection,
    TreeReader,
    is_within,
    join,
    parents,
    path_bytes,
)
from keyrun.model.ids import GitId
from keyrun.model.task import Patterns

MAX_BRACE_ALTERNATIVES = 256

Segments = tuple[str, ...]
"""What is left of a glob below some folder. Empty means everything there."""

_EVERYTHING: set[Segments] = {()}
_has_wildcard = re.compile(r"[*?\[]").search


def is_glob(pattern: str) -> bool:
    return "{" in pattern or _has_wildcard(pattern) is not None


@cache
def alternatives(glob: str) -> tuple[Segments, ...]:
    """Raises ValueError if the braces expand too far."""
    spellings = [glob]
    if "{" in glob:
        import bracex

        try:
            spellings += bracex.expand(glob, limit=MAX_BRACE_ALTERNATIVES)
        except (bracex.ExpansionLimitException, RecursionError):
            raise ValueError(f"its braces give more than {MAX_BRACE_ALTERNATIVES} alternatives") from None
    return tuple(_segments(spelling) for spelling in spellings)


def _segments(glob: str) -> Segments:
    parts = [part for part in glob.split("/") if part not in ("", ".")]
    # A folder means all below it, so `src/*` selects what `src` does without listing it.
    # The empty segment stands for "if this is a folder".
    if parts and parts[-1] in ("*", "**"):
        parts[-1] = ""
    return tuple(parts)


@cache
def _matcher(segment: str) -> Callable[[str], object]:
    # A name also matches itself, for folders such as `[id]`.
    wild = fnmatch.translate(segment.replace("[^", "[!"))
    return re.compile(f"{wild}|{re.escape(segment)}\\Z").match


@lru_cache(maxsize=1 << 16)
def blob_id(text: str, length: int) -> GitId:
    """The ID that git would give a generated file, in a repository whose IDs have that length."""
    return GitId((hashlib.sha1 if length == 40 else hashlib.sha256)(blob_object(text)).hexdigest())


def blob_object(text: str) -> bytes:
    data = path_bytes(text)
    return b"blob %d\0%b" % (len(data), data)


def folders_read(patterns: Patterns) -> Iterator[str]:
    """Folders that `select` is sure to list, so that they can be fetched together."""
    for path in patterns.paths:
        yield path.rpartition("/")[0]
    for glob in patterns.globs:
        folder = glob.rpartition("/")[0]
        if not is_glob(folder):
            yield folder.rpartition("/")[0]


class Selector:
    """Selects from one tree. A folder that is taken whole costs one ID.

    A pattern that could reach into a submodule takes all of it, so that a key never depends on
    whether the submodule has been fetched.
    """

    def __init__(self, trees: TreeReader, root: GitId) -> None:
        self.root = root
        self._trees = trees
        self._nodes: dict[str, Node | None] = {"": (FOLDER, root)}
        self._matches: dict[tuple[str, tuple[str, ...]], Selection] = {}

    def node(self, path: str) -> Node | None:
        if path not in self._nodes:
            folder, _, name = path.rpartition("/")
            is_reached = folder in self._nodes or self._reaches(folder)
            self._nodes[path] = self.children(folder).get(name) if is_reached else None
        return self._nodes[path]

    def _reaches(self, folder: str) -> bool:
        """From the top, so that a path of any depth needs no recursion."""
        return all(self.node(folder[: slash.start()]) for slash in re.finditer("/", folder))

    def children(self, folder: str) -> Mapping[str, Node]:
        node = self.node(folder)
        return self._trees.entries(node[1]) if node and node[0] == FOLDER else {}

    def select(self, patterns: Patterns) -> tuple[Selection, list[str]]:
        """Returns the selection, and the paths and globs that added nothing to it."""
        selection: Selection = {}
        unmatched = []
        for path in patterns.paths:
            found = self._exclude(self._take(path), patterns.excludes)
            if not found:
                unmatched.append(path)
            selection.update(found)
        for glob in patterns.globs:
            found = self._glob(glob, patterns.excludes)
            if not found:
                unmatched.append(glob)
            selection.update(found)
        for path in patterns.found:
            selection.update(self._exclude(self._take(path), patterns.excludes))
        selection = self._fewest_entries(selection)
        if patterns.found and "" in selection:
            selection = dict(self.children(""))  # as it will be once there are definitions beside these files
        for path, text in patterns.generated:
            self._make_room(selection, path)
            selection[path] = FILE, blob_id(text, len(self.root))
        return selection, unmatched

    def _make_room(self, selection: Selection, path: str) -> None:
        """Takes apart whatever the selection holds at the path, above it or below it."""
        for above in ("", *reversed(list(parents(path)))):
            if selection.pop(above, None):
                selection.update((join(above, name), node) for name, node in self.children(above).items())
        if (node := self.node(path)) and node[0] == FOLDER:
            for below in [taken for taken in selection if is_within(taken, path)]:
                del selection[below]

    def _take(self, path: str) -> Selection:
        if node := self.node(path):
            return {path: node}
        while (node := self.node(path)) is None:
            path = path.rpartition("/")[0]
        return {path: node} if node[0] == SUBMODULE else {}

    def _glob(self, glob: str, excludes: tuple[str, ...]) -> Selection:
        folder, _, last = glob.rpartition("/")
        if last in ("*", "**") and not excludes and not is_glob(folder):
            found = self._take(folder)
            return found if all(mode in (FOLDER, SUBMODULE) for mode, _ in found.values()) else {}
        if (glob, excludes) not in self._matches:
            found = {}
            root = self._nodes[""]
            assert root is not None
            self._walk("", root, set(alternatives(glob)), _exclusions(excludes), found)
            self._matches[glob, excludes] = found
        return self._matches[glob, excludes]

    def _exclude(self, taken: Selection, excludes: tuple[str, ...]) -> Selection:
        if not excludes:
            return taken
        found: Selection = {}
        for path, node in taken.items():
            unwanted = _exclusions(excludes)
            for name in path.split("/") if path else ():
                unwanted = _EVERYTHING if _covers(unwanted, True) else _step(_open(unwanted), name)
            self._walk(path, node, _EVERYTHING, unwanted, found)
        return found

    def _walk(self, path: str, node: Node, wanted: set[Segments], unwanted: set[Segments], found: Selection) -> None:
        pending = [(path, node, wanted, unwanted)]
        while pending:
            path, node, wanted, unwanted = pending.pop()
            mode = node[0]
            has_children = mode in (FOLDER, SUBMODULE)
            if _covers(unwanted, has_children):
                continue
            whole = _covers(wanted, has_children)
            if mode == SUBMODULE or (whole and not (mode == FOLDER and unwanted)):
                found[path] = node
            elif mode == FOLDER:
                entries = self._trees.entries(node[1])
                wanted, unwanted = _open(wanted), _open(unwanted)
                for name in entries if whole else _candidates(wanted, entries):
                    if below := _EVERYTHING if whole else _step(wanted, name):
                        pending.append((join(path, name), entries[name], below, _step(unwanted, name)))

    def _fewest_entries(self, selection: Selection) -> Selection:
        """One spelling for each set of files, so that rewriting a pattern changes no key."""
        by_folder: dict[str, list[str]] = {}
        if "" in selection:
            return {"": selection[""]}
        for path in selection:
            by_folder.setdefault(path.rpartition("/")[0], []).append(path)
        for folder in list(by_folder):
            above = folder
            while above and above not in selection:
                above = above.rpartition("/")[0]
            if above:
                for path in by_folder.pop(folder):
                    del selection[path]
        pending = list(by_folder)
        while pending:
            folder = pending.pop()
            paths = by_folder.get(folder)
            if paths and len(paths) == len(self.children(folder)) and (node := self.node(folder)):
                for path in by_folder.pop(folder):
                    del selection[path]
                selection[folder] = node
                if folder:
                    pending.append(folder.rpartition("/")[0])
                    by_folder.setdefault(pending[-1], []).append(folder)
        return selection


def _exclusions(excludes: tuple[str, ...]) -> set[Segments]:
    return {segments for exclude in excludes for segments in alternatives(exclude)}


def _covers(globs: set[Segments], is_folder: bool) -> bool:
    return () in globs or (is_folder and ("",) in _open(globs))


def _open(globs: set[Segments]) -> set[Segments]:
    """Adds the readings in which a leading `**` stands for no folder at all."""
    opened = set(globs)
    for segments in globs:
        while segments and segments[0] == "**":
            segments = segments[1:]
            opened.add(segments)
    return opened


def _step(globs: set[Segments], name: str) -> set[Segments]:
    """What is left of the globs below the entry with this name."""
    below = set()
    for segments in globs:
        head = segments[0]
        if head == "**":
            below.add(segments)
        elif head == name or (_has_wildcard(head) and _matcher(head)(name)):
            below.add(segments[1:])
    return below


def _candidates(globs: set[Segments], entries: Mapping[str, Node]) -> Iterable[str]:
    heads = {segments[0] for segments in globs}
    if any(_has_wildcard(head) for head in heads):
        return entries
    return [head for head in heads if head in entries]
