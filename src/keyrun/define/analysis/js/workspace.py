"""Which packages are installed together, and by which package manager."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import bracex

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.view import View, folder_query, query, resolve
from keyrun.model.files import FOLDER, join

MANIFEST = "package.json"
PNPM_SETTINGS = "pnpm-workspace.yaml"
LOCKFILES = {
    "pnpm-lock.yaml": "pnpm",
    "bun.lock": "bun",
    "bun.lockb": "bun",
    "yarn.lock": "yarn",
    "npm-shrinkwrap.json": "npm",
    "package-lock.json": "npm",
}
DEPENDENCY_FIELDS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")

_GLOB_PARTS = {"**/": "(?:.*/)?", "/**": "(?:/.*)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_GLOB_TOKEN = re.compile(r"\*\*/|/\*\*$|\*\*|[?*+@]\([^()]*\)|\[\w+\]|.")


class Workspace(NamedTuple):
    """A package that stands alone is a workspace with no members."""

    root: str
    members: Mapping[str, str]
    """Names by folder, without the root."""
    manager: str
    lockfile: str | None

    @property
    def folders(self) -> list[str]:
        return [self.root, *self.members]

    def owner(self, path: str) -> str:
        """The innermost package that holds the path, or else the root."""
        while path and path not in self.members:
            path = path.rpartition("/")[0]
        return path or self.root


class Package(NamedTuple):
    """The parts of a manifest that neither a release nor an update changes."""

    name: str
    scripts: Mapping[str, str]
    needs: frozenset[str]
    develops_with: frozenset[str]
    local: tuple[str, ...]
    """Paths of dependencies that are given as files or folders."""
    bins: Mapping[str, str]
    entry_points: tuple[str, ...]
    published: tuple[str, ...]


def manifest(view: View, folder: str) -> Table:
    return view.parsed(join(folder, MANIFEST), formats.json_object)


@query
def package(view: View, folder: str) -> Package:
    data = manifest(view, folder)
    with formats.reading(join(folder, MANIFEST)):
        name = str(data.get("name") or "")
        ranges = {field: dict((data.get(field) or {}).items()) for field in DEPENDENCY_FIELDS}
        specs = (spec.partition(":") for listed in ranges.values() for spec in listed.values())
        local = (resolve(folder, path) for scheme, _, path in specs if scheme in ("file", "link", "portal"))
        bins = data.get("bin") or {}
        bins = {name.rpartition("/")[2]: bins} if isinstance(bins, str) else bins
        fields = [data.get(field) for field in ("main", "module", "exports", "types", "typings")]
        return Package(
            name,
            {key: text for key, text in (data.get("scripts") or {}).items() if isinstance(text, str)},
            frozenset(name for field in ranges if field != "devDependencies" for name in ranges[field]),
            frozenset(ranges["devDependencies"]),
            tuple(sorted({path for path in local if path})),
            {command: path for command, file in bins.items() if (path := resolve(folder, file))},
            tuple(strings_in([fields, bins])),
            tuple(strings_in(data.get("files"))),
        )


@query
def root_of(view: View, folder: str) -> str:
    roots = (above for above in upwards(folder)[1:] if patterns(view, above))
    return next((root for root in roots if folder in workspace(view, root).members), folder)


@query
def workspace(view: View, root: str) -> Workspace:
    globs = patterns(view, root)
    wanted = [glob for glob in globs if not glob.startswith("!")]
    listed = (folder for folder in (_packages_below(view, root) if wanted else ()) if folder != root)
    members = {
        folder: package(view, folder).name
        for folder in listed
        if matches(relative(folder, root), wanted) and not is_left_out(view, root, folder)
    }
    lockfiles = [name for name in LOCKFILES if view.is_file(join(root, name))]
    implied = "pnpm" if view.is_file(join(root, PNPM_SETTINGS)) else LOCKFILES[lockfiles[0]] if lockfiles else "npm"
    manager = asked_manager(view, root)[0] or implied
    lockfile = next((join(root, name) for name in lockfiles if LOCKFILES[name] == manager), None)
    return Workspace(root, members, manager, lockfile)


@query
def patterns(view: View, root: str) -> tuple[str, ...]:
    if view.is_file(path := join(root, PNPM_SETTINGS)):
        listed = view.parsed(path, formats.yaml_mapping).get("packages")
    elif view.is_file(path := join(root, MANIFEST)):
        listed = manifest(view, root).get("workspaces")
        listed = listed.get("packages") if isinstance(listed, dict) else listed
    else:
        return ()
    return tuple(re.sub(r"^(!?)\./|/+$", r"\1", glob) for glob in strings_in(listed))


def is_left_out(view: View, root: str, folder: str) -> bool:
    return matches(relative(folder, root), [glob[1:] for glob in patterns(view, root) if glob.startswith("!")])


@query
def asked_manager(view: View, root: str) -> tuple[str, str]:
    """Its name and version, or empty strings."""
    data = root_manifest(view, root)
    with formats.reading(join(root, MANIFEST)):
        name, _, version = (data.get("packageManager") or "").lstrip("^").partition("@")
        if not name:
            name, version = dev_engine(data, "packageManager", LOCKFILES.values())
    return (name, version) if name in LOCKFILES.values() else ("", "")


def root_manifest(view: View, root: str) -> Table:
    """pnpm's workspaces need none."""
    return manifest(view, root) if view.is_file(join(root, MANIFEST)) else {}


@query
def packages(view: View, root: str) -> Mapping[str, Package]:
    """By folder, with the root's."""
    return {
        folder: package(view, folder)
        for folder in workspace(view, root).folders
        if view.is_file(join(folder, MANIFEST))
    }


def dev_engine(data: Table, kind: str, names: Iterable[str]) -> tuple[str, str]:
    listed = (data.get("devEngines") or {}).get(kind) or []
    entries = (entry for entry in (listed if isinstance(listed, list) else [listed]) if entry["name"] in names)
    return next(((entry["name"], str(entry.get("version", ""))) for entry in entries), ("", ""))


def matches(path: str, globs: Iterable[str]) -> bool:
    return any(_compiled(glob).fullmatch(path) for glob in globs)


def relative(path: str, folder: str) -> str:
    """For a path within the folder."""
    return path[len(folder) :].lstrip("/") if folder else path


def strings_in(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def as_json(data: object) -> str:
    return json.dumps(data) + "\n"


@folder_query
def _packages_below(view: View, folder: str) -> tuple[str, ...]:
    paths = (path for path, mode in view.files(folder).items() if path.endswith(MANIFEST) and mode != FOLDER)
    found = (posixpath.dirname(path) for path in paths if posixpath.basename(path) == MANIFEST)
    return tuple(sorted(path for path in found if "node_modules" not in path.split("/")))


@lru_cache(maxsize=1024)
def _compiled(glob: str) -> re.Pattern[str]:
    def translated(token: re.Match[str]) -> str:
        if token[0].endswith(")") and len(token[0]) > 2:
            choices = "|".join(_GLOB_TOKEN.sub(translated, choice) for choice in token[0][2:-1].split("|"))
            return f"(?:{choices}){token[0][0].strip('@')}"
        return _GLOB_PARTS.get(token[0]) or (token[0] if len(token[0]) > 2 else re.escape(token[0]))

    try:
        choices = bracex.expand(glob)
    except bracex.ExpansionLimitException:
        choices = ["**"]
    return re.compile("|".join(_GLOB_TOKEN.sub(translated, choice) for choice in choices))
