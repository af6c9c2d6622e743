"""What @keyrun//rust:v1 asks: the files, generated manifests and toolchains of each task."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from keyrun.define.analysis import formats
from keyrun.define.analysis.inputs import FileSet, file_set, found_upwards
from keyrun.define.analysis.rust import manifests
from keyrun.define.analysis.rust.sources import sources
from keyrun.define.analysis.rust.workspaces import (
    closure,
    crate,
    locked_packages,
    manifest,
    manifest_path,
    root_of,
    workspace,
)
from keyrun.define.analysis.versions import nearest_to, pinned_version
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.errors import DefinitionError
from keyrun.model.files import join

_VERSIONS_SCRIPT = "keyrun-versions.sed"
_NATIVE_NEEDS = {
    "cc": ("gcc",),
    "cmake": ("cmake", "gxx", "make"),
    "link-cplusplus": ("gxx",),
    "openssl-src": ("make", "perl"),
    "openssl-sys": ("openssl",),
    "pkg-config": ("pkg-config",),
    "prost-build": ("libprotobuf",),
    "tikv-jemalloc-sys": ("make",),
}
"""By crate: what its build script expects of a machine."""


class Setup(NamedTuple):
    root: str
    has_downloads: bool
    is_locked: bool
    hosts: tuple[str, ...]
    stand_ins: tuple[str, ...]
    """The names of the crates that have one. Empty if the workspace is best given to cargo as it is."""
    has_siblings: bool
    vendored: tuple[str, ...]
    toolchains: tuple[str, ...]


class Build(NamedTuple):
    package: str
    inputs: FileSet
    libraries: tuple[str, ...]
    """The folders of the crates that other tasks can compile for it."""
    is_whole: bool
    """It has the real workspace, with no stand-ins."""


@query
def setup(view: View, written: str) -> Setup:
    root = root_of(view, _folder(view, written))
    _, members, fixed, unreadable = workspace(view, root)
    lock = join(root, "Cargo.lock")
    locked = view.parsed(lock, locked_packages) if view.is_file(lock) else {}
    remote = {address for folder in {*members, *fixed} for address in crate(view, folder).remote}
    remote.update(source.removeprefix("git+") if source.startswith("git+") else "" for source in locked if source)
    with formats.reading(lock if locked else join(root, "Cargo.toml")):
        hosts = sorted({urlsplit(each).netloc.rpartition("@")[2] for each in remote if each.startswith("http")})
    vendored = tuple(_vendored(view, root))
    has_downloads = bool(remote or unreadable) and not vendored
    needs = {need for names in locked.values() for name in names & _NATIVE_NEEDS.keys() for need in _NATIVE_NEEDS[name]}
    needs.update(() if locked or not remote else ("gcc",), *(sources(view, each, True).programs for each in members))
    replaced = [] if unreadable or (len(members) < 2 and not remote) else [m for m in members if m not in fixed]
    names = tuple(crate(view, member).name for member in replaced)
    toolchains, has_siblings = (_rust(view, root), *sorted(needs)), len(members) + len(unreadable) > 1
    return Setup(root, has_downloads, bool(locked), tuple(hosts), names, has_siblings, vendored, toolchains)


@query
def skeleton(view: View, root: str, tested: bool) -> FileSet:
    """The workspace with a stand-in for each member: all that other people's crates depend on."""
    _, members, fixed, _ = workspace(view, root)
    names = set(setup(view, root or ".").stand_ins)
    if not names:
        return _whole(view, root)
    generated: dict[str, str] = {}
    for folder in {root, *members} - fixed:
        generated |= manifests.stand_in(view, folder, tested)
    for folder in fixed.intersection(members):
        generated |= manifests.as_dependency(view, folder)
    if view.is_file(lock := join(root, "Cargo.lock")):
        generated[lock] = manifests.lock_without_versions(view.text(lock), names)
    return file_set(view, _surroundings(view, root), generated)


