"""Manifests that let `cargo test --workspace` test one crate.

Cargo picks other people's features by the crates that it is asked for. So that those are compiled
once, every task asks for the whole workspace, in which the crates that it does not need are empty
stand-ins with the same dependencies, and those that it needs have nothing to test.
"""

import copy
import posixpath
import re
from collections.abc import Mapping

import tomli_w

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.rust.workspaces import (
    DEPENDENCY_TABLES,
    crate,
    dependency_tables,
    inherited,
    manifest,
    manifest_path,
    root_of,
    workspace,
)
from keyrun.define.analysis.view import View, query
from keyrun.model.files import join

EMPTY = "keyrun-empty.rs"
MAIN = "fn main() {}\n"
_NO_LINTS = "#![allow(warnings, dead_code, missing_docs, unused_crate_dependencies)]\n"
"""A repository's rustflags may deny any of these."""
USER = "keyrun-user"
"""A crate whose test makes cargo compile one library, just as a real test would."""

_NO_VERSION = "0.0.0"
_NO_TARGETS = {"autobins": False, "autotests": False, "autoexamples": False, "autobenches": False}
_UNTESTED = {"test": False, "doctest": False, "bench": False}
_ROOT_TABLES = ("cargo-features", "workspace", "patch", "replace", "profile")


@query
def stand_in(view: View, folder: str, tested: bool) -> Mapping[str, str]:
    """Texts by path. They do not change with the crate's version or description."""
    document = _with_own_dependencies(view, folder)
    with formats.reading(manifest_path(folder)):
        kept = {
            key: document[key] for key in (*_ROOT_TABLES, *DEPENDENCY_TABLES, "target", "features") if key in document
        }
        if "package" in document:
            package = {
                k: v for k, v in document["package"].items() if k in ("name", "edition", "resolver", "rust-version")
            }
            has_script = any(kind.startswith("build") for kind, _ in dependency_tables(document))
            kept["package"] = package | _NO_TARGETS | {"version": _NO_VERSION, "build": has_script and EMPTY}
            is_macro = document.get("lib", {}).get("proc-macro") or document.get("lib", {}).get("proc_macro")
            kept["lib"] = _UNTESTED | {"path": EMPTY, "test": tested, "proc-macro": bool(is_macro)}
        if tested and "workspace" in kept:
            kept["workspace"] = _without_versions(view, folder, kept["workspace"])
    files = {manifest_path(folder): tomli_w.dumps(_sorted(kept))}
    return files | ({join(folder, EMPTY): _NO_LINTS + MAIN} if "package" in kept else {})


@query
def as_dependency(view: View, folder: str) -> Mapping[str, str]:
    document = _with_own_dependencies(view, folder)
    with formats.reading(manifest_path(folder)):
        for targets in ("bin", "test", "example", "bench"):
            document.pop(targets, None)
        document["package"].pop("default-run", None)
        document["package"] |= _NO_TARGETS
        if crate(view, folder).has_library:
            document["lib"] = document.get("lib", {}) | _UNTESTED
            return {manifest_path(folder): tomli_w.dumps(_sorted(document))}
        document["bin"] = [{"name": "keyrun-empty", "path": EMPTY, "test": False}]
    return {manifest_path(folder): tomli_w.dumps(_sorted(document)), join(folder, EMPTY): _NO_LINTS + MAIN}


@query
def with_user(view: View, root: str, root_manifest: str, used: str) -> Mapping[str, str]:
    document = formats.toml(root_manifest, manifest_path(root))
    document["workspace"]["members"] = [*document["workspace"].get("members", ()), USER]
    folder = join(root, USER)
    user = {
        "package": {"name": USER, "version": _NO_VERSION, "edition": "2018"},
        "lib": {"path": EMPTY},
        "dependencies": {crate(view, used).name: {"path": _relative(used, folder), "default-features": False}},
    }
    return {
        manifest_path(root): tomli_w.dumps(document),
        manifest_path(folder): tomli_w.dumps(user),
        join(folder, EMPTY): _NO_LINTS,
    }


def lock_without_versions(text: str, names: set[str]) -> str:
    """With the stand-ins' version for the crates of those names in the tree."""
    versions = {}

    def entry(match: re.Match[str]) -> str:
        if match[1] not in names:
            return match[0]
        versions[match[1]] = match[2]
        return f'name = "{match[1]}"\nversion = "{_NO_VERSION}"\n'

    text = re.sub(r'^name = "(.*)"\nversion = "(.*)"\n(?!source)', entry, text, flags=re.MULTILINE)
    for name, version in versions.items():
        text = text.replace(f'"{name} {version}",', f'"{name} {_NO_VERSION}",')
    return text


def restoring_versions(view: View, folders: list[str]) -> str:
    """A sed script that undoes `lock_without_versions` for those crates."""
    crates = [crate(view, folder) for folder in folders]
    return "".join(
        f'/^name = "{found.name}"$/{{n;s/"{_NO_VERSION}"/"{found.version}"/}}\n'
        f's/"{found.name} {_NO_VERSION}"/"{found.name} {found.version}"/\n'
        for found in crates
        if re.fullmatch(r"[\w.+-]+", found.name + found.version)
    )


def _with_own_dependencies(view: View, folder: str) -> Table:
    """A copy whose path dependencies accept any version, and so a stand-in's."""
    document, root = copy.deepcopy(manifest(view, folder)), root_of(view, folder)
    with formats.reading(manifest_path(folder)):
        for _, table in dependency_tables(document):
            for name in table:
                spec, base = inherited(view, root, name, table[name])
                if "path" in spec:
                    path = spec["path"] if base is None else _relative(posixpath.join(base, spec["path"]), folder)
                    table[name] = {key: value for key, value in spec.items() if key != "version"} | {"path": path}
    return document


def _without_versions(view: View, root: str, table: Table) -> Table:
    if workspace(view, root).fixed:  # those crates have their own manifests, which may inherit anything
        return table
    package = {key: value for key, value in table.get("package", {}).items() if key in ("edition", "rust-version")}
    shared = table.get("dependencies", {}).items()
    dependencies = {name: spec for name, spec in shared if isinstance(spec, str) or "path" not in spec}
    kept = {key: table[key] for key in ("members", "exclude", "resolver") if key in table}
    return kept | {"package": package, "dependencies": dependencies}


def _relative(path: str, start: str) -> str:
    return posixpath.relpath(f"/{path}", f"/{start}")


def _sorted(table: Table) -> Table:
    return {key: _sorted(table[key]) if isinstance(table[key], dict) else table[key] for key in sorted(table)}
