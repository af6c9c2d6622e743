"""Manifests and settings with only what a task needs of them, so that the rest can change freely."""

import re
from collections.abc import Set

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.js.workspace import DEPENDENCY_FIELDS, PNPM_SETTINGS, as_json, manifest
from keyrun.define.analysis.view import View, query
from keyrun.model.files import join

_FOR_INSTALLING = (
    *(
        "name",
        "private",
        "workspaces",
        "bin",
        "peerDependenciesMeta",
        "dependenciesMeta",
        "overrides",
        "resolutions",
        "pnpm",
    ),
    *("allowScripts", "installConfig", "trustedDependencies", "patchedDependencies", "catalog", "catalogs"),
)
_NOT_FOR_RUNNING = (
    *("version", "packageManager", "devEngines", "volta", "pnpm", "overrides", "resolutions", "contributors"),
    *("lint-staged", "simple-git-hooks", "husky", "commitlint"),
)
_ABOUT_RESOLVING = re.compile(r"minimumReleaseAge\w*|trustPolicy\w*|peerDependencyRules|useNodeVersion|updateConfig")
"""These choose versions, which the lockfile has done, and some make pnpm ask the registry about every package."""


@query
def for_installing(view: View, folder: str, kept: frozenset[str] | None) -> Table:
    """With those dependencies, or all. Its scripts are gone, since they would find no sources."""
    data = manifest(view, folder)
    found = {field: data[field] for field in _FOR_INSTALLING if field in data}
    if kept is None and "version" in data:
        found["version"] = data["version"]
    if directory := (data.get("publishConfig") or {}).get("directory"):
        found["publishConfig"] = {"directory": directory}
    for field in DEPENDENCY_FIELDS:
        if listed := {name: spec for name, spec in (data.get(field) or {}).items() if kept is None or name in kept}:
            found[field] = listed
    return found


@query
def for_running(view: View, folder: str, scripts: frozenset[str], develops_with: frozenset[str]) -> str:
    """With no versions, and only those scripts and development dependencies."""
    data = {field: value for field, value in manifest(view, folder).items() if field not in _NOT_FOR_RUNNING}
    for field in DEPENDENCY_FIELDS:
        if names := data.get(field):
            data[field] = {name: "*" for name in names if field != "devDependencies" or name in develops_with}
    if "scripts" in data:
        data["scripts"] = {name: text for name, text in (data["scripts"] or {}).items() if name in scripts}
    return as_json(data)


def pnpm_settings(view: View, root: str, in_catalogs: Set[str] | None) -> str:
    """JSON is YAML too."""
    path = join(root, PNPM_SETTINGS)
    data = {name: value for name, value in view.parsed(path, _typed).items() if not _ABOUT_RESOLVING.fullmatch(name)}
    if in_catalogs is not None:
        with formats.reading(path):
            catalogs = (data.pop("catalogs", None) or {}) | (
                {"default": data.pop("catalog")} if data.get("catalog") else {}
            )
            data["catalogs"] = {
                catalog: {name: spec for name, spec in listed.items() if name in in_catalogs}
                for catalog, listed in catalogs.items()
            }
    return as_json(data)


def pnpm_settings_for_running(view: View, root: str) -> str:
    data = view.parsed(join(root, PNPM_SETTINGS), _typed)
    names = ("packages", "enablePrePostScripts", "nodeOptions", "scriptShell", "shellEmulator", "nodeLinker")
    return as_json({name: data[name] for name in names if name in data})


def pnpm_setting(view: View, root: str, name: str) -> object:
    is_there = view.is_file(path := join(root, PNPM_SETTINGS))
    return view.parsed(path, _typed).get(name) if is_there else None


def _typed(text: str, path: str) -> Table:
    """Versions stay strings, and settings get their types."""

    def typed(value: object, is_setting: bool) -> object:
        if isinstance(value, dict):
            return {key: typed(item, False) for key, item in value.items()}
        if value in ("true", "false"):
            return value == "true"
        return int(value) if is_setting and isinstance(value, str) and value.isdecimal() and len(value) < 20 else value

    return {name: typed(value, True) for name, value in formats.yaml_mapping(text, path).items() if value != ""}
