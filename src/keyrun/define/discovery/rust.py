"""Cargo workspaces: a test task for each crate."""

import posixpath
from collections.abc import Iterator

from keyrun.define.analysis.rust import rules as rust
from keyrun.define.analysis.rust.sources import sources
from keyrun.define.analysis.rust.workspaces import root_of, workspace
from keyrun.define.analysis.view import View
from keyrun.define.discovery.calls import Call, Note, Scope, Toolchains, task_name
from keyrun.model.files import is_within, join

_NOT_FOR_CI = {"benches", "examples", "fuzz", "templates", "tests"}


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    roots: list[str] = []
    for manifest in scope.find(view, "Cargo.toml"):
        root = posixpath.dirname(manifest)
        outer = next((other for other in roots if is_within(root, other)), None)
        if outer is not None and not _NOT_FOR_CI.isdisjoint(root.removeprefix(outer).split("/")):
            continue
        if root_of(view, root) != root:
            continue
        _, members, _, unreadable = workspace(view, root)
        tested = [member for member in members if sources(view, member, True).has_tests]
        if outer is not None and not tested:
            continue
        roots.append(root)
        if (channel := rust.channel(view, root) or "").startswith(("nightly", "beta")):
            message = f'conda-forge has no "{channel}", so stable Rust is used. If that will not do, write '
            yield Note(manifest, message + 'override("*", env = {"RUSTC_BOOTSTRAP": "1"}).')
        for folder in sorted(unreadable):
            message = f'the crate in "{folder}" is not among the repository\'s own files, so it has no task, and the '
            yield Note(
                manifest, f'{message}others take the whole workspace. Test it with cargo_task(run = "cargo test -p …").'
            )
        toolchains = Toolchains("RUST", rust.setup(view, root or ".").toolchains)
        for member in filter(scope.holds, members):
            fields: dict[str, object] = {"name": task_name("test", member), "crate": member or "."}
            if member not in tested and not view.mode(join(member, "tests")):
                fields["kind"] = "build"
            yield Call("rust:v1", "cargo_test", fields | {"toolchains": toolchains}, join(member, "Cargo.toml"))
