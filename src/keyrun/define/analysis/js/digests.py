"""What a folder's sources say, less all that names nothing. Most edits leave this as it was, and so stop here."""

from collections.abc import Iterable, Mapping

from keyrun.define.analysis.js.parts import BUILT_FOLDERS, SOURCES, dependency_names, layout, outside
from keyrun.define.analysis.js.sources import SUFFIXES, Source, scan
from keyrun.define.analysis.js.workspace import workspace
from keyrun.define.analysis.view import View, folder_query, query


@query
def of_package(view: View, root: str, kind: str, folder: str) -> Mapping[str, Source]:
    """By folder, for the package's sources or its tests."""
    return _by_folder(view, root, _files_of_package(view, root, kind, folder))


@query
def of_path(view: View, root: str, path: str) -> Mapping[str, Source]:
    return _by_folder(view, root, _grouped(_scannable(view, path) if view.is_folder(path) else [path]))


@query
def _files_of_package(view: View, root: str, kind: str, folder: str) -> Mapping[str, tuple[str, ...]]:
    tests, others = layout(view, root, folder)
    files = outside(_scannable(view, folder), others)
    sources = outside(files, tests)
    return _grouped(sources if kind == SOURCES else sorted({*files}.difference(sources)))


@folder_query
def _scannable(view: View, folder: str) -> tuple[str, ...]:
    return tuple(path for path in view.files(folder) if path.endswith(SUFFIXES))


def _grouped(paths: Iterable[str]) -> Mapping[str, tuple[str, ...]]:
    found: dict[str, list[str]] = {}
    for path in paths:
        found.setdefault(path.rpartition("/")[0], []).append(path)
    return {folder: tuple(listed) for folder, listed in found.items()}


def _by_folder(view: View, root: str, files: Mapping[str, tuple[str, ...]]) -> Mapping[str, Source]:
    return {folder: _digest(view, root, folder, paths) for folder, paths in files.items()}


@query
def _digest(view: View, root: str, folder: str, paths: tuple[str, ...]) -> Source:
    scanned = view.scanned(folder, SUFFIXES, scan)
    files = [Source._make(scanned[path]) for path in paths if path in scanned]
    bases = {folder, workspace(view, root).owner(folder), root}
    starts = {".", "..", "*.md"}.union(BUILT_FOLDERS, *map(view.children, bases))
    literals = frozenset().union(*(file.literals for file in files))
    return Source(
        frozenset().union(*(file.imports for file in files)),
        frozenset().union(*(dependency_names(view, root) & file.names for file in files)),
        frozenset(literal for literal in literals if literal.partition("/")[0] in starts),
        frozenset().union(*(file.programs for file in files)),
        any(file.spawns for file in files),
    )
