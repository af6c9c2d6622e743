"""What an install task is given: as little of the manifests and the lockfile as its tasks can reach."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.inputs import FileSet, file_set
from keyrun.define.analysis.js import manifests as js_manifests
from keyrun.define.analysis.js import npm, pnpm
from keyrun.define.analysis.js.parts import folders_by_name
from keyrun.define.analysis.js.reach import Wanted
from keyrun.define.analysis.js.scripts import Command, preparation
from keyrun.define.analysis.js.workspace import (
    DEPENDENCY_FIELDS,
    MANIFEST,
    PNPM_SETTINGS,
    as_json,
    packages,
    relative,
    root_manifest,
    strings_in,
    workspace,
)
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import join

SETTINGS = (".npmrc", ".yarnrc", ".yarnrc.yml", ".yarn", "bunfig.toml", ".pnpmfile.cjs", ".pnpmfile.mjs")

_ADDON_HELPERS = ("nan", "bindings", "prebuild-install", "node-pre-gyp")
_SPELLINGS = (" {}@", "\n{}@", '"{}@', "/{}@", '/{}"')
"""Of a package's name, in one lockfile or another."""
_HOISTS = re.compile(
    r"^[^\S\n]*(?:shamefully-hoist\s*=\s*true|node-linker\s*=\s*(?!isolated)|public-hoist-pattern)", re.M
)


class Install(NamedTuple):
    inputs: FileSet
    folders: tuple[str, ...]
    """Those that may get a node_modules."""
    is_locked: bool
    compiles: bool
    """Whether a native addon is among the packages."""
    patches: tuple[tuple[str, Command], ...]
    """The calls of patch-package, each with its folder."""


@query
def install(view: View, root: str, wanted: Wanted | None) -> Install:
    space = workspace(view, root)
    listed = packages(view, space.root)
    sliced = _sliced(view, root, wanted) if wanted is not None and can_slice(view, root) else None
    manifests, generated = sliced or _whole(view, root)
    generated |= {join(folder, MANIFEST): as_json(data) for folder, data in manifests.items()}
    paths = {join(root, name) for name in SETTINGS} | set(_patches(view, root))
    paths.update(filter(None, [space.lockfile]))
    for folder, each in listed.items():
        paths.update(path for path in each.local if path not in listed)
        # A program is linked only if its file is there. A stand-in keeps edits to it from installing again.
        for path in each.bins.values() if folder != root else ():
            first = view.text(path).partition("\n")[0] if view.is_file(path) else ""
            generated[path] = f"{first if first.startswith('#!') else '#!/usr/bin/env node'}\n"
    lock = space.lockfile and not space.lockfile.endswith(".lockb") and space.lockfile
    text = (generated.get(lock) or view.text(lock)) if lock else ""
    patches = tuple((folder, command) for folder in listed for command in preparation(view, folder).patches)
    for folder, command in patches:
        given = re.search(r"--patch-dir[ =](\S+)", " ".join(command))
        paths.update(filter(None, [resolve(folder, given[1] if given else "patches")]))
    compiles = any(name in text and any(form.format(name) in text for form in _SPELLINGS) for name in _ADDON_HELPERS)
    inputs = file_set(view, paths, generated)
    return Install(inputs, tuple(space.folders), bool(space.lockfile), compiles, patches)


@query
def can_slice(view: View, root: str) -> bool:
    space = workspace(view, root)
    listed = packages(view, space.root)
    if space.lockfile is None or any(path not in listed for each in listed.values() for path in each.local):
        return False
    if any(preparation(view, folder).patches for folder in listed):  # it fails on a package that is not there
        return False
    if space.manager == "npm":
        lock = view.parsed(space.lockfile, npm.parse)
        return lock is not None and all(relative(folder, root) in lock for folder in listed)
    if space.manager != "pnpm" or view.parsed(space.lockfile, pnpm.parse) is None:
        return False
    hoists = view.is_file(npmrc := join(root, ".npmrc")) and _HOISTS.search(view.text(npmrc))
    settings = (js_manifests.pnpm_setting(view, root, name) for name in ("shamefullyHoist", "publicHoistPattern"))
    return (
        not hoists and not any(settings) and js_manifests.pnpm_setting(view, root, "nodeLinker") in (None, "isolated")
    )


def _whole(view: View, root: str) -> tuple[dict[str, Table], dict[str, str]]:
    space = workspace(view, root)
    manifests = {folder: js_manifests.for_installing(view, folder, None) for folder in packages(view, space.root)}
    has_settings = view.is_file(path := join(root, PNPM_SETTINGS))
    return manifests, {path: js_manifests.pnpm_settings(view, root, None)} if has_settings else {}


