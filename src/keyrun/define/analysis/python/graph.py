"""From one project to all that its environment holds: projects of the repository, and other people's packages."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.python import choice as python_choice
from keyrun.define.analysis.python import files as python_files
from keyrun.define.analysis.python import uv
from keyrun.define.analysis.python.layout import MANIFESTS, members, modules, providers, workspace_root
from keyrun.define.analysis.python.locks import lock_of
from keyrun.define.analysis.python.manifests import ASIDE, Needs, project, pyproject, table
from keyrun.define.analysis.python.markers import is_for_other_systems
from keyrun.define.analysis.python.needs import Need, both, canonical, listed_in
from keyrun.define.analysis.python.suites import settings
from keyrun.define.analysis.view import View, query
from keyrun.model.files import join

_DISTRIBUTIONS = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "git": "gitpython",
    "jwt": "pyjwt",
    "openssl": "pyopenssl",
    "pil": "pillow",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


class Request(NamedTuple):
    folder: str
    by_hand: tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]] | None = None
    """Groups, extras and requirements files. None to choose what the tests need."""
    packages: tuple[str, ...] = ()
    with_pytest: bool = False


class Graph(NamedTuple):
    choice: python_choice.Choice
    projects: dict[str, tuple[str, ...]]
    """By folder, with the extras that are wanted of each. The one that was asked about is first."""
    needs: Needs
    unlisted: Needs
    """What is added because the tests need it. No manifest says so."""


@query
def graph(view: View, request: Request) -> Graph:
    folder, lock = request.folder, lock_of(view, request.folder)
    if request.by_hand is None:
        choice = python_choice.for_tests(view, folder, lock is not None)
        choice = choice._replace(extras=(*choice.extras, *_extras_under_test(view, folder)))
    else:
        choice = python_choice.by_hand(view, folder, *request.by_hand)
    walk = _Walk(view, folder, choice.needs)
    walk.enter(folder, choice.extras, "")
    walk.follow(folder, choice.needs, "")
    unlisted = walk.follow(folder, python_choice.packages(request.packages, folder), "", keep=False)
    if request.by_hand is None:
        walk.follow(workspace_root(view, folder), _from_the_root(view, folder, lock is not None), "")
        walk.follow(folder, list(_imported(view, folder, walk, request.with_pytest)), "")
    if request.with_pytest and "pytest" not in walk.names() | {each.name for each in unlisted}:
        unlisted += [Need("pytest")]
    if isinstance(lock, uv.Lock):
        for other in sorted(uv.projects_behind(lock, [*walk.needs, *unlisted]) - walk.projects.keys()):
            walk.enter(other, (), "")
    projects = {other: tuple(sorted(extras)) for other, extras in walk.projects.items()}
    return Graph(choice, projects, tuple(dict.fromkeys(walk.needs)), tuple(unlisted))


def sources(view: View, folder: str) -> dict[str, tuple[str, Table]]:
    """uv's `sources` by name, each with the folder that its paths are read from."""
    found = {}
    for place in dict.fromkeys([workspace_root(view, folder), folder]):
        with formats.reading(join(place, "pyproject.toml")):
            for name, entries in table(pyproject(view, place), "tool.uv.sources").items():
                listed = entries if isinstance(entries, list) else [entries]
                for entry in reversed([each for each in listed if not is_for_other_systems(each.get("marker", ""))]):
                    found[canonical(name)] = place, entry
    return found


class _Walk:
    def __init__(self, view: View, start: str, chosen: Needs) -> None:
        self.projects: dict[str, set[str]] = {}
        self.needs: list[Need] = []
        self._view = view
        self._start = start
        self._chosen = chosen
        self._markers: dict[tuple[str, str], str] = {}

    def names(self) -> set[str]:
        own = {project(self._view, folder).name for folder in self.projects}
        return own | {each.name for each in self.needs if not each.is_constraint}

    def enter(self, folder: str, extras: Iterable[str], marker: str) -> None:
        found, is_new = project(self._view, folder), folder not in self.projects
        self.projects.setdefault(folder, set()).update(extras)
        for extra in ("", *extras):
            earlier = self._markers.get((folder, extra))
            if earlier not in ("", marker):
                # Reached in two ways, it counts as always needed. That also ends cycles.
                now = self._markers[folder, extra] = marker if earlier is None else ""
                self.follow(folder, found.extras.get(extra, ()) if extra else found.needs, now)
        if is_new:
            self._follow_the_unwritten(folder, extras)

    def follow(self, folder: str, needs: Iterable[Need], marker: str, keep: bool = True) -> list[Need]:
        others = []
        for each in map(_placer(self._view, folder), needs):
            if is_for_other_systems(each.marker) or (each.is_project and each.is_constraint):
                continue
            if each.is_project and each.path is not None and self._is_there(each.path):
                self.enter(each.path, each.extras, both(marker, each.marker))
            else:
                others.append((each._replace(url=f"file:{each.path}") if each.is_project else each).only_if(marker))
        self.needs += others if keep else ()
        return others

    def _is_there(self, folder: str) -> bool:
        return folder == self._start or any(self._view.is_file(join(folder, name)) for name in MANIFESTS)

    def _follow_the_unwritten(self, folder: str, extras: Iterable[str]) -> None:
        view, found = self._view, project(self._view, folder)
        if found.is_computed and isinstance(lock := lock_of(view, self._start), uv.Lock):
            self.follow(folder, list(uv.needs_of(lock, found.name, extras)), "")
        lists = (self._chosen, found.needs, *found.extras.values(), *found.groups.values())
        listed = {each.name for needs in lists for each in needs}
        workspace = members(view, workspace_root(view, folder))
        reached = python_files.reached(view, folder, folder == self._start)
        for other, module in sorted(reached.siblings):
            # Outside a workspace, names such as `utils` recur, and a listed one means a release and not the folder.
            name = project(view, other).name
            is_meant = (other, module) in reached.sure_siblings or canonical(module) == name
            if other in workspace or (is_meant and listed.isdisjoint([*distributions(module), name or None])):
                self.enter(other, (), "")