@query
def build(view: View, written: str, purpose: str) -> Build:
    """`purpose` is "test", "binary", "library", "whole" (one crate of the real workspace) or "anything"."""
    folder = _folder(view, written)
    root = root_of(view, folder)
    _, members, fixed, _ = workspace(view, root)
    if purpose == "anything":
        return Build("", _whole(view, root), (), True)
    if folder not in members:
        hint = "Name the folder of a crate, and list it in the workspace's members."
        raise DefinitionError("missing_input", f'"{written}" is not a crate of its workspace', hint)
    own, found = crate(view, folder), sources(view, folder, purpose != "library")
    is_whole = purpose == "whole" or found.sees_workspace or (folder in fixed and purpose != "library")
    if is_whole or not setup(view, root or ".").stand_ins:
        return Build(own.name, _whole(view, root), (), True)

    needed = closure(view, own.tests_need if purpose == "test" else own.needs).intersection(members) - {folder}
    paths = found.paths.union(_surroundings(view, root), *(sources(view, other, False).paths for other in needed))
    generated = {join(root, _VERSIONS_SCRIPT): manifests.restoring_versions(view, sorted(needed | {folder}))}
    if root != folder and (root in members or purpose == "library"):
        generated |= manifests.stand_in(view, root, False)
    for other in needed.union(fixed.intersection(members), [folder] * (purpose == "library")):
        generated |= manifests.as_dependency(view, other)
    if purpose == "library":
        generated |= manifests.with_user(view, root, generated[manifest_path(root)], folder)
    below = {other: closure(view, frozenset([other])) for other in sorted(needed - fixed)}
    libraries = [other for other in below if crate(view, other).has_library and folder not in below[other]]
    libraries.sort(key=lambda other: len(below[other]))
    return Build(own.name, file_set(view, paths | {manifest_path(root)}, generated), tuple(libraries), False)


def channel(view: View, root: str) -> str | None:
    """As rustup, asdf or mise would read it."""
    for path in found_upwards(view, root, "rust-toolchain", "rust-toolchain.toml")[:1]:
        if "[" not in view.text(path):
            return view.text(path).strip()
        with formats.reading(path):
            return str(view.parsed(path, formats.toml)["toolchain"].get("channel", "stable"))
    return pinned_version(view, root, (), ("rust",))


def _rust(view: View, root: str) -> str:
    if exact := nearest_to(channel(view, root) or "", 2):
        return f"rust@{exact}"
    document = manifest(view, root)
    written = (table.get("package", {}).get("rust-version") for table in (document.get("workspace", {}), document))
    least = next((version for version in written if isinstance(version, str) and re.fullmatch(r"[\d.]+", version)), "")
    return f"rust@>={least}" if least else "rust"


def _folder(view: View, written: str) -> str:
    folder = resolve("", written)
    if folder is None or not view.is_file(manifest_path(folder)):
        hint = 'Name the crate\'s folder from the root, such as crate = "crates/cli".'
        raise DefinitionError("missing_file", f'there is no Cargo.toml in "{written}"', hint)
    return folder


@query
def _whole(view: View, root: str) -> FileSet:
    _, members, _, unreadable = workspace(view, root)
    paths = [manifest_path(root), join(root, "Cargo.lock"), *unreadable, *_surroundings(view, root)]
    paths += found_upwards(view, root, "rustfmt.toml", ".rustfmt.toml", "clippy.toml", ".clippy.toml")
    return file_set(view, set(paths).union(*(sources(view, member, True).paths for member in members)))


@query
def _surroundings(view: View, root: str) -> frozenset[str]:
    """What every task of the workspace needs."""
    paths = {*found_upwards(view, root, ".cargo"), *_vendored(view, root)}
    for folder in workspace(view, root).fixed:
        paths |= {manifest_path(folder), manifest_path(root_of(view, folder)), *sources(view, folder, False).paths}
    return frozenset(paths)


def _vendored(view: View, root: str) -> list[str]:
    return list(_source_folders(view, found_upwards(view, root, ".cargo/config.toml", ".cargo/config")))


def _source_folders(view: View, settings: Iterable[str]) -> Iterator[str]:
    for path in settings:
        with formats.reading(path):
            written = [source.get("directory") for source in view.parsed(path, formats.toml).get("source", {}).values()]
            folders = [resolve(path.rpartition(".cargo/")[0], name) for name in written if name]
        yield from (folder for folder in folders if folder and view.mode(folder))
