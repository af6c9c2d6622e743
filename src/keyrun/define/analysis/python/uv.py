"""uv's lockfile, cut down to the part that a project reaches. uv itself then installs from that."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.python.markers import MACHINES, holds, is_for_other_systems
from keyrun.define.analysis.python.needs import Need, both
from keyrun.define.analysis.view import resolve
from keyrun.model.contract import WORKSPACE

STAND_IN = {"name": "keyrun-environment", "version": "0"}
"""The one project of a lockfile that was cut down. It is the same for all, so that equal parts give equal keys."""

_PROJECT_SOURCES = ("editable", "directory", "virtual")
_ON_GLIBC = re.compile(r"[-.](?:any\.whl|linux_|manylinux)")


class Lock(NamedTuple):
    path: str
    can_be_cut: bool
    requires_python: str
    packages: Mapping[str, list[Table]]
    """By name."""
    overridden: frozenset[str]


def lock(text: str, path: str) -> Lock:
    document = formats.toml(text, path)
    if document.get("version") != 1:
        return Lock(path, False, "", {}, frozenset())
    packages: dict[str, list[Table]] = {}
    with formats.reading(path):
        for package in document.get("package", ()):
            formats.require_texts(package["name"], package.get("version", ""), *package.get("source", {}).values())
            packages.setdefault(package["name"], []).append(package)
        formats.require_texts(document.get("requires-python", ""))
        manifest = document.get("manifest", {})
        overridden = {entry["name"] for entry in manifest.get("overrides", ())} | set(manifest.get("excludes", ()))
    # With conflicts, markers depend on which groups and extras of which member are chosen.
    return Lock(
        path, not document.get("conflicts"), document.get("requires-python", ""), packages, frozenset(overridden)
    )


def folder_of(locked: Lock, package: Table) -> str | None:
    """None for what is not a project in the repository."""
    relative = next((package["source"][kind] for kind in _PROJECT_SOURCES if kind in package["source"]), None)
    return None if relative is None else resolve(posixpath.dirname(locked.path), relative)


def needs_of(locked: Lock, name: str, extras: Iterable[str]) -> Iterator[Need]:
    """For a project whose manifest does not list them."""
    for package in locked.packages.get(name, ()):
        for edge in _edges(package, extras):
            yield Need(edge["name"], tuple(edge.get("extra", ())), marker=edge.get("marker", ""))


def reached(locked: Lock, wanted: Iterable[Need]) -> list[Table]:
    """The stand-in, then the packages, with no trace of what is out of reach."""
    with formats.reading(locked.path):
        roots = [edge for each in sorted(set(wanted), key=Need.line) for edge in _root_edges(locked, each)]
        taken: dict[str, tuple[Table, set[str]]] = {}
        pending = list(roots)
        while pending:
            edge = pending.pop()
            package = _target(locked, edge)
            is_new = _identity(package) not in taken
            extras = taken.setdefault(_identity(package), (package, set()))[1]
            if is_new or not extras.issuperset(edge.get("extra", ())):
                extras.update(edge.get("extra", ()))
                pending += _edges(package, extras) if folder_of(locked, package) is None else ()
        stand_in = STAND_IN | {"source": {"virtual": "."}, "dependencies": _written(locked, roots)}
        kept = (taken[identity] for identity in sorted(taken))
        return [stand_in, *(_cut(locked, *each) for each in kept if folder_of(locked, each[0]) is None)]


def installed_on(packages: list[Table], python: str) -> list[Table]:
    """Of those that were `reached`, the ones that this Python gets."""
    by_version = {(package["name"], package["version"]): package for package in packages[1:]}
    found = packages[:1]
    for package in found:
        edges = _edges(package, package.get("optional-dependencies", ()))
        keys = [(edge["name"], edge["version"]) for edge in edges if holds(edge.get("marker", ""), python, MACHINES[0])]
        found += [by_version.pop(key) for key in keys if key in by_version]
    return found[1:]


def always_brought(locked: Lock, wanted: Iterable[Need]) -> set[str]:
    """Names of the packages that come with these under any Python."""
    names: set[str] = set()
    pending = [each.name for each in wanted if not each.marker and not each.is_constraint]
    with formats.reading(locked.path):
        while pending:
            if (name := pending.pop()) not in names:
                names.add(name)
                if len(versions := locked.packages.get(name, [])) == 1:
                    pending += [edge["name"] for edge in _edges(versions[0], ()) if "marker" not in edge]
    return names


def projects_behind(locked: Lock, wanted: Iterable[Need]) -> set[str]:
    """Folders of the projects that these packages lead back to, as pytest does to pluggy in pluggy's repository."""
    names, pending, found = set(), [each.name for each in wanted], set()
    with formats.reading(locked.path):
        while pending:
            if (name := pending.pop()) not in names:
                names.add(name)
                for package in locked.packages.get(name, ()):
                    if (folder := folder_of(locked, package)) is None:
                        pending += [edge["name"] for edge in _edges(package, package.get("optional-dependencies", ()))]
                    else:
                        found.add(folder)
    return found


