"""Bazel workspaces: one task for each, since Bazel has a graph of its own."""

import posixpath
import re
from collections.abc import Iterator

from keyrun.define.analysis import bazel
from keyrun.define.analysis.view import View
from keyrun.define.discovery.calls import Call, Note, Scope, Toolchains, task_name
from keyrun.model.files import is_within

_NO_PROJECT = re.compile(r"\..*|(?:demo|example|sample|template|test)s?|e2e|modules")


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    for marker in outermost(scope.find(view, *bazel.MARKERS)):
        folder = posixpath.dirname(marker)
        found = bazel.workspace(view, folder or ".")
        verb = "test" if bazel.has_tests(view, folder) else "build"
        fields: dict[str, object] = {"name": task_name(verb, folder)} | ({"workdir": folder} if folder else {})
        if found.toolchains:
            yield Call(
                "bazel:v1", f"bazel_{verb}", fields | {"toolchains": Toolchains("BAZEL", found.toolchains)}, marker
            )
        else:
            yield Note(marker, f'conda-forge has no Bazel "{found.version}". {with_own_tool("bazel", verb, folder)}')


def outermost(markers: list[str]) -> Iterator[str]:
    """A workspace inside another is one of its dependencies, examples or fixtures."""
    taken: list[str] = []
    for marker in markers:
        folder = posixpath.dirname(marker)
        if not any(map(_NO_PROJECT.fullmatch, folder.split("/"))) and not any(is_within(folder, f) for f in taken):
            taken.append(folder)
            yield marker


def with_own_tool(tool: str, verb: str, folder: str) -> str:
    workdir = f' workdir = "{folder}",' if folder else ""
    return (
        f'To use the one on this machine, write load("@keyrun//{tool}:v1", "{tool}_{verb}") and'
        f' {tool}_{verb}(name = "{tool}",{workdir} toolchains = [host()]) in .keyrun/ci.star, beside discover().'
    )
