"""Python projects and the members of uv workspaces: a task for each that has tests."""

import json
from collections.abc import Iterator

from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.python import files as python_files
from keyrun.define.analysis.python import graph, versions
from keyrun.define.analysis.python import rules as python
from keyrun.define.analysis.python.layout import MANIFESTS, inner_projects, inner_samples, projects
from keyrun.define.analysis.python.locks import lock_of
from keyrun.define.analysis.python.manifests import project
from keyrun.define.analysis.python.suites import settings, suite
from keyrun.define.analysis.view import View, query
from keyrun.define.discovery.calls import Call, Note, Scope, Toolchains, task_name
from keyrun.model.files import join

_UNREAD = ("Pipfile", "pdm.lock", "pylock.toml")


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    for folder in projects(view):
        if scope.holds(folder):
            yield from _discovered(view, folder)


@query
def _discovered(view: View, folder: str) -> tuple[Call | Note, ...]:
    own, name = project(view, folder), task_name("test", folder)
    files = python_files.own_suite(view, folder).files
    marks = [path for each in (*MANIFESTS, "requirements.txt") if view.is_file(path := join(folder, each))]
    source = next(iter([*marks, *files]), folder)
    fields: dict[str, object] = {"name": name} | ({"workdir": folder} if folder else {})
    by_hand = f'python_test(name = "{name}", workdir = "{folder or "."}"'

    if not files and not (settings(view, folder).runs_doctests and own.name):
        if own.name and not inner_projects(view, folder) and set(projects(view)).isdisjoint(upwards(folder)[1:]):
            advice = f'{by_hand}, args = ["PATH"])'
            return (Note(source, f"no Python tests were found. If it has some, write {advice}."),)
        return ()
    request = graph.Request(folder, with_pytest=python.runner(view, folder).name == "pytest")
    if missing := _unlisted_imports(view, request):
        advice = f'{by_hand}, packages = ["NAME"])'
        return (Note(source, f"the tests import {', '.join(missing)}, and nothing lists packages. Write {advice}."),)
    toolchains = Toolchains("PYTHON", python.toolchains(view, request))
    return (
        Call("python:v1", "python_test", fields | {"toolchains": toolchains}, source),
        *_notes(view, request, source),
    )


def _unlisted_imports(view: View, request: graph.Request) -> list[str]:
    """Where anything is listed, an unknown name may come with it."""
    found, folder = graph.graph(view, request), request.folder
    if found.needs or any(project(view, other).name or project(view, other).is_computed for other in found.projects):
        return []
    imports = graph.outside_imports(view, python_files.imported_by_tests(view, folder))
    here = python_files.names_in(view, python_files.reached(view, folder, True).paths)
    return sorted(imports - here - {"pytest", "_pytest"})


def _notes(view: View, request: graph.Request, source: str) -> Iterator[Note]:
    folder = request.folder
    for name in _UNREAD if lock_of(view, folder) is None else ():
        if view.is_file(path := join(folder, name)):
            yield Note(path, "this file is not read, so versions come from the manifest and requirements files alone.")
    for sample in inner_samples(view, folder):
        if sample in python_files.left_to_others(view, folder) and suite(view, sample, ()).files:
            write = f'python_test(name = "{task_name("test", sample)}", workdir = "{sample}")'
            yield Note(sample, f"this looks like an example, so its tests are left out. To run them, write {write}.")
    if hosts := versions.other_hosts(view, request):
        write = f'override("{task_name("venv", folder)}", hosts = {json.dumps(hosts)})'
        yield Note(source, f"some packages are fetched from an address of their own. To allow that, write {write}.")
