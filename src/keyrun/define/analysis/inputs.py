"""Sets of inputs that an analysis found."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from keyrun.define.analysis.view import View, query
from keyrun.define.tree import FOLDER_NAME
from keyrun.model.files import FOLDER, LINK, SUBMODULE, is_within, join, parents


class FileSet(NamedTuple):
    """A rule gets a handle for it, to put in `inputs`. So the definitions stay cached when only its content changes."""

    paths: tuple[str, ...]
    """Files and whole folders. Those that the tree lacks are left out in silence."""
    generated: tuple[tuple[str, str], ...]
    """Paths and texts. They stand in place of any file of the tree."""


def file_set(view: View, paths: Iterable[str], generated: Mapping[str, str] | None = None) -> FileSet:
    """Adds what symbolic links among the paths lead to."""
    taken = set(paths)
    links = dict(_links(view))
    while reached := [link for link in links if _touches(link, taken)]:
        taken.update(links.pop(link) for link in reached)
        taken.update(reached)
    if "" in taken:  # the definitions are no input, or writing them down would change every key
        taken = set(view.children(""))
    taken.discard(FOLDER_NAME)
    return FileSet(tuple(sorted(taken)), tuple(sorted((generated or {}).items())))


def without(view: View, folder: str, unwanted: Collection[str]) -> Iterator[str]:
    """Paths that hold all of the folder but those files and folders."""
    split = {above for path in unwanted if path != folder and is_within(path, folder) for above in (*parents(path), "")}
    pending = [folder]
    while pending:
        path = pending.pop()
        if path not in split or view.mode(path) != FOLDER:
            yield path
        else:
            pending += [child for name in view.children(path) if (child := join(path, name)) not in unwanted]


def present(view: View, path: str) -> str | None:
    """The path if the tree has it, else the submodule or link that it may lie behind."""
    if view.mode(path):
        return path
    above = next((folder for folder in parents(path) if view.mode(folder)), None)
    return above if above and view.mode(above) in (SUBMODULE, LINK) else None


def upwards(folder: str) -> list[str]:
    """The folder and all above it, nearest first."""
    return [folder, *parents(folder), ""] if folder else [""]


def found_upwards(view: View, folder: str, *names: str) -> list[str]:
    """Files and folders with these names, in the folder or above it, nearest first."""
    return [path for above in upwards(folder) for name in names if view.mode(path := join(above, name))]


@query
def _links(view: View) -> Mapping[str, str]:
    targets = {path: view.link_target(path) for path, mode in view.files("").items() if mode == LINK}
    return {path: target for path, target in targets.items() if target is not None}


def _touches(link: str, taken: set[str]) -> bool:
    return not taken.isdisjoint(upwards(link))