def _placer(view: View, folder: str) -> Callable[[Need], Need]:
    written = sources(view, folder)
    inside = {project(view, each).name: each for each in (*members(view, workspace_root(view, folder)), folder)}

    def placed(wanted: Need) -> Need:
        place, source = written.get(wanted.name, ("", {}))
        if wanted.path is not None or not wanted.name:
            return wanted
        if "path" in source:
            return wanted.at(place, str(source["path"]))
        return wanted._replace(url="", options="", path=inside[wanted.name]) if wanted.name in inside else wanted

    return placed


def _from_the_root(view: View, folder: str, is_locked: bool) -> Iterator[Need]:
    """A workspace has one environment, so its root often lists the test tools. Members come in by being imported."""
    if (root := workspace_root(view, folder)) != folder:
        choice = python_choice.for_tests(view, root, is_locked)
        extras = (each for name in choice.extras for each in project(view, root).extras.get(name, ()))
        for each in map(_placer(view, root), (*choice.needs, *extras)):
            if not each.is_project or table(pyproject(view, each.path or ""), "project.entry-points.pytest11"):
                yield each


def _extras_under_test(view: View, folder: str) -> list[str]:
    """Such as `cli`, when the tests import `thing.cli`."""
    own, imports = modules(view, folder), python_files.imported_by_tests(view, folder)
    parts = {canonical(part) for name in imports if name.partition(".")[0] in own for part in name.split(".")[1:]}
    return [name for name in project(view, folder).extras if name in parts and not ASIDE.fullmatch(name)]


def _imported(view: View, folder: str, walk: _Walk, with_pytest: bool) -> Iterator[Need]:
    """Packages that the tests cannot do without, and that are listed somewhere but not where they were looked for."""
    found, lock, have = project(view, folder), lock_of(view, folder), walk.names()
    if isinstance(lock, uv.Lock):  # so that importing one of them does not install anything again
        have |= uv.always_brought(lock, [*walk.needs, Need("pytest")] if with_pytest else walk.needs)
    imports = set(python_files.imported_by_tests(view, folder))
    if len(members(view, workspace_root(view, folder))) > 1:
        imports.update(name for other in walk.projects for name in python_files.imported_by_modules(view, other))
    # Linters were left out of the default groups, and a test that only tries to import one would be skipped.
    places = (project(view, place) for place in {folder, workspace_root(view, folder)})
    usual = {each.name for place in places for name in place.default_groups for each in place.groups.get(name, ())}
    tried = python_files.used_by_tests(view, folder).imports
    imports.update(name for name in tried if "." not in name and canonical(name) in usual)
    files = python_choice.requirements_files(view, folder).items()
    others = [listed_in(view, path, folder) for path, name in files if not lock and not ASIDE.fullmatch(name)]
    known = {name: Need(name) for name in (lock.packages if lock else ())}
    known |= {each.name: each for needs in (*others, *found.extras.values(), *found.groups.values()) for each in needs}
    for names in map(distributions, sorted(outside_imports(view, imports) | _plugins(view, folder))):
        if have.isdisjoint(names):
            yield from [known[name]._replace(is_constraint=False) for name in names if name in known][:1]


def outside_imports(view: View, imports: Iterable[str]) -> set[str]:
    ours = {name.partition(".")[0] for name in providers(view) if "." not in name}
    return {name.partition(".")[0] for name in imports} - ours - sys.stdlib_module_names


def distributions(module: str) -> list[str]:
    """Likely names of the package that holds it."""
    name = canonical(module)
    return [_DISTRIBUTIONS.get(name, name), f"python-{name}"]


def _plugins(view: View, folder: str) -> set[str]:
    configured = settings(view, folder)
    words = [*configured.names, *(option.lstrip("-") for option in configured.addopts if option.startswith("--"))]
    named = {"pytest-" + canonical(word).replace("=", "-").partition("-")[0] for word in words}
    return named | (
        {"pytest-xdist"} if any(option.startswith(("-n", "--numproc")) for option in configured.addopts) else set()
    )