def _sliced(view: View, root: str, wanted: Wanted) -> tuple[dict[str, Table], dict[str, str]] | None:
    space = workspace(view, root)
    assert space.lockfile
    # Links between members are all kept, so that tasks which differ only in those share an install.
    always = {*folders_by_name(view, root), *_overriding(view, root)}
    kept: dict[str, set[str]] = {}
    for folder, each in packages(view, space.root).items():
        kept[folder] = always & (each.needs | each.develops_with)
    for folder, name in wanted:
        kept.get(folder, set()).add(name)
    manifests = {folder: js_manifests.for_installing(view, folder, frozenset(kept[folder])) for folder in kept}
    if space.manager == "npm":
        with formats.reading(space.lockfile):
            lock = view.parsed(space.lockfile, npm.parse)
            assert lock is not None
            manifests = {folder: _linked(lock, relative(folder, root), data) for folder, data in manifests.items()}
            manifests[root] = _with_hoisted(lock, manifests[root], kept[root])
            own = {relative(folder, root): data for folder, data in manifests.items()}
            return manifests, {space.lockfile: npm.pruned(lock, own)}

    specs = ((name, spec) for data in manifests.values() for name, spec in _dependencies(data).items())
    in_catalogs = {name for name, spec in specs if spec.startswith("catalog:")} | _overriding(view, root)
    parsed = view.parsed(space.lockfile, pnpm.parse)
    names = {relative(folder, root) or ".": names for folder, names in kept.items()}
    if parsed is None or (text := pnpm.pruned(parsed, {".": set()} | names, in_catalogs)) is None:
        return None
    generated = {space.lockfile: text}
    if view.is_file(path := join(root, PNPM_SETTINGS)):
        generated[path] = js_manifests.pnpm_settings(view, root, in_catalogs)
    return manifests, generated


def _dependencies(data: Table) -> dict[str, str]:
    return {name: spec for field in reversed(DEPENDENCY_FIELDS) for name, spec in data.get(field, {}).items()}


def _linked(lock: npm.Lock, folder: str, data: Table) -> Table:
    """With no version for itself or for the members that it uses, which a release changes."""

    def spec(name: str, written: str) -> str:
        path = npm.found_from(lock, folder, name)
        return "*" if path and lock[path].get("link") and ":" not in written else written

    fields = (field for field in DEPENDENCY_FIELDS if field in data)
    return (
        data
        | {"version": "0.0.0"}
        | {field: {name: spec(name, text) for name, text in data[field].items()} for field in fields}
    )


def _with_hoisted(lock: npm.Lock, data: Table, names: set[str]) -> Table:
    """Declares what the sources import and only other packages had asked for."""
    found = {name: lock.get(f"node_modules/{name}", {}) for name in sorted(names - _dependencies(data).keys())}
    hoisted = {
        name: "*" for name, entry in found.items() if "version" in entry and name not in (data.get("overrides") or {})
    }
    return data | {"optionalDependencies": data.get("optionalDependencies", {}) | hoisted} if hoisted else data


@query
def _overriding(view: View, root: str) -> frozenset[str]:
    """Dependencies and catalog entries that overrides take their versions from."""
    names: set[str] = set()
    for table in _tables(view, root, "overrides"):
        names.update(spec[1:] for spec in strings_in(dict(table)) if spec.startswith("$"))
        selectors = (key.rpartition(">")[2] for key, spec in table.items() if str(spec).startswith("catalog:"))
        names.update(re.sub(r"(?<=.)@.*", "", selector) for selector in selectors)
    return frozenset(names)


def _patches(view: View, root: str) -> Iterator[str]:
    yield join(root, "patches")
    for table in _tables(view, root, "patchedDependencies"):
        yield from filter(None, (resolve(root, path) for path in strings_in(dict(table))))
    specs = (spec for table in _tables(view, root, "overrides") for spec in strings_in(dict(table)))
    yield from filter(None, (resolve(root, spec[5:]) for spec in specs if spec.startswith(("file:", "link:"))))


def _tables(view: View, root: str, name: str) -> list[Mapping[str, object]]:
    data = root_manifest(view, root)
    nested = data["pnpm"].get(name) if isinstance(data.get("pnpm"), dict) else None
    tables = (data.get(name), nested, js_manifests.pnpm_setting(view, root, name))
    return [table for table in tables if isinstance(table, dict)]
