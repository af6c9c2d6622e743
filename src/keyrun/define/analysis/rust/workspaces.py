"""Cargo.toml: which crates make a workspace, and how they depend on each other."""

import fnmatch
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import FOLDER, SUBMODULE, is_within, join

DEPENDENCY_TABLES = ("dependencies", "build-dependencies", "build_dependencies", "dev-dependencies", "dev_dependencies")


class Crate(NamedTuple):
    name: str
    version: str
    has_library: bool
    programs: tuple[str, ...]
    needs: frozenset[str]
    """The folders of its path dependencies."""
    tests_need: frozenset[str]
    remote: frozenset[str]
    """The git addresses of its other dependencies, with "" for those from a registry."""


class Workspace(NamedTuple):
    root: str
    members: tuple[str, ...]
    fixed: frozenset[str]
    """Crates in the tree that are compiled like other people's: they are no members, or such crates may use them."""
    unreadable: frozenset[str]
    """Folders of crates whose manifests are not among the repository's own files."""


def manifest_path(folder: str) -> str:
    return join(folder, "Cargo.toml")


def manifest(view: View, folder: str) -> Table:
    return view.parsed(manifest_path(folder), formats.toml)


def dependency_tables(document: Table) -> Iterator[tuple[str, Table]]:
    for holder in (document, *document.get("target", {}).values()):
        yield from ((kind, holder[kind]) for kind in DEPENDENCY_TABLES if kind in holder)


def inherited(view: View, root: str, name: str, spec: Any) -> tuple[Table, str | None]:
    """A dependency as the workspace gives it, and the folder that its path starts from if that is the root."""
    if isinstance(spec, str):
        return {"version": spec}, None
    if not spec.get("workspace"):
        return spec, None
    shared = manifest(view, root).get("workspace", {}).get("dependencies", {})[name]
    shared = {"version": shared} if isinstance(shared, str) else shared
    features = [*shared.get("features", ()), *spec.get("features", ())]
    merged = {key: value for key, value in (spec | shared).items() if key != "workspace"}
    return merged | {"features": features} | ({"default-features": True} if spec.get("default-features") else {}), root


@query
def crate(view: View, folder: str) -> Crate:
    document, root = manifest(view, folder), root_of(view, folder)
    with formats.reading(manifest_path(folder)):
        package = document["package"]
        version = package.get("version", "0.0.0")
        if isinstance(version, dict):
            version = manifest(view, root)["workspace"]["package"]["version"]
        needs: dict[bool, set[str]] = {False: set(), True: set()}
        remote = set()
        for kind, table in dependency_tables(document):
            for name, written in table.items():
                spec, base = inherited(view, root, name, written)
                if "path" not in spec:
                    remote.add(spec.get("git", ""))
                elif (place := resolve(folder if base is None else base, spec["path"])) is not None:
                    needs[kind.startswith("dev")].add(place)
        programs = [target["name"] for target in document.get("bin", ())]
        programs += [package["name"]] * view.is_file(join(folder, "src/main.rs"))
        programs += [name.removesuffix(".rs") for name in view.children(join(folder, "src/bin"))]
        has_library = "lib" in document or view.is_file(join(folder, "src/lib.rs"))
        built, tested = frozenset(needs[False]), frozenset(needs[False] | needs[True])
        return Crate(package["name"] + "", version + "", has_library, tuple(programs), built, tested, frozenset(remote))


@query
def root_of(view: View, folder: str) -> str:
    """Where cargo looks for the crate's workspace. The crate need not be a member of it."""
    with formats.reading(manifest_path(folder)):
        if named := manifest(view, folder).get("package", {}).get("workspace"):
            return resolve(folder, named) or ""
    for above in upwards(folder):
        if view.is_file(manifest_path(above)) and "workspace" in manifest(view, above):
            with formats.reading(manifest_path(above)):
                table = manifest(view, above)["workspace"]
                listed, excluded = ([resolve(above, p) for p in table.get(key, ())] for key in ("members", "exclude"))
            if _is_within_any(folder, listed) or not _is_within_any(folder, excluded):
                return above
    return folder


@query
def workspace(view: View, root: str) -> Workspace:
    document = manifest(view, root)
    with formats.reading(manifest_path(root)):
        listed = [
            place for glob in document.get("workspace", {}).get("members", ()) for place in _expand(view, root, glob)
        ]
        patches = [spec for table in document.get("patch", {}).values() for spec in table.values()]
        patches += document.get("replace", {}).values()
        patched = {resolve(root, spec["path"]) for spec in patches if isinstance(spec, dict) and "path" in spec}
    found = [root] * ("package" in document) + listed
    members, others, unreadable = [], {place for place in patched if place is not None}, set()
    for folder in found:
        if not view.is_file(manifest_path(folder)):
            if folder in listed and view.is_folder(folder):
                raise formats.broken(manifest_path(root), f'the member "{folder}" has no Cargo.toml')
            unreadable.add(folder)
        elif folder == root or ("workspace" in document and root_of(view, folder) == root):
            if folder not in members:
                members.append(folder)
                found += sorted(crate(view, folder).tests_need)
        elif folder not in listed or any(folder in crate(view, member).tests_need for member in members):
            others.add(folder)
    fixed = closure(view, frozenset(others))
    unreadable |= {folder for folder in fixed if not view.is_file(manifest_path(folder))}
    return Workspace(root, tuple(members), fixed - unreadable, frozenset(unreadable))


@query
def closure(view: View, folders: frozenset[str]) -> frozenset[str]:
    """Those crates, and all in the tree that building them needs."""
    found = sorted(folders)
    for folder in found:
        if view.is_file(manifest_path(folder)):
            found += sorted(crate(view, folder).needs - set(found))
    return frozenset(found)


def locked_packages(text: str, path: str) -> Mapping[str, frozenset[str]]:
    """The names in a Cargo.lock, by source."""
    found: dict[str, set[str]] = {}
    with formats.reading(path):
        for package in formats.toml(text, path).get("package", ()):
            found.setdefault(str(package.get("source", "")), set()).add(package["name"])
    return {source: frozenset(names) for source, names in found.items()}


def _expand(view: View, root: str, glob: str) -> list[str]:
    path = resolve(root, glob)
    if path is None or not any(mark in glob for mark in "*?["):
        return [] if path is None else [path]
    places = [""]
    for part in path.split("/"):
        if part == "**":
            places = sorted({posixpath.dirname(file) for place in places for file in view.files(place)})
        else:
            found = (join(place, name) for place in places for name in fnmatch.filter(view.children(place), part))
            places = [place for place in found if view.mode(view.followed(place)) in (FOLDER, SUBMODULE)]
    excluded = [resolve(root, name) for name in manifest(view, root)["workspace"].get("exclude", ())]
    return [
        place
        for place in sorted(places)
        if view.is_file(manifest_path(place)) or not ("**" in glob or _is_within_any(place, excluded))
    ]


def _is_within_any(folder: str, others: list[str | None]) -> bool:
    return any(other is not None and is_within(folder, other) for other in others)
