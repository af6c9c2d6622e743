"""The files of one crate: its folder, and what its code names outside that."""

import posixpath
import re
from typing import NamedTuple

from keyrun.define.analysis import formats, mentions
from keyrun.define.analysis.inputs import found_upwards, without
from keyrun.define.analysis.rust.workspaces import crate, manifest, manifest_path, root_of, workspace
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import FOLDER, is_within, join

_FOR_TESTS = ("tests", "examples", "benches")
_TEST = re.compile(r"#!?\[[^\]\n]*(?:test|quickcheck|doc *= *\w+!)|```|//[/!] {5}\S")
"""Generous, since a crate that seems to have no tests is left out of `tests()`."""
_KNOWS_ITS_PLACE = re.compile(r"CARGO_MANIFEST_DIR|CARGO_WORKSPACE_DIR|rerun-if-changed")
_CLIMBS = re.compile(r"CARGO_MANIFEST_DIR[^{}]{0,300}?\.(?:parent|ancestors|pop)\(\)|CARGO_WORKSPACE_DIR")
_USES_CARGO = re.compile(r'"CARGO"|new\("cargo"\)|escargot::|cargo_metadata::')
_COMMENT = re.compile(r"\n *//(?![/!]).*")


class _File(NamedTuple):
    literals: frozenset[str]
    programs: frozenset[str]
    has_tests: bool
    climbs: bool
    """It works out a folder above the crate's own."""
    uses_cargo: bool
    finds_programs: bool


class Sources(NamedTuple):
    paths: frozenset[str]
    programs: frozenset[str]
    has_tests: bool
    sees_workspace: bool
    """Its tests may look at other crates' manifests, or run their programs."""


def scan(text: str) -> tuple[object, ...]:
    text = _COMMENT.sub("", text)
    literals = mentions.path_literals(text)
    if "CARGO_PKG_README" in text:
        literals |= {"README", "README.md", "README.txt", "CARGO_PKG_README"}
    if not _KNOWS_ITS_PLACE.search(text):
        literals = frozenset(filter(mentions.names_something, literals))
    signs = (bool(pattern.search(text)) for pattern in (_TEST, _CLIMBS, _USES_CARGO))
    return literals, mentions.programs(text), *signs, "cargo_bin" in text


@query
def sources(view: View, folder: str, with_tests: bool) -> Sources:
    root = root_of(view, folder)
    others = [member for member in workspace(view, root).members if member != folder]
    unwanted = {other for other in others if is_within(other, folder)} | {join(folder, "Cargo.lock")}
    unwanted.update(() if with_tests else (join(folder, name) for name in _FOR_TESTS))
    own = set(without(view, folder, unwanted))
    paths = set(_targets(view, folder, with_tests))
    files: dict[str, _File] = {}
    pending = [*own, *paths]
    while pending:
        path = pending.pop()
        if path not in files and (path.endswith(".rs") or view.is_folder(view.followed(path))):
            files |= _scanned(view, path)
            named = _named(view, path, folder, root) - paths
            paths |= named
            pending += [found for found in named if found.endswith(".rs")]
    # A module file can declare further modules beside it and below it.
    paths |= {posixpath.dirname(path) for path in paths if path.endswith(".rs") and not is_within(path, folder)} - {
        root
    }
    literals = frozenset().union(*(file.literals for file in files.values()))
    paths.update(
        path for variable, path in _configured(view, root) if variable in literals or (with_tests and not variable)
    )
    if "CARGO_PKG_README" in literals:
        paths.update(_readme(view, folder, root))
    paths.update(without(view, folder, unwanted.union(mentions.paperwork(view, folder, literals))))

    finds_programs = any(file.finds_programs for file in files.values())
    sees_workspace = with_tests and (
        any(file.uses_cargo for file in files.values())
        or any(is_within(manifest_path(other), path) for other in others if other != root for path in paths)
        or (finds_programs and any(not literals.isdisjoint(crate(view, other).programs) for other in others))
    )
    programs = frozenset().union(*(file.programs for file in files.values()))
    has_tests = "test" in manifest(view, folder) or any(file.has_tests for file in files.values())
    return Sources(frozenset(paths), programs, has_tests, sees_workspace)


@query
def _configured(view: View, root: str) -> tuple[tuple[str, str], ...]:
    """The paths in cargo's settings, each with the variable that holds it, or "" for a runner of tests."""
    found = []
    for path in found_upwards(view, root, ".cargo/config.toml", ".cargo/config"):
        settings = view.parsed(path, formats.toml)
        with formats.reading(path):
            variables = ((name, spec) for name, spec in settings.get("env", {}).items() if isinstance(spec, dict))
            written = [(name, spec["value"]) for name, spec in variables if spec.get("relative")]
            for runner in (target.get("runner", ()) for target in settings.get("target", {}).values()):
                written += [
                    ("", word) for word in (runner.split() if isinstance(runner, str) else runner) if "/" in word
                ]
            found += [(name, resolve(path.rpartition(".cargo/")[0], value)) for name, value in written]
    return tuple((name, path) for name, path in found if path is not None)


def _readme(view: View, folder: str, root: str) -> list[str]:
    with formats.reading(manifest_path(folder)):
        base, name = folder, manifest(view, folder)["package"].get("readme")
        if isinstance(name, dict):
            base, name = root, manifest(view, root)["workspace"]["package"]["readme"]
    return [path] if isinstance(name, str) and (path := resolve(base, name)) else []


def _targets(view: View, folder: str, with_tests: bool) -> list[str]:
    document = manifest(view, folder)
    with formats.reading(manifest_path(folder)):
        kinds = ("bin", "test", "example", "bench") if with_tests else ()
        targets = [document.get("lib", {}), *(target for kind in kinds for target in document.get(kind, ()))]
        written = [document["package"].get("build"), *(target.get("path") for target in targets)]
        return [path for name in written if isinstance(name, str) and (path := resolve(folder, name))]


@query
def _scanned(view: View, path: str) -> dict[str, _File]:
    path = view.followed(path)
    if view.mode(path) == FOLDER:
        return {name: _File(*found) for name, found in view.scanned_below(path, (".rs",), scan).items()}
    found = view.scanned(posixpath.dirname(path), (".rs",), scan).get(path) if path.endswith(".rs") else None
    return {path: _File(*found)} if found else {}


@query
def _named(view: View, path: str, folder: str, root: str) -> frozenset[str]:
    """Macros read from beside the file, and tests and build scripts from the crate's folder."""
    found: set[str] = set()
    for name, file in _scanned(view, path).items():
        found.update(mentions.mentioned(view, file.literals, {posixpath.dirname(name), folder}))
        found.update(mentions.mentioned(view, [text for text in file.literals if "/" in text.strip("/")], [root]))
        found.update((root, posixpath.dirname(folder)) if file.climbs else ())
    return frozenset(found)
