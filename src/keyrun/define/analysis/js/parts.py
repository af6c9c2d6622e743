"""The parts that a workspace's files fall into."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from keyrun.define.analysis import mentions
from keyrun.define.analysis.js import tools
from keyrun.define.analysis.js.sources import test_part
from keyrun.define.analysis.js.workspace import LOCKFILES, MANIFEST, PNPM_SETTINGS, packages, relative, workspace
from keyrun.define.analysis.view import View, query
from keyrun.model.files import is_within, join

Part = tuple[str, str]
"""A kind and a path."""
SOURCES, TESTS = "sources", "tests"
"""Of the package in that folder."""
PATH, CONFIG, TSCONFIG = "path", "config", "tsconfig"
BUILT = "built"
"""What building that package writes. It stands for no files of the tree."""

REFERENCED = "referenced"
"""A package that `tsc --build` compiles on the way, with any tests that its tsconfig file takes."""
ALIASED = "aliased"
"""A package that is imported by a name which an alias leads into its sources, and cannot be loaded in any other way."""

BUILT_FOLDERS = frozenset(("dist", "lib", "build", "out", "esm", "cjs"))
FOR_INSTALLING = (MANIFEST, PNPM_SETTINGS, *LOCKFILES, ".yarn", "patches", ".changeset", ".husky")


class Facts(NamedTuple):
    paths: tuple[str, ...]
    uses: frozenset[Part]
    names: frozenset[str]
    """Of the workspace's dependencies and of known tools, those that it names."""
    imported: frozenset[str]
    """Other people's packages that it imports, whether or not a manifest lists them."""
    programs: frozenset[str]
    spawns: bool


@query
def dependency_names(view: View, root: str) -> frozenset[str]:
    listed = packages(view, root).values()
    return tools.TOOLS.union(*(each.needs | each.develops_with for each in listed))


@query
def folders_by_name(view: View, root: str) -> Mapping[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for folder, each in packages(view, root).items():
        found[each.name] = (*found.get(each.name, ()), folder)
    return found


@query
def layout(view: View, root: str, folder: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A package's tests, and all else in its folder that is not its sources."""
    inner = [member for member in workspace(view, root).members if member != folder and is_within(member, folder)]
    files = outside(view.files(folder), inner)
    tests = {join(folder, part) for path in files if (part := test_part(relative(path, folder)))}
    names = (name for name in view.children(folder) if name in FOR_INSTALLING or tools.configured_tool(name))
    return tuple(sorted(tests)), (
        *inner,
        *(join(folder, name) for name in names),
        *mentions.paperwork(view, folder, ()),
    )


def outside(paths: Iterable[str], places: Iterable[str]) -> list[str]:
    starts = tuple(f"{place}/" for place in places)
    return [path for path in paths if not f"{path}/".startswith(starts)]