def local_files(packages: Iterable[Table]) -> Iterator[str]:
    """Archives, and folders of them, that packages which were `reached` come from."""
    for place in (place for package in packages for place in package["source"].values()):
        if place.startswith(f"{WORKSPACE}/"):
            yield place.removeprefix(f"{WORKSPACE}/")


def _root_edges(locked: Lock, wanted: Need) -> Iterator[Table]:
    versions = locked.packages[wanted.name]
    for package in versions:
        forks = package.get("resolution-markers", ()) if len(versions) > 1 else ()
        marker = both(wanted.marker, " or ".join(f"({fork})" for fork in forks))
        extras = [extra for extra in wanted.extras if extra in package.get("optional-dependencies", ())]
        edge = {key: package[key] for key in ("name", "version", "source") if key in package}
        if not is_for_other_systems(marker):
            yield edge | ({"extra": extras} if extras else {}) | ({"marker": marker} if marker else {})


def _edges(package: Table, extras: Iterable[str]) -> list[Table]:
    optional = package.get("optional-dependencies", {})
    return _on_linux([*package.get("dependencies", ()), *(edge for name in extras for edge in optional.get(name, ()))])


def _on_linux(edges: Iterable[Table]) -> list[Table]:
    return [edge for edge in edges if not is_for_other_systems(edge.get("marker", ""))]


def _target(locked: Lock, edge: Table) -> Table:
    fields = [field for field in ("version", "source") if field in edge]
    for package in locked.packages[edge["name"]]:
        if all(package[field] == edge[field] for field in fields):
            return package
    raise KeyError(f"{edge['name']} {edge.get('version')}")


def _identity(package: Table) -> str:
    return f"{package['name']} {package.get('version')} {package['source']}"


def _written(locked: Lock, edges: Iterable[Table]) -> list[Table]:
    """uv names an edge's version only if the whole lockfile has two, so here it is always named, and once."""
    written = {}
    for edge in _on_linux(edges):
        if folder_of(locked, package := _target(locked, edge)) is None:
            full = dict(sorted((edge | {"version": package["version"], "source": _source(locked, package)}).items()))
            written[repr(full)] = full
    return [written[key] for key in sorted(written)]


def _source(locked: Lock, package: Table) -> Table:
    def moved(kind: str, place: str) -> str:
        is_local = kind in ("path", "registry") and "://" not in place
        path = resolve(posixpath.dirname(locked.path), place) if is_local else None
        return place if path is None else f"{WORKSPACE}/{path}"

    return {kind: moved(kind, place) for kind, place in package["source"].items()}


def _cut(locked: Lock, package: Table, extras: set[str]) -> Table:
    cut = {"name": package["name"], "version": package["version"], "source": _source(locked, package)}
    cut["dependencies"] = _written(locked, package.get("dependencies", ()))
    optional = package.get("optional-dependencies", {})
    cut["optional-dependencies"] = {name: _written(locked, optional.get(name, ())) for name in sorted(extras)}
    if "sdist" in package:
        cut["sdist"] = _file(package["sdist"])
    return cut | {"wheels": [_file(wheel) for wheel in package.get("wheels", ()) if _ON_GLIBC.search(file_name(wheel))]}


def file_name(file: Table) -> str:
    name: str = file.get("url") or file.get("path") or file.get("filename") or ""
    return name.rpartition("/")[2]


def _file(file: Table) -> Table:
    return {key: value for key, value in file.items() if key not in ("upload-time", "upload_time")}
